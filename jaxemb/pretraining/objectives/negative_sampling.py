"""What word2vec and its descendants share: telling a word's neighbours from noise words.

The original draws noise for every pair of words, and updates after each. Here the words of a row
share their noise, weighted to the same expectation, so that all of a row's scores are one matmul.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import Field, PositiveFloat

from jaxemb.layers.basic import Numbers
from jaxemb.layers.dense import einsum
from jaxemb.models.architecture import Params
from jaxemb.models.registry import architecture_of, init_params
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.data.contexts import ContextBatch, Contexts, OverlappingContexts, noise_size
from jaxemb.pretraining.data.sampling import Rows
from jaxemb.pretraining.objectives.objective import Objective, ObjectiveConfig, Setup
from jaxemb.training.loss import Score

Vectors = Float[Array, "rows words width"]

# One step adds up at most so many updates of a word. More overshoot, at word2vec's learning rate.
_MOST_UPDATES = 100


class NegativeSamplingConfig(ObjectiveConfig):
    window: int = Field(5, ge=1, le=64)
    negatives: int = Field(5, ge=1, le=1000)
    subsample: PositiveFloat | None = 1e-3


@jax.custom_jvp
def _scale_gradient(vectors: Array, scales: Array) -> Array:
    return vectors


_scale_gradient.defjvps(lambda tangent, _, vectors, scales: tangent * scales[..., None], None)


def damped(vectors: Vectors, updates: Float[Array, "rows words"]) -> Vectors:
    """`updates` is how many a step may be expected to add up for each word.

    Made one after another, as in the original, each would see the effect of those before. So a
    frequent word's are scaled down, and one learning rate suits any size of batch or corpus.
    """
    return _scale_gradient(vectors, _MOST_UPDATES / jnp.maximum(updates, _MOST_UPDATES))


class NegativeSampling(Objective[ContextBatch]):
    unit = "words"
    usual_length = 32
    config: NegativeSamplingConfig

    def __init__(self, config: NegativeSamplingConfig, setup: Setup):
        super().__init__(config, setup)
        self.loss_weights = {"context_loss": 1.0}
        self.centres = slice(config.window, -config.window)
        kind = OverlappingContexts if self.overlapping_rows else Contexts
        self._contexts = functools.cache(
            lambda corpus: kind(corpus, config.window, config.subsample)
        )

    def init(self, key: jax.Array) -> Params:
        return init_params(self.model, architecture_of(self.model).heads, self.vocab_size, key)

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> ContextBatch:
        return self._contexts(corpus).batch(rows, length)

    def count_rows(self, corpus: Corpus, length: int) -> float:
        return self._contexts(corpus).count_rows(length)

    def _row_sizes(self, length: int) -> tuple[int, int]:
        return length + 2 * self.config.window, noise_size(length)

    def blank_batch(self, batch_size: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        words, noise = self._row_sizes(length)
        sizes = {"words": words, "lines": words, "radii": length, "noise": noise}
        ids = {name: jax.ShapeDtypeStruct((batch_size, n), np.int32) for name, n in sizes.items()}
        return ids | {
            "shares": jax.ShapeDtypeStruct((batch_size, words + noise, 2), np.float32),
            "batch_centres": jax.ShapeDtypeStruct((batch_size, 1), np.float32),
        }

    def flops_per_token(self, length: int) -> float:
        scores = 6 * self.traits.dim * sum(self._row_sizes(length))
        return scores + self.model.flops_per_token(length)

    def neighbours(
        self, batch: ContextBatch, radii: Numbers | int
    ) -> Float[Array, "rows centres words"]:
        """1 where a word lies within a centre's radius, and in its line."""
        positions = jnp.arange(batch["words"].shape[1])
        lines = jnp.asarray(batch["lines"])
        distances = abs(positions[self.centres, None] - positions)
        in_line = (lines[:, self.centres, None] == lines[:, None, :]) & (lines[:, None, :] > 0)
        near = (distances > 0) & (distances <= jnp.asarray(radii)[..., None])
        return (in_line & near).astype(jnp.float32)

    def updates(self, batch: ContextBatch, pairs: int) -> tuple[Array, Array]:
        """The expected updates of a row's words as inputs, and of words and noise as outputs.

        `pairs` is how many times a use of a word is an output, on average.
        """
        as_centre, as_noise = jnp.moveaxis(batch["shares"], -1, 0) * batch["batch_centres"]
        inputs = as_centre[:, : batch["words"].shape[1]] * (self.config.window + 1)
        negatives = self.config.negatives
        return inputs * (1 + negatives), pairs * (as_centre + negatives * as_noise)

    def outputs(self, batch: ContextBatch) -> Int[Array, "rows words+noise"]:
        return jnp.concatenate([batch["words"], batch["noise"]], axis=1)

    def score(
        self,
        batch: ContextBatch,
        inputs: Float[Array, "rows centres width"],
        outputs: Float[Array, "rows words+noise width"],
        pairs: Float[Array, "rows centres words"],
    ) -> Score:
        """The mean loss of a pair, with its noise. Noise equal to the pair's word is left out."""
        differs = (batch["words"][:, :, None] != batch["noise"][:, None, :]).astype(jnp.float32)
        noise = einsum("rcw,rwn->rcn", pairs, differs) * (self.config.negatives / differs.shape[-1])
        weights = jnp.concatenate([pairs, noise], axis=-1)
        signs = np.repeat(np.array([-1, 1], np.float32), [pairs.shape[-1], noise.shape[-1]])
        operands = inputs.astype(self.dtype), outputs.astype(self.dtype)
        logits = einsum("rcd,rod->rco", *operands, preferred_element_type=jnp.float32)
        return Score((weights * jax.nn.softplus(signs * logits)).sum(), pairs.sum())
