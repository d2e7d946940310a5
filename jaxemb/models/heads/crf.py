"""A linear-chain conditional random field over packed rows."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


class CRF(nn.Module):
    """`transitions[a, b]` scores tag b after tag a. Its last row and column are a chain's ends."""

    @nn.compact
    def __call__(
        self,
        scores: Float[Array, "batch length tags"],
        tags: Int[Array, "batch length"],
        chains: Int[Array, "batch length"],
    ) -> Float[Array, "batch"]:
        """Each row's negative log-likelihood.

        The places of a chain share a number, and those numbered 0 are passed over.
        """
        rows, _, edge = scores.shape
        transitions = self.param("transitions", nn.initializers.zeros, (edge + 1, edge + 1))
        within, opening = transitions[:edge, :edge], transitions[edge, :edge]
        closing = transitions[:edge, edge]

        def closed(paths: Array, tag: Array, chain: Array) -> Array:
            return jnp.where(chain > 0, nn.logsumexp(paths + closing, axis=-1) - closing[tag], 0)

        def step(
            old: tuple[Array, Array, Array], place: tuple[Array, Array, Array]
        ) -> tuple[tuple[Array, Array, Array], Array]:
            (paths, last_tag, last_chain), (score, tag, chain) = old, place
            begins = chain != last_chain
            onward = nn.logsumexp(paths[:, :, None] + within, axis=1)
            new_paths = jnp.where(begins[:, None], opening, onward) + score
            right = jnp.where(begins, opening[tag], within[last_tag, tag])
            right += jnp.take_along_axis(score, tag[:, None], axis=1)[:, 0]
            loss = jnp.where(begins, closed(paths, last_tag, last_chain), 0) - right
            live = chain > 0
            new = (
                jnp.where(live[:, None], new_paths, paths),
                jnp.where(live, tag, last_tag),
                jnp.where(live, chain, last_chain),
            )
            return new, jnp.where(live, loss, 0)

        nothing = jnp.zeros(rows, jnp.int32)
        by_place = jax.tree.map(lambda array: array.swapaxes(0, 1), (scores, tags, chains))
        last, losses = jax.lax.scan(step, (jnp.zeros((rows, edge)), nothing, nothing), by_place)
        return losses.sum(axis=0) + closed(*last)


def best_path(
    scores: Float[np.ndarray, "words tags"], transitions: Float[np.ndarray, "ends ends"]
) -> list[int]:
    """Viterbi's algorithm, for one chain."""
    best, earlier = transitions[-1, :-1] + scores[0], []
    for score in scores[1:]:
        paths = best[:, None] + transitions[:-1, :-1]
        earlier.append(paths.argmax(axis=0))
        best = paths.max(axis=0) + score
    path = [int((best + transitions[:-1, -1]).argmax())]
    for choices in reversed(earlier):
        path.append(int(choices[path[-1]]))
    return path[::-1]
