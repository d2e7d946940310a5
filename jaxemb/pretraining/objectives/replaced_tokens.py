"""ELECTRA's objective: a small generator fills the masks, and the model finds what it changed."""

from typing import cast

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array
from pydantic import Field, PositiveFloat

from jaxemb.layers.basic import apply
from jaxemb.layers.dropout import uniform
from jaxemb.models.architecture import Params
from jaxemb.models.heads.pretraining_heads import ReplacedHead
from jaxemb.models.registry import init_params
from jaxemb.models.transformer.encoder_config import EncoderConfig
from jaxemb.pretraining.data.encoder_rows import PieceBatch
from jaxemb.pretraining.data.masking import MaskedBatch
from jaxemb.pretraining.objectives.masked_lm import MaskedPieces, MaskingConfig, encode
from jaxemb.pretraining.objectives.objective import Setup, outcome_of
from jaxemb.training.loss import Carry, Keys, Outcome, Score, classify


class ReplacedTokensConfig(MaskingConfig):
    generator_share: float = Field(0.25, gt=0, le=1)
    detection_weight: PositiveFloat = 50.0


class ReplacedTokens(MaskedPieces):
    Config = ReplacedTokensConfig
    kinds = ("encoder",)
    model: EncoderConfig

    def __init__(self, config: ReplacedTokensConfig, setup: Setup):
        super().__init__(config, setup)
        self.loss_weights = {"masked_word_loss": 1.0, "detection_loss": config.detection_weight}
        model = self.model
        heads = max(1, round(config.generator_share * model.attention.num_heads))
        width = heads * model.width // model.attention.num_heads
        self.generator = model.replace(
            width=width,
            attention={"num_heads": heads, "num_kv_heads": None},
            head={"plain": False},
            mlp_width=max(1, heads * model.mlp.width // model.attention.num_heads),
            embedding_width=None if width == model.table_width else model.table_width,
        )

    def init(self, key: jax.Array) -> Params:
        keys = jax.random.split(key)
        params = init_params(self.model, ["replaced"], 0, keys[0])
        params["heads"]["generator"] = init_params(self.generator, ["masked_word"], 0, keys[1])
        del params["heads"]["generator"]["model"]["embeddings"]  # It shares the model's.
        return params

    def generator_params(self, params: Params) -> Params:
        own = params["heads"]["generator"]
        return own | {"model": own["model"] | {"embeddings": params["model"]["embeddings"]}}

    def corrupt(self, logits: Array, batch: MaskedBatch, key: jax.Array) -> tuple[Array, Array]:
        """The text with the generator's samples filled in, and where they changed it."""
        is_masked = batch["weights"] > 0
        samples = jnp.where(is_masked, _sample(key, logits), batch["targets"])
        ids = jnp.asarray(batch["piece_ids"])
        put = jax.vmap(lambda row, positions, values: row.at[positions].set(values))
        corrupted = put(ids, batch["positions"], samples)
        original = put(ids, batch["positions"], batch["targets"])
        return corrupted, corrupted != original

    def __call__(
        self, params: Params, carry: Carry, batch: MaskedBatch, keys: Keys | None
    ) -> Outcome:
        sampling_key, dropout_key = jax.random.split(keys.dropout if keys else jax.random.key(0))
        generator = self.generator_params(params)
        generator_module = self.module.clone(config=self.generator)
        generator_keys = keys and keys._replace(dropout=dropout_key)
        states = encode(self.generator, generator_module, generator["model"], batch, generator_keys)
        logits = self.predict_masked(self.generator, generator, states, batch)
        corrupted, is_replaced = self.corrupt(logits, batch, sampling_key)

        changed = cast(PieceBatch, {**batch, "piece_ids": corrupted})
        states = encode(self.model, self.module, params["model"], changed, keys)
        head = ReplacedHead(self.traits.head_style, self.dtype, self.module.layout)
        scores = apply(head, params["heads"]["replaced"], states)
        weights = (batch["segment_ids"] > 0).astype(jnp.float32)
        detection = (
            Score.of(optax.sigmoid_binary_cross_entropy(scores, is_replaced), weights),
            Score.of((scores > 0) == is_replaced, weights),
        )
        masked = classify(logits, batch["targets"], batch["weights"])
        return outcome_of({"masked_word": masked, "detection": detection})

    def flops_per_token(self, length: int) -> float:
        generator = self.masked_flops(self.generator, length)
        return generator + self.model.flops_per_token(length)


def _sample(key: jax.Array, logits: Array) -> Array:
    """As `jax.random.categorical`, by the Gumbel-max trick, on any number of devices."""
    draws = jnp.maximum(uniform(key, logits.shape), jnp.finfo(jnp.float32).tiny)
    gumbel = -jnp.log(-jnp.log(draws))
    return jnp.argmax(logits + gumbel, axis=-1)
