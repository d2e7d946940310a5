"""A linear-chain conditional random field over packed rows."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_Triple = tuple[Array, Array, Array]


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

        The tokens of a chain share a number, and those numbered 0 are skipped.
        """
        rows, _, num_tags = scores.shape
        transitions = self.param("transitions", nn.initializers.zeros, (num_tags + 1, num_tags + 1))
        between = transitions[:-1, :-1]
        start = transitions[-1, :-1]
        end = transitions[:-1, -1]

        def end_loss(alphas: Array, tag: Array, chain: Array) -> Array:
            """A chain's log partition function, less the score of ending in its true tag."""
            return jnp.where(chain > 0, nn.logsumexp(alphas + end, axis=-1) - end[tag], 0)

        def forward_step(carry: _Triple, token: _Triple) -> tuple[_Triple, Array]:
            alphas, last_tag, last_chain = carry
            score, tag, chain = token
            begins = chain != last_chain
            continued = nn.logsumexp(alphas[:, :, None] + between, axis=1)
            new_alphas = jnp.where(begins[:, None], start, continued) + score
            gold = jnp.where(begins, start[tag], between[last_tag, tag])
            gold += jnp.take_along_axis(score, tag[:, None], axis=1)[:, 0]
            loss = jnp.where(begins, end_loss(alphas, last_tag, last_chain), 0) - gold
            is_token = chain > 0
            alphas = jnp.where(is_token[:, None], new_alphas, alphas)
            last_tag = jnp.where(is_token, tag, last_tag)
            last_chain = jnp.where(is_token, chain, last_chain)
            return (alphas, last_tag, last_chain), jnp.where(is_token, loss, 0)

        zeros = jnp.zeros(rows, jnp.int32)
        first = jnp.zeros((rows, num_tags)), zeros, zeros
        by_time = jax.tree.map(lambda array: array.swapaxes(0, 1), (scores, tags, chains))
        last, losses = jax.lax.scan(forward_step, first, by_time)
        return losses.sum(axis=0) + end_loss(*last)


def best_path(
    scores: Float[np.ndarray, "words tags"], transitions: Float[np.ndarray, "ends ends"]
) -> list[int]:
    """Viterbi's algorithm, for one chain."""
    best = transitions[-1, :-1] + scores[0]
    backpointers = []
    for score in scores[1:]:
        paths = best[:, None] + transitions[:-1, :-1]
        backpointers.append(paths.argmax(axis=0))
        best = paths.max(axis=0) + score
    path = [int((best + transitions[:-1, -1]).argmax())]
    for choices in reversed(backpointers):
        path.append(int(choices[path[-1]]))
    return path[::-1]
