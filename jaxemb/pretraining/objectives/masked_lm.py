"""Predicting hidden pieces: the objective of BERT, RoBERTa, ALBERT and SpanBERT."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxemb.data.corpus import Corpus
from jaxemb.data.examples import count_examples, packed_examples, pair_examples
from jaxemb.data.masking import mask, max_predictions
from jaxemb.data.sampling import Batch, Rows
from jaxemb.models.base import Params
from jaxemb.models.encoder import Encoder, EncoderConfig
from jaxemb.models.heads import MaskedWordHead, PairHead, Pooler, SpanBoundaryHead
from jaxemb.models.parameters import init_params
from jaxemb.pretraining.objectives.base import Objective, outcome_of
from jaxemb.pretraining.settings import MaskedLMConfig, MaskingConfig
from jaxemb.text.subwords import Tokenizer
from jaxemb.training.loss import Keys, Outcome, classify, dropout_arguments


def encoder_flops(config: EncoderConfig, length: int) -> float:
    """Per token, forward and backward: six for each weight, and the attention products."""
    weights = 4 * config.width**2 + 2 * config.width * config.mlp_width
    return config.num_layers * (6 * weights + 12 * config.width * length)


class MaskedPieces(Objective):
    """What the objectives that hide pieces share: their batches, and predicting what is hidden."""

    def __init__(self, masking: MaskingConfig, encoder: Encoder, pairs: str = "none"):
        self.masking, self.encoder, self.pairs = masking, encoder, pairs

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> Batch:
        tokenizer, labels = corpus.vocabulary, {}
        assert isinstance(tokenizer, Tokenizer)
        if self.pairs == "none":
            examples = packed_examples(corpus, tokenizer, rows, length)
        else:
            swap = self.pairs == "sentence_order"
            examples, is_wrong = pair_examples(corpus, tokenizer, rows, length, swap)
            labels["pair_labels"] = is_wrong.astype(np.int32)
        masking = self.masking
        return mask(examples, tokenizer, rows, masking.mask_rate, masking.mask_unit) | labels

    def blank_batch(self, batch_size: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        pieces = jax.ShapeDtypeStruct((batch_size, length), np.int32)
        masked = pieces.update(shape=(batch_size, max_predictions(length, self.masking.mask_rate)))
        return {
            **dict.fromkeys(("piece_ids", "segment_ids", "type_ids"), pieces),
            **dict.fromkeys(("positions", "targets"), masked),
            "weights": masked.update(dtype=np.float32),
            **({} if self.pairs == "none" else {"pair_labels": pieces.update(shape=(batch_size,))}),
        }

    def count_rows(self, corpus: Corpus, length: int) -> float:
        return count_examples(corpus, length)

    def masked_flops(self, model: EncoderConfig, length: int) -> float:
        head = model.table_width * (model.width + model.vocab_size)
        return encoder_flops(model, length) + 6 * self.masking.mask_rate * head

    def flops_per_token(self, length: int) -> float:
        return self.masked_flops(self.encoder.config, length)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        perplexity = float(np.exp(means["masked_word_loss"]))
        headline = {"accuracy": means["masked_word_accuracy"], "perplexity": perplexity}
        return super().summarize(means) | headline


class MaskedLM(MaskedPieces):
    def __init__(self, config: MaskedLMConfig, encoder: Encoder):
        super().__init__(config, encoder, config.pairs)
        self.heads, terms = ["masked_word"], ["masked_word"]
        if config.pairs != "none":
            self.heads += ["pooler", "pair"]
            terms.append(config.pairs)
        if config.span_boundary:
            self.heads.append("span_boundary")
            terms.append("span_boundary")
        self.loss_weights = {f"{term}_loss": 1.0 for term in terms}

    def init(self, key: jax.Array) -> Params:
        return init_params(self.encoder.config, self.heads, self.encoder.config.vocab_size, key)

    def __call__(self, params: Params, carry: Any, batch: Any, keys: Keys | None) -> Outcome:
        encoder, heads = self.encoder, params["heads"]
        states = encode(encoder, params["model"], batch, keys)
        logits: Any = predict_masked(encoder, params, states, batch)
        scores = {"masked_word": classify(logits, batch["targets"], batch["weights"])}
        if "pair" in self.heads:
            pooled = Pooler(encoder.dtype).apply({"params": heads["pooler"]}, states)
            logits = PairHead().apply({"params": heads["pair"]}, pooled)
            is_filled = batch["segment_ids"][:, 0].astype(jnp.float32)
            scores[self.pairs] = classify(logits, batch["pair_labels"], is_filled)
        if "span_boundary" in self.heads:
            before, after = _flanks(batch["positions"], batch["weights"] > 0)
            flanks = jnp.concatenate([at(states, before), at(states, after)], axis=-1)
            inputs = flanks, batch["positions"] - before - 1, piece_table(params)
            head = SpanBoundaryHead(encoder.config, encoder.dtype)
            logits = head.apply({"params": heads["span_boundary"]}, *inputs)
            scores["span_boundary"] = classify(logits, batch["targets"], batch["weights"])
        return outcome_of(scores)


def _flanks(positions: Array, live: Array) -> tuple[Array, Array]:
    """For each masked place, the nearest unmasked ones before and after. Live places are sorted."""
    rank = jnp.arange(positions.shape[1])
    run = jnp.where(live, positions - rank, -1)  # equal along a run of adjacent places
    together = run[:, :, None] == run[:, None, :]
    first = jnp.where(together, positions[:, None], positions[..., None]).min(axis=-1)
    last = jnp.where(together, positions[:, None], positions[..., None]).max(axis=-1)
    return jnp.where(live, first - 1, positions - 1), jnp.where(live, last + 1, 0)


def at(states: Array, positions: Array) -> Array:
    return jnp.take_along_axis(states, positions[..., None], axis=1, mode="clip")


def piece_table(params: Params) -> Array:
    return params["model"]["embeddings"]["pieces"]["embedding"]


def encode(encoder: Encoder, params: Params, batch: Any, keys: Keys | None) -> Array:
    inputs = batch["piece_ids"], batch["segment_ids"], batch.get("type_ids")
    output: Any = encoder.apply({"params": params}, *inputs, **dropout_arguments(keys))
    return output.last


def predict_masked(encoder: Encoder, params: Params, states: Array, batch: Any) -> Any:
    """Scores over the vocabulary, at the masked places alone."""
    head, variables = (
        MaskedWordHead(encoder.config, encoder.dtype),
        {"params": params["heads"]["masked_word"]},
    )
    return head.apply(variables, at(states, batch["positions"]), piece_table(params))
