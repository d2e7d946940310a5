"""The settings that make the one Transformer a BERT, a GPT, a ModernBERT or a Llama."""

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, get_args

from flax.traverse_util import flatten_dict
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jaxemb.config import Config, override
from jaxemb.errors import ConfigError
from jaxemb.models.model_config import (
    NO_LIMIT,
    Depth,
    Dropout,
    HeadStyle,
    ModelConfig,
    Pooling,
    TableRows,
    Traits,
    Width,
)

T = TypeVar("T")
Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
DenseLayer = Literal["qkv", "attention_output", "mlp"]


def per_layer(pattern: Sequence[T], num_layers: int) -> list[T]:
    """Repeat a pattern, such as `attention.windows`, until each layer has a value."""
    return [pattern[layer % len(pattern)] for layer in range(num_layers)]


def shortest_pattern(values: list[T]) -> list[T]:
    """The shortest list from which `per_layer` gives these values."""
    starts = (values[:size] for size in range(1, len(values) + 1))
    return next((start for start in starts if per_layer(start, len(values)) == values), [])


class EmbeddingsConfig(Config):
    width: Width | None = None
    """If set, the tables are this wide, and a projection to the model's width follows them."""
    position_table: bool = True
    """Whether a learned vector for each position is added."""
    num_positions: TableRows = 512
    """The rows of the position table. Without a table, the longest sequence."""
    position_offset: int = Field(default=0, ge=0)
    """The row of the position table at which a sequence starts."""
    num_types: int = Field(default=2, ge=0, le=1024)
    """The rows of the token type table, which tells a pair's texts apart. 0 for no table."""
    norm: bool | None = None
    """Whether a layer norm follows the embeddings. By default it does, unless `norm.first`."""
    convolution: int = Field(default=0, ge=0, le=63)
    """The kernel size of DeBERTa-v2's convolution, which is added to the first layer's output."""
    convolution_activation: Literal[Activation, "tanh"] = "gelu"
    """The activation after that convolution."""


class RotaryScaling(Config):
    factor: float = Field(ge=1)
    """What the rotary frequencies are divided by."""
    original_length: PositiveInt | None = None
    """If set, as in Llama 3, a frequency is judged by its turns over this many positions."""
    low_turns: PositiveFloat = 1.0
    """With fewer turns than this, it is divided in full."""
    high_turns: PositiveFloat = 4.0
    """With more turns than this, it is left alone."""


class AttentionConfig(Config):
    num_heads: Width = 12
    """The number of query heads."""
    num_kv_heads: Width | None = None
    """Fewer heads for keys and values (grouped-query attention). It must divide `num_heads`."""
    head_dim: Width | None = None
    """The size of a head. By default the heads share the model's width, and must divide it."""
    qk_norm: bool = False
    """Whether each head's queries and keys go through an RMSNorm, as in Qwen3."""
    causal: bool = False
    """Whether a token attends only to itself and to earlier tokens."""
    windows: tuple[PositiveInt | None, ...] = Field(default=(None,), min_length=1)
    """Each layer's sliding window, in tokens to each side, or None. The list repeats."""
    dropout: Dropout = 0.1
    """The dropout of the attention weights."""
    relative_positions: Literal["rotary", "bucketed", "disentangled"] | None = None
    """How attention encodes positions: as in ModernBERT, MPNet or DeBERTa."""
    rotary_bases: tuple[PositiveFloat, ...] = Field(default=(10_000.0,), min_length=1)
    """For rotary positions, each layer's base (RoPE's theta). The list repeats."""
    rotary_scaling: RotaryScaling | None = None
    """For rotary positions, how they are stretched over longer texts."""
    relative_buckets: int = Field(default=256, ge=4, le=65_536)
    """For disentangled positions, the number of buckets of distance on each side."""
    relative_reach: int = Field(default=512, ge=4, le=65_536)
    """For disentangled positions, the distance that the last bucket stands for."""


class MLPConfig(Config):
    width: Width = 3072
    """The size of the hidden layer."""
    activation: Activation = "gelu"
    """The activation of the hidden layer."""
    gated: bool = False
    """Whether the activation is multiplied by a second projection, as in GeGLU."""


class NormConfig(Config):
    kind: Literal["layer", "rms"] = "layer"
    """LayerNorm, or RMSNorm, which neither centres nor has a bias."""
    first: bool = False
    """Whether to normalise each sublayer's input (pre-norm), or the sum after it (post-norm)."""
    final: bool | None = None
    """Whether a layer norm follows the last block. By default it does if `first`."""
    epsilon: PositiveFloat = 1e-12
    """What is added to the variance."""


class HeadConfig(Config):
    activation: Activation | None = None
    """The activation of the masked language model's head, if it is not the MLP's."""
    plain: bool = False
    """Whether masked pieces are scored as a causal model's are: with no hidden layer or bias."""
    pooling: Pooling = "first"
    """What a classifier takes: the first token's state, the mean state, or the mean score."""
    tied_output: bool = True
    """Whether a causal or plain output layer shares its weights with the embeddings."""


class EncoderConfig(ModelConfig):
    """The defaults are BERT-base."""

    kind: Literal["encoder"] = "encoder"
    family: str = "bert"
    """Its `model_type` in transformers, which an export keeps if it can."""
    vocab_size: TableRows = 30_522
    width: Width = 768
    num_layers: Depth = 12
    shared_layers: bool = False
    """Whether all layers have the same parameters, as in ALBERT."""
    biases: bool = True
    """Whether the dense layers and the norms have biases."""
    unbiased: tuple[DenseLayer, ...] = ()
    """The blocks' dense layers that have no bias, even so."""
    dropout: Dropout = 0.1
    """The dropout of the embeddings and of each sublayer's output."""
    embeddings: EmbeddingsConfig = EmbeddingsConfig()
    attention: AttentionConfig = AttentionConfig()
    mlp: MLPConfig = MLPConfig()
    norm: NormConfig = NormConfig()
    head: HeadConfig = HeadConfig()

    SHORT_KEYS: ClassVar[Mapping[str, str]] = {
        "embedding_width": "embeddings.width",
        "position_table": "embeddings.position_table",
        "num_positions": "embeddings.num_positions",
        "position_offset": "embeddings.position_offset",
        "num_types": "embeddings.num_types",
        "embedding_norm": "embeddings.norm",
        "convolution": "embeddings.convolution",
        "convolution_activation": "embeddings.convolution_activation",
        "num_heads": "attention.num_heads",
        "causal": "attention.causal",
        "windows": "attention.windows",
        "attention_dropout": "attention.dropout",
        "relative_positions": "attention.relative_positions",
        "rotary_bases": "attention.rotary_bases",
        "relative_buckets": "attention.relative_buckets",
        "relative_reach": "attention.relative_reach",
        "mlp_width": "mlp.width",
        "activation": "mlp.activation",
        "gated_mlp": "mlp.gated",
        "norm_first": "norm.first",
        "final_norm": "norm.final",
        "norm_epsilon": "norm.epsilon",
        "head_activation": "head.activation",
        "head_pooling": "head.pooling",
        "tied_output": "head.tied_output",
    }

    @model_validator(mode="before")
    @classmethod
    def _nest_short_keys(cls, settings: object) -> object:
        """A short key overrides its group, which may have come from a preset."""
        if not isinstance(settings, dict):
            return settings
        nested = dict(settings)
        for short_key in settings.keys() & cls.SHORT_KEYS.keys():
            group_name, key = cls.SHORT_KEYS[short_key].split(".")
            value = nested.pop(short_key)
            group = nested.get(group_name, {})
            if isinstance(group, dict | Config):  # validation reports anything else
                nested[group_name] = {**dict(group), key: value}
        return nested

    @classmethod
    def with_short_keys(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Repeat each nested setting under its short key.

        Overrides then win over a file, whichever of the two forms each of them uses.
        """
        by_path = flatten_dict(settings, sep=".")
        completed = dict(settings)
        for short_key, path in cls.SHORT_KEYS.items():
            if path not in by_path:
                continue
            if completed.setdefault(short_key, by_path[path]) != by_path[path]:
                raise ConfigError(
                    f"model.{short_key} is short for model.{path}, and the two are given different"
                    " values. Remove one."
                )
        return completed

    if not TYPE_CHECKING:  # or mypy would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in self.SHORT_KEYS:
                return operator.attrgetter(self.SHORT_KEYS[name])(self)
            return super().__getattr__(name)

    def replace(self, **changes: Any) -> Self:
        """A dict for a group, as in `attention={"dropout": 0}`, changes only the keys it has."""
        return self.parse(override(self.model_dump(), changes), type(self).__name__)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """pydantic's own would put a short key beside its group, where no layer reads it."""
        return self.replace(**(update or {}))

    @model_validator(mode="after")
    def _check(self) -> Self:
        attention = self.attention
        if self.width % attention.num_heads and not attention.head_dim:
            raise ValueError(f"{attention.num_heads} heads do not divide a width of {self.width}")
        if attention.num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads must divide the {attention.num_heads} query heads")
        scaling = attention.rotary_scaling
        if scaling and scaling.low_turns >= scaling.high_turns:
            raise ValueError("rotary_scaling.low_turns must be less than high_turns")
        if self.head.plain and self.table_width != self.width:
            raise ValueError("head.plain scores through the embeddings, so they cannot be narrower")
        if self.max_length < 4:
            raise ValueError("num_positions leaves no room for a text")
        if attention.relative_positions == "rotary" and self.head_dim % 2:
            raise ValueError("rotary positions need heads of an even size")
        if attention.relative_reach <= attention.relative_buckets // 2 + 1:
            raise ValueError("relative_reach must be more than half of relative_buckets")
        kernel_size = self.embeddings.convolution
        if kernel_size and (attention.causal or kernel_size % 2 == 0):
            raise ValueError("a convolution has an odd size, and is not for a causal model")
        return self

    @property
    def max_length(self) -> int:
        """The most tokens in one segment, special tokens included."""
        return self.embeddings.num_positions - self.embeddings.position_offset

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim or self.width // self.attention.num_heads

    @property
    def num_kv_heads(self) -> int:
        return self.attention.num_kv_heads or self.attention.num_heads

    @property
    def qkv_widths(self) -> list[int]:
        heads = self.attention.num_heads, self.num_kv_heads, self.num_kv_heads
        return [count * self.head_dim for count in heads]

    def has_bias(self, layer: DenseLayer) -> bool:
        return self.biases and layer not in self.unbiased

    @property
    def table_width(self) -> int:
        return self.embeddings.width or self.width

    @property
    def has_embedding_norm(self) -> bool:
        return not self.norm.first if self.embeddings.norm is None else self.embeddings.norm

    @property
    def has_final_norm(self) -> bool:
        return self.norm.first if self.norm.final is None else self.norm.final

    def traits(self) -> Traits:
        head_activation = self.head.activation or self.mlp.activation
        return Traits(
            name=self.family,
            dim=self.width,
            depth=self.num_layers,
            max_length=min(self.max_length, NO_LIMIT),
            causal=self.attention.causal,
            num_types=self.embeddings.num_types,
            dropout=self.dropout,
            vocab_size=self.vocab_size,
            table_width=self.embeddings.width,
            tied_output=self.head.tied_output,
            head_style=HeadStyle(head_activation, self.norm.epsilon, self.biases),
            plain_output=self.head.plain,
            pooling=self.head.pooling,
        )

    def meaning(self) -> dict[str, Any]:
        return super().meaning() | {
            "family": None,  # which only names the model
            "unbiased": [layer for layer in get_args(DenseLayer) if not self.has_bias(layer)],
            "attention.num_kv_heads": self.num_kv_heads,
            "attention.head_dim": self.head_dim,
            "embeddings.norm": self.has_embedding_norm,
            "norm.final": self.has_final_norm,
            "head.activation": self.head.activation or self.mlp.activation,
            "attention.windows": per_layer(self.attention.windows, self.num_layers),
            "attention.rotary_bases": per_layer(self.attention.rotary_bases, self.num_layers),
        }

    def flops_per_token(self, length: int) -> float:
        """Six for each weight, plus attention's matmuls with the keys and the values."""
        mlp_matrices = 3 if self.mlp.gated else 2
        query_width = self.qkv_widths[0]
        weights = self.width * (sum(self.qkv_widths) + query_width + mlp_matrices * self.mlp.width)
        windows = per_layer(self.attention.windows, self.num_layers)
        keys = sum(min(2 * window + 1, length) if window else length for window in windows)
        return 6 * self.num_layers * weights + 12 * query_width * keys
