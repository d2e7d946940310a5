"""word2vec's two objectives: skip-gram, and the continuous bag of words."""

from typing import Literal

import jax.numpy as jnp

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.layers.basic import Numbers
from jaxemb.layers.dense import einsum
from jaxemb.models.architecture import Params
from jaxemb.pretraining.data.contexts import ContextBatch
from jaxemb.pretraining.objectives.negative_sampling import (
    NegativeSampling,
    NegativeSamplingConfig,
    Vectors,
    damped,
    with_gradient_of,
)
from jaxemb.training.loss import Carry, Keys, Outcome


class SkipGramConfig(NegativeSamplingConfig):
    name: Literal["skip_gram"] = "skip_gram"


class BagOfWordsConfig(NegativeSamplingConfig):
    name: Literal["cbow"] = "cbow"


class _TwoTables(NegativeSampling):
    kinds, sums_gradients = ("word2vec",), True

    def _vectors(
        self, params: Params, batch: ContextBatch, inputs: slice, pairs: int
    ) -> tuple[Vectors, Vectors]:
        """Of some of the rows' words as inputs, and of their words and noise as outputs."""
        of_inputs, of_outputs = self.updates(batch, pairs)
        words, contexts = params["model"]["words"], params["heads"]["contexts"]
        return (
            damped(words["embedding"][batch["words"][:, inputs]], of_inputs[:, inputs]),
            damped(contexts["embedding"][self.outputs(batch)], of_outputs),
        )


class SkipGram(_TwoTables):
    """Each word predicts each of its neighbours."""

    Config = SkipGramConfig

    @classmethod
    def scoring(cls, stored: StoredModel) -> dict[str, str] | None:
        return {}

    def rows_used(self, batch: ContextBatch, keys: Keys) -> dict[str, Numbers]:
        return {
            "model/words": batch["words"][:, self.centres],
            "heads/contexts": self.outputs(batch),
        }

    def __call__(
        self, params: Params, carry: Carry, batch: ContextBatch, keys: Keys | None
    ) -> Outcome:
        centres, outputs = self._vectors(params, batch, self.centres, self.config.window + 1)
        pairs = self.neighbours(batch, batch["radii"])
        return Outcome({"context_loss": self.score(batch, centres, outputs, pairs)}, {})


class BagOfWords(_TwoTables):
    """The mean of a word's neighbours predicts it."""

    Config = BagOfWordsConfig

    def rows_used(self, batch: ContextBatch, keys: Keys) -> dict[str, Numbers]:
        return {"model/words": batch["words"], "heads/contexts": self.outputs(batch)}

    def __call__(
        self, params: Params, carry: Carry, batch: ContextBatch, keys: Keys | None
    ) -> Outcome:
        words, outputs = self._vectors(params, batch, slice(None), 1)
        near = self.neighbours(batch, batch["radii"])
        total, count = einsum("rcw,rwd->rcd", near, words), near.sum(axis=-1, keepdims=True)
        # As in the original, each neighbour gets the whole gradient of the mean, and not its share.
        mean = with_gradient_of(total / jnp.maximum(count, 1), total)
        itself = jnp.eye(near.shape[-1])[self.centres] * (count > 0)
        return Outcome({"context_loss": self.score(batch, mean, outputs, itself)}, {})
