"""The base of every model's config, and the traits by which other code knows a model."""

import abc
from typing import Annotated, Any, Literal, NamedTuple, Self

from flax.traverse_util import flatten_dict
from pydantic import Field

from jaxemb.config import Config, read_preset

# Limits well above any published model, so that a damaged config cannot exhaust memory.
Width = Annotated[int, Field(ge=1, le=65_536)]
Depth = Annotated[int, Field(ge=1, le=512)]
TableRows = Annotated[int, Field(ge=1, le=10_000_000)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
NO_LIMIT = 65_536
Pooling = Literal["first", "mean", "late"]
"""What a classifier takes: one special token's state, the mean state, or the mean score."""


class HeadStyle(NamedTuple):
    """How the hidden layers of an architecture's pre-training heads are built."""

    activation: str = "gelu"
    norm_epsilon: float = 1e-12
    biases: bool = True


class Traits(NamedTuple):
    """All that the code outside an architecture may know of one of its models."""

    name: str
    dim: int
    """The size of a vector from one layer."""
    depth: int
    """The number of layers above the input layer, which is layer 0."""
    max_length: int = NO_LIMIT
    """The most tokens in one segment, special tokens included."""
    causal: bool = False
    """Whether a token sees only those before it."""
    num_types: int = 0
    """How many texts of a segment `type_ids` can tell apart."""
    dropout: float = 0.0
    """The dropout that a task's head should use."""
    vocab_size: int | None = None
    """The rows of its embedding table. A subword model's is `embeddings/pieces/embedding`."""
    table_width: int | None = None
    """The width of that table, if it is not `dim`."""
    tied_output: bool = True
    """Whether a causal or plain output layer shares its weights with that table."""
    head_style: HeadStyle = HeadStyle()
    plain_output: bool = False
    """Whether masked pieces are scored straight through an output table, as next pieces are."""
    pooling: Pooling = "first"
    static: bool = False
    """Whether its layer 0 is a table of static word vectors, which can be exported."""
    summary_last: bool = False
    """Whether the classification token comes after the text, as in `A <sep> B <sep> <cls>`."""


class ModelConfig(Config):
    """A subclass has a field `kind`, whose default is the architecture's name."""

    @classmethod
    def preset(cls, name: str) -> Self:
        """The architecture of a preset, such as "bert-base" or "elmo-original"."""
        preset = read_preset(name)
        settings = preset["model"]
        if "vocab_size" in cls.model_fields:
            settings = {"vocab_size": preset["vocabulary"]["size"], **settings}
        return cls.parse(settings, name)

    @abc.abstractmethod
    def traits(self) -> Traits: ...

    def flops_per_token(self, length: int) -> float:
        """The FLOPs of a training step's matmuls. If this is 0, MFU is not reported."""
        return 0.0

    def meaning(self) -> dict[str, Any]:
        """Its settings by dotted path, in a form that is equal for two spellings of one model."""
        return flatten_dict(self.model_dump(), sep=".")

    def by_short_key(self, exclude_defaults: bool = False) -> dict[str, Any]:
        """Its settings as JSON with no nesting, under their short keys where they have them."""
        short_keys = {path: key for key, path in self.SHORT_KEYS.items()}
        nested = self.model_dump(mode="json", exclude_defaults=exclude_defaults)
        by_path = flatten_dict(nested, sep=".")
        return {short_keys.get(path, path): value for path, value in by_path.items()}

    def dropouts(self) -> dict[str, float]:
        """The settings that training may change without changing what the parameters mean."""
        return {key: value for key, value in self.by_short_key().items() if key.endswith("dropout")}
