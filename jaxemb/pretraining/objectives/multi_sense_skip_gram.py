"""Multi-sense skip-gram: the sense that a context chooses is the one that learns to predict it."""

from typing import Literal, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.layers.basic import Numbers
from jaxemb.models.architecture import Params
from jaxemb.models.multi_sense import MultiSenseConfig, context_of, likeness
from jaxemb.pretraining.data.contexts import ContextBatch
from jaxemb.pretraining.objectives.negative_sampling import (
    NegativeSampling,
    NegativeSamplingConfig,
    damped,
)
from jaxemb.pretraining.objectives.objective import Setup
from jaxemb.training.loss import Carry, Keys, Outcome, Score

_UNUSED = 0.05  # the length of a centroid that has absorbed next to nothing


class MultiSenseSkipGramConfig(NegativeSamplingConfig):
    name: Literal["multi_sense"] = "multi_sense"


class MultiSenseSkipGram(NegativeSampling):
    """The centroids are running means: a step down a squared distance moves one to its contexts."""

    Config, kinds, sums_gradients = MultiSenseSkipGramConfig, ("multi_sense",), True

    def __init__(self, config: MultiSenseSkipGramConfig, setup: Setup):
        super().__init__(config, setup)
        self.loss_weights |= {"centroid_loss": 1.0}
        self._sense_rows = cast(MultiSenseConfig, setup.model).sense_rows

    @classmethod
    def scoring(cls, stored: StoredModel) -> dict[str, str] | None:
        return {}

    def rows_used(self, batch: ContextBatch, keys: Keys) -> dict[str, Numbers]:
        senses = self._sense_rows(batch["words"][:, self.centres])
        return {"model/words": self.outputs(batch), "model/senses": senses}

    def __call__(
        self, params: Params, carry: Carry, batch: ContextBatch, keys: Keys | None
    ) -> Outcome:
        model, window = params["model"], self.config.window
        of_inputs, of_outputs = self.updates(batch, window + 1)
        outputs = damped(model["words"]["embedding"][self.outputs(batch)], of_outputs)
        words, near = outputs[:, : batch["words"].shape[1]], self.neighbours(batch, window)
        context = jax.lax.stop_gradient(context_of(near, words, model["centre"]))

        rows = self._sense_rows(batch["words"][:, self.centres])
        candidates = jax.lax.stop_gradient(model["senses"]["centroids"][rows])
        fit = likeness(context, candidates)
        if keys:  # every sense gets its first few contexts, or one might never have any
            fit += 2 * (jnp.linalg.norm(candidates, axis=-1) < _UNUSED)
        chosen = jnp.take_along_axis(rows, fit.argmax(axis=-1, keepdims=True), axis=-1)[..., 0]
        senses, centroids = (
            damped(model["senses"][name][chosen], of_inputs[:, self.centres])
            for name in ("embedding", "centroids")
        )

        pairs = self.neighbours(batch, batch["radii"])
        has_context = near.max(axis=-1) * (batch["radii"] > 0)
        distances = _half_square(centroids - context)
        typical = jax.lax.stop_gradient(words[:, self.centres])
        # Each context pulls at the one centre, so those pulls are averaged and not added.
        distances += _half_square(model["centre"] - typical) / batch["batch_centres"]
        losses = {
            "context_loss": self.score(batch, senses, outputs, pairs),
            "centroid_loss": Score.of(distances, has_context),
        }
        return Outcome(losses, {})


def _half_square(vectors: Array) -> Array:
    return jnp.square(vectors).sum(axis=-1) / 2
