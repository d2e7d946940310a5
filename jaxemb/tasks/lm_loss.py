"""The language model's own loss, which GPT-1's way of fine-tuning adds to the task's."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxemb.errors import ConfigError
from jaxemb.models.architecture import ModelConfig, Params, States
from jaxemb.models.heads.pretraining_heads import output_table, tied_logits
from jaxemb.models.registry import architecture_of, init_head
from jaxemb.tasks.items import TaskBatch
from jaxemb.training.loss import Score, classify


class NextPieceLoss:
    """Predicts each piece of a task's inputs from those before it, special tokens included."""

    def __init__(self, model: ModelConfig, dtype: DTypeLike):
        traits = model.traits()
        self._model, self._traits, self._dtype = model, traits, dtype
        reads_pieces = architecture_of(model).unit == "pieces"
        if not (traits.causal and reads_pieces and traits.table_width in (None, traits.dim)):
            raise ConfigError(
                "task.lm_weight needs a model that predicts the next piece, such as GPT-1 or"
                f" GPT-2, and this {traits.name} model does not. Set it to 0."
            )

    def init(self, key: jax.Array) -> Params:
        """The heads that it adds: an output table, if the model does not use its embeddings."""
        if self._traits.tied_output:
            return {}
        return {"next_piece": init_head("next_piece", self._model, 0, key)}

    def __call__(self, params: Params, states: States, batch: TaskBatch) -> Score:
        logits = tied_logits(states[:, :-1], output_table(params), self._dtype)
        segments = jnp.asarray(batch["segment_ids"])
        continues = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)
        return classify(logits, batch["piece_ids"][:, 1:], continues)[0]

    def flops_per_token(self) -> float:
        return 6 * self._traits.dim * (self._traits.vocab_size or 0)
