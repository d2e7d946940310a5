"""GPT-1's way of fine-tuning: new markers around the texts, and the language model's own loss."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.errors import ConfigError
from jaxemb.models.architecture import ModelConfig, Params, States
from jaxemb.models.heads.pretraining_heads import output_table, tied_logits
from jaxemb.models.registry import architecture_of, init_head
from jaxemb.tasks.items import TaskBatch
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.training.loss import Score, classify

_MARKERS = ("<start>", "<delimiter>", "<classify>")


def with_special_tokens(model: StoredModel) -> StoredModel:
    """The model with a start, a delimiter and a last piece, unless it has markers already."""
    rows, old = model.config.traits().vocab_size or 0, cast(Tokenizer, model.vocabulary)
    if architecture_of(model.config).unit == "words" or old.has_special_tokens:
        return model
    new = old.with_special_tokens(*_MARKERS)
    config = model.config.replace(vocab_size=max(rows, len(new)))
    params = architecture_of(config).adapt(model.params, config, old, new)
    return dataclasses.replace(model, config=config, params=params, vocabulary=new)


class NextPieceLoss:
    """Predicts each piece of a task's inputs from those before it, markers included."""

    def __init__(self, model: ModelConfig, dtype: DTypeLike):
        self._model, self._traits, self._dtype = model, model.traits(), dtype
        traits, reads_pieces = self._traits, architecture_of(model).unit == "pieces"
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
