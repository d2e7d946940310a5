"""The AWD-LSTM's objective: predict each word, and keep the last layer small and steady."""

import functools
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import NonNegativeFloat

from jaxemb.layers.basic import apply
from jaxemb.models.architecture import Ids, Params
from jaxemb.models.awd_lstm import AwdLstm, AwdLstmConfig, Reading, StackState
from jaxemb.models.heads.pretraining_heads import TiedHead
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.data.sampling import Rows
from jaxemb.pretraining.data.streams import NextWordBatch, SentenceStreams, count_steps
from jaxemb.pretraining.objectives.objective import Objective, ObjectiveConfig, RowShapes, Setup
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.training.loss import Carry, Keys, Outcome, Score, classify, dropout_arguments


class NextWordConfig(ObjectiveConfig):
    activation_penalty: NonNegativeFloat = 2.0
    """On the mean square of the last layer, after its dropout."""
    temporal_penalty: NonNegativeFloat = 1.0
    """On the mean square of that layer's change from step to step, before its dropout."""


def _read_window(model: AwdLstm, word_ids: Ids, state: StackState, deterministic: bool) -> Reading:
    """The state carries over from the last window, but each text starts from zeros."""
    begins = word_ids == WordVocabulary.BEGIN
    state = jax.tree.map(lambda rows: jnp.where(begins[:, :1], 0, rows), state)
    vectors = model.embed(word_ids, deterministic)
    return model.read(vectors, state, begins.cumsum(axis=1), deterministic)


class NextWord(Objective[NextWordBatch]):
    Config = NextWordConfig
    kinds = ("awd_lstm",)
    carries_state = True
    usual_length = 70
    model: AwdLstmConfig

    def __init__(self, config: NextWordConfig, setup: Setup):
        super().__init__(config, setup)
        self.loss_weights = {
            "next_word_loss": 1.0,
            "activation_loss": config.activation_penalty,
            "temporal_loss": config.temporal_penalty,
        }
        self._streams = functools.cache(SentenceStreams)

    def init_carry(self, batch_size: int) -> StackState:
        return self.model.zero_state(batch_size)

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> NextWordBatch:
        return self._streams(corpus, len(rows)).forward_batch(rows, length)

    def row_shapes(self, length: int) -> RowShapes:
        return dict.fromkeys(("word_ids", "targets", "weights"), (length,))

    def count_rows(self, corpus: Corpus, length: int) -> float:
        return count_steps(corpus) / length

    def __call__(
        self, params: Params, carry: Carry, batch: NextWordBatch, keys: Keys | None
    ) -> Outcome:
        model = params["model"]
        word_ids, weights = batch["word_ids"], batch["weights"]
        found = self.module.apply(
            {"params": model}, word_ids, carry, method=_read_window, **dropout_arguments(keys)
        )
        layers, output, carry = cast(Reading, found)
        table = model["words"]["embedding"]
        logits = apply(TiedHead(self.dtype), params["heads"]["next_word"], output, table)
        loss, accuracy = classify(logits, batch["targets"], weights)
        changes = jnp.diff(layers[-1], axis=1)
        within_text = (weights * (word_ids != WordVocabulary.BEGIN))[:, 1:]
        losses = {
            "next_word_loss": loss,
            "activation_loss": Score.of(jnp.square(output).mean(axis=-1), weights),
            "temporal_loss": Score.of(jnp.square(changes).mean(axis=-1), within_text),
        }
        return Outcome(losses, {"accuracy": accuracy}, carry)

    def flops_per_token(self, length: int) -> float:
        return self.model.flops_per_token(length) + 6 * self.model.width * self.model.vocab_size

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """The penalties only regularize, so they are no part of a model's score."""
        loss = means["next_word_loss"]
        return {"loss": loss, "accuracy": means["accuracy"], "perplexity": float(np.exp(loss))}
