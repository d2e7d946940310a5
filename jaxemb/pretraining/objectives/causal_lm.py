"""GPT's objective: predict each piece from those before it."""

from typing import Any

import jax
import numpy as np

from jaxemb.data.corpus import Corpus
from jaxemb.data.examples import next_piece_batch
from jaxemb.data.sampling import Batch, Rows
from jaxemb.errors import ConfigError
from jaxemb.models.base import Params
from jaxemb.models.encoder import Encoder
from jaxemb.models.heads import tied_logits
from jaxemb.models.parameters import init_params
from jaxemb.pretraining.objectives.base import Objective, outcome_of
from jaxemb.pretraining.objectives.masked_lm import encode, encoder_flops, piece_table
from jaxemb.text.subwords import Tokenizer
from jaxemb.training.loss import Keys, Outcome, classify


class CausalLM(Objective):
    def __init__(self, encoder: Encoder):
        if encoder.config.table_width != encoder.config.width:
            raise ConfigError(
                "causal_lm scores through the embeddings: unset model.embedding_width."
            )
        self.encoder = encoder
        self.loss_weights = {"next_piece_loss": 1.0}

    def init(self, key: jax.Array) -> Params:
        return init_params(self.encoder.config, [], self.encoder.config.vocab_size, key)

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> Batch:
        tokenizer = corpus.vocabulary
        assert isinstance(tokenizer, Tokenizer)
        return next_piece_batch(corpus, tokenizer.opening, rows, length)

    def blank_batch(self, batch_size: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        pieces = jax.ShapeDtypeStruct((batch_size, length), np.int32)
        ids = dict.fromkeys(("piece_ids", "segment_ids", "targets"), pieces)
        return ids | {"weights": pieces.update(dtype=np.float32)}

    def count_rows(self, corpus: Corpus, length: int) -> float:
        return corpus.size / length

    def __call__(self, params: Params, carry: Any, batch: Any, keys: Keys | None) -> Outcome:
        states = encode(self.encoder, params["model"], batch, keys)
        logits = tied_logits(states, piece_table(params), self.encoder.dtype)
        return outcome_of({"next_piece": classify(logits, batch["targets"], batch["weights"])})

    def flops_per_token(self, length: int) -> float:
        model = self.encoder.config
        return encoder_flops(model, length) + 6 * model.width * model.vocab_size

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        perplexity = float(np.exp(means["next_piece_loss"]))
        headline = {"accuracy": means["next_piece_accuracy"], "perplexity": perplexity}
        return super().summarize(means) | headline
