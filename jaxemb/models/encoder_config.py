"""The settings that make the one Transformer a BERT, a GPT, a DeBERTa or a ModernBERT."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jaxemb.models.architecture import (
    Depth,
    Dropout,
    HeadStyle,
    ModelConfig,
    TableRows,
    Traits,
    Width,
)

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]


class EncoderConfig(ModelConfig):
    """The defaults are BERT-base."""

    kind: Literal["encoder"] = "encoder"
    family: str = "bert"
    """The architecture that transformers knows it as, which an export keeps if it can."""
    vocab_size: TableRows = 30_522
    width: Width = 768
    num_layers: Depth = 12
    num_heads: Width = 12
    mlp_width: Width = 3072
    num_positions: TableRows = 512
    """The rows of the position table. Without a table, the most pieces that are read at once."""
    position_offset: int = Field(0, ge=0)
    """The row of the position table at which a text starts."""
    embedding_width: Width | None = None
    """If set, the tables are this wide, and a projection follows them."""
    shared_layers: bool = False
    """All layers have the same parameters."""
    causal: bool = False
    """A piece sees only those before it."""
    norm_first: bool = False
    """Normalise the input of each sublayer, rather than the sum after it."""
    num_types: int = Field(2, ge=0, le=1024)
    """Rows in the table that tells the texts of a pair apart. 0 for no such table."""
    activation: Activation = "gelu"
    norm_epsilon: float = Field(1e-12, gt=0)
    dropout: Dropout = 0.1
    attention_dropout: Dropout = 0.1

    embedding_norm: bool | None = None
    """Normalise the embeddings. By default, unless `norm_first`."""
    final_norm: bool | None = None
    """Normalise the last layer's output. By default, if `norm_first`."""
    position_table: bool = True
    """Add a learned vector for each position to the embeddings."""
    relative_positions: Literal["rotary", "bucketed", "disentangled"] | None = None
    """How attention itself knows of positions: as in ModernBERT, MPNet or DeBERTa."""
    rotary_bases: tuple[PositiveFloat, ...] = Field((10_000.0,), min_length=1)
    """Of the wavelengths, for each layer. The list repeats."""
    relative_buckets: int = Field(256, ge=4, le=65_536)
    """For disentangled positions, the ranges of distance on each side."""
    relative_reach: int = Field(512, ge=4, le=65_536)
    """The distance that the last of those stands for."""
    windows: tuple[PositiveInt | None, ...] = Field((None,), min_length=1)
    """For each layer, how far a piece sees to each side; None is everywhere. The list repeats."""
    gated_mlp: bool = False
    """The MLP's activation is multiplied by a second projection."""
    biases: bool = True
    """In the dense layers and the norms."""
    convolution: int = Field(0, ge=0, le=63)
    """The size of DeBERTa-v2's convolution of the embeddings, which joins the first layer."""
    convolution_activation: Literal[Activation, "tanh"] = "gelu"
    head_activation: Activation | None = None
    """Of the masked-word head, if it is not `activation`."""
    head_pooling: Literal["first", "mean"] = "first"
    """What a classifier reads: the state of the first piece, or the mean of them all."""
    tied_output: bool = True
    """A causal model scores the next piece through its embeddings, and not a table of its own."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.num_heads:
            raise ValueError(f"{self.num_heads} heads do not divide a width of {self.width}")
        if self.max_length < 4:
            raise ValueError("num_positions leaves no room for a text")
        if self.relative_positions == "rotary" and self.width // self.num_heads % 2:
            raise ValueError("rotary positions need heads of an even size")
        if self.relative_reach <= self.relative_buckets // 2 + 1:
            raise ValueError("relative_reach must be more than half of relative_buckets")
        if self.convolution and (self.causal or not self.convolution % 2):
            raise ValueError("a convolution has an odd size, and is not for a causal model")
        return self

    @property
    def max_length(self) -> int:
        """The most pieces in one segment, markers included."""
        return self.num_positions - self.position_offset

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width

    @property
    def norms_embeddings(self) -> bool:
        return not self.norm_first if self.embedding_norm is None else self.embedding_norm

    @property
    def norms_output(self) -> bool:
        return self.norm_first if self.final_norm is None else self.final_norm

    def traits(self) -> Traits:
        return Traits(
            self.family,
            self.width,
            self.num_layers,
            self.max_length,
            self.causal,
            self.num_types,
            self.dropout,
            self.vocab_size,
            self.embedding_width,
            self.tied_output,
            HeadStyle(self.head_activation or self.activation, self.norm_epsilon, self.biases),
            mean_pooling=self.head_pooling == "mean",
            has_windows=any(self.windows),
        )

    def meaning(self) -> dict[str, Any]:
        layers = range(self.num_layers)
        return self.model_dump(exclude={"family"}) | {
            "embedding_norm": self.norms_embeddings,
            "final_norm": self.norms_output,
            "head_activation": self.head_activation or self.activation,
            "windows": [self.windows[layer % len(self.windows)] for layer in layers],
            "rotary_bases": [self.rotary_bases[layer % len(self.rotary_bases)] for layer in layers],
        }

    def flops_per_token(self, length: int) -> float:
        """Six for each weight, and the products of attention."""
        weights = 4 * self.width**2 + (2 + self.gated_mlp) * self.width * self.mlp_width
        windows = (self.windows[layer % len(self.windows)] for layer in range(self.num_layers))
        seen = sum(min(2 * window + 1, length) if window else length for window in windows)
        return 6 * self.num_layers * weights + 12 * self.width * seen
