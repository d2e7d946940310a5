"""Predicting hidden pieces: the objective of BERT, RoBERTa, ALBERT and SpanBERT."""

import functools
from collections.abc import Sequence
from typing import Literal, Self, cast

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from pydantic import Field, model_validator

from jaxemb.batching.sampling import Rows
from jaxemb.config import override
from jaxemb.devices import sharding
from jaxemb.errors import ConfigError
from jaxemb.layers.basic import Numbers, apply
from jaxemb.models.architecture import Params, States
from jaxemb.models.heads.pretraining_heads import (
    PairHead,
    Pooler,
    SpanBoundaryHead,
    masked_word_logits,
    output_heads,
    piece_table,
)
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.registry import layers_at
from jaxemb.pretraining.corpus.token_shards import FLAG_BITS, Corpus
from jaxemb.pretraining.data.encoder_rows import (
    PieceBatch,
    count_packed_rows,
    count_random_rows,
    overlapping_examples,
    packed_examples,
)
from jaxemb.pretraining.data.masking import MaskedBatch, MaskUnit, mask, max_predictions
from jaxemb.pretraining.data.text_pairs import HeldOutPairs, pair_examples
from jaxemb.pretraining.objectives.objective import (
    Objective,
    ObjectiveConfig,
    RowShapes,
    Setup,
    outcome_of,
)
from jaxemb.training.loss import Carry, Keys, Outcome, classify, dropout_arguments
from jaxemb.training.optimizers import Steps

_COUNTED_BLOCKS, _COUNTED_BLOCK_TOKENS = 64, 65_536


class MaskingConfig(ObjectiveConfig):
    mask_rate: float = Field(default=0.15, gt=0, lt=1)
    mask_unit: MaskUnit = "piece"


class MaskedLMConfig(MaskingConfig):
    pairs: Literal["next_sentence", "sentence_order", "none"] = "next_sentence"
    span_boundary: bool = False
    causal_start: Steps = 0
    unigram_bias: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.causal_start and self.pairs != "none":
            raise ValueError("objective.causal_start reads packed rows: set objective.pairs=none")
        return self


class MaskedPieces(Objective[MaskedBatch]):
    """What the objectives that hide pieces share: their batches, and predicting what is hidden."""

    needed_heads = ("masked_word",)
    main_term = "masked_word"
    config: MaskingConfig

    def __init__(self, config: MaskingConfig, setup: Setup, pairs: str = "none"):
        super().__init__(config, setup)
        if self.traits.causal:
            raise ConfigError(f"The objective '{config.name}' needs model.causal=false.")
        self.pairs = pairs
        self._held_out_pairs = functools.cache(HeldOutPairs)

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> MaskedBatch:
        rate, unit = self.config.mask_rate, self.config.mask_unit
        if self.pairs == "none":
            make_examples = overlapping_examples if self.overlapping_rows else packed_examples
            return mask(make_examples(corpus, rows, length), corpus.tokenizer, rows, rate, unit)
        swap = self.pairs == "sentence_order"
        if rows.training or self.overlapping_rows:
            examples, is_wrong = pair_examples(corpus, rows, length, swap)
        else:
            examples, is_wrong = self._held_out_pairs(corpus, length).examples(rows, swap)
        batch = mask(examples, corpus.tokenizer, rows, rate, unit)
        batch["pair_labels"] = is_wrong.astype(np.int32)
        return batch

    def row_shapes(self, length: int) -> RowShapes:
        masked = max_predictions(length, self.config.mask_rate)
        shapes: RowShapes = dict.fromkeys(("piece_ids", "segment_ids", "type_ids"), (length,))
        shapes |= dict.fromkeys(("positions", "targets", "weights"), (masked,))
        return shapes if self.pairs == "none" else shapes | {"pair_labels": ()}

    def count_rows(self, corpus: Corpus, length: int) -> float:
        if self.overlapping_rows:
            return count_random_rows(corpus, length)
        if self.pairs == "none":
            return count_packed_rows(corpus, length)
        # A pair takes its text from one document, however short that is.
        return max(count_random_rows(corpus, length), len(corpus.documents))

    def count_evaluation_rows(self, corpus: Corpus, length: int) -> float:
        if self.pairs == "none" or self.overlapping_rows:
            return self.count_rows(corpus, length)
        return len(self._held_out_pairs(corpus, length))

    def masked_flops(self, model: ModelConfig, length: int) -> float:
        return flops_with_head(model, length, self.config.mask_rate)

    def flops_per_token(self, length: int) -> float:
        return self.masked_flops(self.model, length)

    def predict_masked(
        self, model: ModelConfig, params: Params, states: States, batch: MaskedBatch
    ) -> Array:
        """Scores over the vocabulary, at the masked positions alone."""
        masked = _gather(states, batch["positions"])
        return masked_word_logits(model.traits(), params, masked, self.dtype, self.module.layout)


class MaskedLM(MaskedPieces):
    Config = MaskedLMConfig

    def __init__(self, config: MaskedLMConfig, setup: Setup):
        super().__init__(config, setup, config.pairs)
        self._has_unigram_bias = config.unigram_bias
        if config.unigram_bias and self.traits.plain_output:
            raise ConfigError("This model's output has no bias. Set objective.unigram_bias=false.")
        self.heads = output_heads(self.traits)
        self.loss_weights = {"masked_word_loss": 1.0}
        if config.pairs != "none":
            self.heads += ["pooler", "pair"]
            self.loss_weights[f"{config.pairs}_loss"] = 1.0
        if config.span_boundary:
            self.heads.append("span_boundary")
            self.loss_weights["span_boundary_loss"] = 1.0

    def __call__(
        self, params: Params, carry: Carry, batch: MaskedBatch, keys: Keys | None
    ) -> Outcome:
        heads = params["heads"]
        states = self._encode(params["model"], batch, keys)
        logits = self.predict_masked(self.model, params, states, batch)
        scores = {"masked_word": classify(logits, batch["targets"], batch["weights"])}
        if "pair" in self.heads:
            pooled = apply(Pooler(self.dtype, self.module.layout), heads["pooler"], states)
            logits = apply(PairHead(), heads["pair"], pooled)
            is_filled = batch["segment_ids"][:, 0].astype(jnp.float32)
            scores[self.pairs] = classify(logits, batch["pair_labels"], is_filled)
        if "span_boundary" in self.heads:
            before, after = _span_boundaries(batch["positions"], batch["weights"] > 0)
            boundaries = jnp.concatenate([_gather(states, before), _gather(states, after)], axis=-1)
            offsets = batch["positions"] - before - 1
            head = SpanBoundaryHead(self.traits.head_style, self.dtype, self.module.layout)
            logits = apply(head, heads["span_boundary"], boundaries, offsets, piece_table(params))
            scores["span_boundary"] = classify(logits, batch["targets"], batch["weights"])
        return outcome_of(scores)

    def with_corpus_statistics(self, params: Params, corpora: Sequence[Corpus]) -> Params:
        """The output's bias starts as the pieces' log frequencies (Meister et al. 2023).

        It learns too slowly to find those itself, and the embeddings would be spent on them.
        """
        if not self._has_unigram_bias:
            return params
        bias = params["heads"]["masked_word"]["bias"]
        counts = 1 + sum(_count_pieces(corpus, len(bias)) for corpus in corpora)
        logs = np.log(counts / np.sum(counts), dtype=np.float32)
        return override(params, {"heads.masked_word.bias": sharding.place(logs, bias.sharding)})

    def _encode(self, params: Params, batch: MaskedBatch, keys: Keys | None) -> States:
        """Unless the heads read spans' boundaries, they read only the first and masked pieces."""
        if "span_boundary" in self.heads:
            return encode(self.model, self.module, params, batch, keys)
        length = batch["piece_ids"].shape[1]
        masked = jnp.where(batch["positions"] > 0, batch["positions"], length)
        read_positions = jnp.pad(masked, [(0, 0), (1, 0)])
        inputs = read_positions, batch["piece_ids"], batch["segment_ids"], batch["type_ids"]
        arguments = dropout_arguments(keys)
        return cast(
            States,
            self.module.apply({"params": params}, *inputs, method="last_layer_for", **arguments),
        )


def flops_with_head(model: ModelConfig, length: int, predicted_share: float) -> float:
    """For each token, where the masked word head scores this share of them."""
    traits = model.traits()
    head = (traits.table_width or traits.dim) * (traits.dim + (traits.vocab_size or 0))
    return model.flops_per_token(length) + 6 * predicted_share * head


def _count_pieces(corpus: Corpus, vocab_size: int) -> np.ndarray:
    """In evenly spaced blocks, since all of a corpus may take hours to read."""
    block = min(_COUNTED_BLOCK_TOKENS, -(-corpus.size // _COUNTED_BLOCKS))
    starts = np.linspace(0, corpus.size - block, _COUNTED_BLOCKS, dtype=np.int64)
    ids = corpus.tokens(starts[:, None] + np.arange(block)) >> FLAG_BITS
    return np.bincount(ids.ravel(), minlength=vocab_size)


def _span_boundaries(positions: Numbers, is_masked: Numbers) -> tuple[Array, Array]:
    """For each masked position, in a sorted row, the nearest unmasked ones before and after."""
    rank = jnp.arange(positions.shape[1])
    span = jnp.where(is_masked, positions - rank, -1)  # It is equal along a span.
    in_same_span = span[:, :, None] == span[:, None, :]
    first = jnp.where(in_same_span, positions[:, None], positions[..., None]).min(axis=-1)
    last = jnp.where(in_same_span, positions[:, None], positions[..., None]).max(axis=-1)
    return jnp.where(is_masked, first - 1, positions - 1), jnp.where(is_masked, last + 1, 0)


def _gather(states: Array, positions: Numbers) -> Array:
    return jnp.take_along_axis(states, positions[..., None], axis=1, mode="clip")


def encode(
    model: ModelConfig, module: nn.Module, params: Params, batch: PieceBatch, keys: Keys | None
) -> States:
    """The last layer's states."""
    inputs = batch["piece_ids"], batch["segment_ids"], batch.get("type_ids")
    return layers_at(module, params, [model.traits().depth], *inputs, keys and keys.dropout)[0]
