"""ELECTRA's objective: a small generator fills the masks, and the model finds what it changed."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxemb.models.base import Params
from jaxemb.models.encoder import Encoder
from jaxemb.models.heads import ReplacedHead
from jaxemb.models.parameters import init_params
from jaxemb.pretraining.objectives.base import outcome_of
from jaxemb.pretraining.objectives.masked_lm import (
    MaskedPieces,
    encode,
    encoder_flops,
    predict_masked,
)
from jaxemb.pretraining.settings import ReplacedTokensConfig
from jaxemb.training.loss import Keys, Outcome, Score, classify


class ReplacedTokens(MaskedPieces):
    def __init__(self, config: ReplacedTokensConfig, encoder: Encoder):
        super().__init__(config, encoder)
        self.loss_weights = {"masked_word_loss": 1.0, "detection_loss": config.detection_weight}
        model = encoder.config
        heads = max(1, round(config.generator_share * model.num_heads))
        width = heads * model.width // model.num_heads
        narrow = model.replace(
            width=width,
            num_heads=heads,
            mlp_width=max(1, heads * model.mlp_width // model.num_heads),
            embedding_width=None if width == model.table_width else model.table_width,
        )
        self.generator = encoder.clone(config=narrow)

    def init(self, key: jax.Array) -> Params:
        size, keys = self.encoder.config.vocab_size, jax.random.split(key)
        params = init_params(self.encoder.config, ["replaced"], size, keys[0])
        params["heads"]["generator"] = init_params(
            self.generator.config, ["masked_word"], size, keys[1]
        )
        del params["heads"]["generator"]["model"]["embeddings"]  # it uses the model's
        return params

    def generator_params(self, params: Params) -> Params:
        own = params["heads"]["generator"]
        return own | {"model": own["model"] | {"embeddings": params["model"]["embeddings"]}}

    def corrupt(self, logits: Array, batch: Any, key: jax.Array) -> tuple[Array, Array]:
        """The text with the generator's samples at the masked places, and where that changed it."""
        live = batch["weights"] > 0
        samples = jnp.where(live, jax.random.categorical(key, logits), batch["targets"])

        def filled(values: Array) -> Array:
            put = jax.vmap(lambda row, places, new: row.at[places].set(new))
            return put(jnp.asarray(batch["piece_ids"]), batch["positions"], values)

        return filled(samples), filled(samples) != filled(batch["targets"])

    def __call__(self, params: Params, carry: Any, batch: Any, keys: Keys | None) -> Outcome:
        sampling, generating = jax.random.split(keys.dropout if keys else jax.random.key(0))
        generator = self.generator_params(params)
        states = encode(
            self.generator, generator["model"], batch, keys and keys._replace(dropout=generating)
        )
        logits = predict_masked(self.generator, generator, states, batch)
        corrupted, is_replaced = self.corrupt(logits, batch, sampling)

        states = encode(self.encoder, params["model"], batch | {"piece_ids": corrupted}, keys)
        head = ReplacedHead(self.encoder.config, self.encoder.dtype)
        scores: Any = head.apply({"params": params["heads"]["replaced"]}, states)
        weights = (batch["segment_ids"] > 0).astype(jnp.float32)
        detection = (
            Score.of(optax.sigmoid_binary_cross_entropy(scores, is_replaced), weights),
            Score.of((scores > 0) == is_replaced, weights),
        )
        masked = classify(logits, batch["targets"], batch["weights"])
        return outcome_of({"masked_word": masked, "detection": detection})

    def flops_per_token(self, length: int) -> float:
        generator = self.masked_flops(self.generator.config, length)
        return generator + encoder_flops(self.encoder.config, length)
