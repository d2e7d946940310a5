"""BERT's objective: predict hidden pieces, and whether two texts belong together."""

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
from jaxemb.models.heads import MaskedWordHead, PairHead, Pooler
from jaxemb.models.parameters import init_params
from jaxemb.text.subwords import Tokenizer
from jaxemb.training.objectives.base import Keys, Objective, Outcome, classify, dropout_arguments
from jaxemb.training.settings import MaskedLMConfig


def encoder_flops(config: EncoderConfig, length: int) -> float:
    """Per token, forward and backward: six for each weight, and the attention products."""
    weights = 4 * config.width**2 + 2 * config.width * config.mlp_width
    return config.num_layers * (6 * weights + 12 * config.width * length)


class MaskedLM(Objective):
    def __init__(self, config: MaskedLMConfig, encoder: Encoder):
        self.config, self.encoder = config, encoder
        self.has_pairs = config.pairs != "none"
        self.heads = ["masked_word", *(["pooler", "pair"] if self.has_pairs else [])]
        self.loss_weights = {"masked_word_loss": 1.0}
        if self.has_pairs:
            self.loss_weights[f"{config.pairs}_loss"] = 1.0

    def init(self, key: jax.Array) -> Params:
        return init_params(self.encoder.config, self.heads, self.encoder.config.vocab_size, key)

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> Batch:
        tokenizer, labels = corpus.vocabulary, {}
        assert isinstance(tokenizer, Tokenizer)
        if self.has_pairs:
            examples, is_wrong = pair_examples(corpus, tokenizer, rows, length)
            labels["pair_labels"] = is_wrong.astype(np.int32)
        else:
            examples = packed_examples(corpus, tokenizer, rows, length)
        return (
            mask(examples, tokenizer, rows, self.config.mask_rate, self.config.mask_unit) | labels
        )

    def blank_batch(self, batch_size: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        pieces = jax.ShapeDtypeStruct((batch_size, length), np.int32)
        masked = pieces.update(shape=(batch_size, max_predictions(length, self.config.mask_rate)))
        return {
            **dict.fromkeys(("piece_ids", "segment_ids", "type_ids"), pieces),
            **dict.fromkeys(("positions", "targets"), masked),
            "weights": masked.update(dtype=np.float32),
            **({"pair_labels": pieces.update(shape=(batch_size,))} if self.has_pairs else {}),
        }

    def count_batches(self, corpus: Corpus, batch_size: int, length: int) -> int:
        return -(-count_examples(corpus, length) // batch_size)

    def __call__(self, params: Params, carry: Any, batch: Any, keys: Keys | None) -> Outcome:
        states, logits = predict_masked(self.encoder, params, batch, keys)
        scores = {"masked_word": classify(logits, batch["targets"], batch["weights"])}
        if self.has_pairs:
            heads = params["heads"]
            pooled = Pooler(self.encoder.dtype).apply({"params": heads["pooler"]}, states)
            logits = PairHead().apply({"params": heads["pair"]}, pooled)
            is_filled = batch["segment_ids"][:, 0].astype(jnp.float32)
            scores[self.config.pairs] = classify(logits, batch["pair_labels"], is_filled)
        return Outcome(
            {f"{name}_loss": loss for name, (loss, _) in scores.items()},
            {f"{name}_accuracy": accuracy for name, (_, accuracy) in scores.items()},
        )

    def flops_per_token(self, length: int) -> float:
        model = self.encoder.config
        head = model.width * (model.width + model.vocab_size)
        return encoder_flops(model, length) + 6 * self.config.mask_rate * head

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        perplexity = float(np.exp(means["masked_word_loss"]))
        headline = {"accuracy": means["masked_word_accuracy"], "perplexity": perplexity}
        return super().summarize(means) | headline


def predict_masked(
    encoder: Encoder, params: Params, batch: Any, keys: Keys | None
) -> tuple[Array, Any]:
    """Every piece's last state, and scores over the vocabulary at the masked places alone."""
    inputs = batch["piece_ids"], batch["segment_ids"], batch["type_ids"]
    output: Any = encoder.apply({"params": params["model"]}, *inputs, **dropout_arguments(keys))
    masked = jnp.take_along_axis(output.last, batch["positions"][..., None], axis=1)
    table = params["model"]["embeddings"]["pieces"]["embedding"]
    head = MaskedWordHead(encoder.config, encoder.dtype)
    return output.last, head.apply({"params": params["heads"]["masked_word"]}, masked, table)
