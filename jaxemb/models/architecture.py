"""What every architecture has in common, so that the rest of jaxemb need not tell them apart."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, NamedTuple, Self

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, Int
from pydantic import Field

from jaxemb.config import Config, read_preset
from jaxemb.layers.attention import Kernel
from jaxemb.layers.execution import Layout
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.text.vocabularies.word_tokens import WordTokens

Params = dict[str, Any]
"""Nested dicts of arrays, as Linen has them."""
Ids = Int[Array, "batch length"]
States = Float[Array, "batch length width"]
Layers = Float[Array, "layers batch length width"]

# Limits well above any published model, so that a damaged config cannot exhaust memory.
Width = Annotated[int, Field(ge=1, le=65_536)]
Depth = Annotated[int, Field(ge=1, le=512)]
TableRows = Annotated[int, Field(ge=1, le=10_000_000)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
NO_LIMIT = 65_536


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
    """Whether a causal model's output layer shares its weights with that table."""
    head_style: HeadStyle = HeadStyle()
    mean_pooling: bool = False
    """Whether a classifier reads the mean of a text's states, and not one special token's."""
    has_windows: bool = False
    """Whether some layers have sliding-window attention."""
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


class ModelModule(nn.Module):
    """The Linen module of an architecture. A subclass also has `config`, `dtype` and `remat`.

    Users call it with the arrays of `Model.inputs`, and perhaps with `input_vectors`.
    """

    _: KW_ONLY
    unroll: bool = False
    """Whether to unroll the scan over its layers."""
    layout: Layout = Layout()
    attention_kernel: Kernel | None = None
    """A fused kernel to use in place of the reference attention."""

    def layers_at(
        self,
        layers: tuple[int, ...],
        tokens: Array,
        segment_ids: Ids,
        type_ids: Ids | None,
        deterministic: bool,
        /,
    ) -> Layers:
        """The method that jaxemb calls. A token sees only its own segment, and 0 is padding."""
        raise NotImplementedError


class Stage(NamedTuple):
    """One of the compiled calls that inference runs in turn, each on the output of the last."""

    method: str
    """A method of the module, called with the last stage's output, segment ids and `argument`.

    The first stage is given the tokens. If `argument` is None, the type ids take its place.
    """
    params: Params
    """Any stack of layers is under "layers", where a CPU transposes its dense kernels."""
    argument: np.ndarray | None
    gives: int | None
    """The index of the layer that it outputs, if any."""


Head = Callable[[Traits, int], tuple[nn.Module, tuple[Array, ...]]]
"""From the model's traits and the vocabulary's size, a head's module and an input for it."""


def _rows_of_table(module: nn.Module, params: Params, piece_ids: Array) -> Array:
    return params["embeddings"]["pieces"]["embedding"][piece_ids]


@dataclass(frozen=True)
class Architecture:
    """One record in `registry.ARCHITECTURES`."""

    config: type[ModelConfig]
    module: Callable[..., ModelModule]
    unit: str
    """What the vocabulary holds: "pieces", whose ids are the tokens, or "words"."""
    heads: Mapping[str, Head]
    objective: str
    """The pre-training objective of a config that names none."""
    adapt: Callable[[Params, Any, Vocabulary | None, Vocabulary], Params]
    """Fits a model's parameters to a new config, and from its old vocabulary to a new one."""
    input_vectors: Callable[[nn.Module, Params, Array], Array] = _rows_of_table
    """From the module, its parameters and tokens, each token's own vector, before any context."""
    word_tokens: Callable[[Any, Vocabulary | None], WordTokens] | None = None
    """For a word-level model: from the config and the vocabulary, how a word becomes a token."""
    senses: Callable[[Any, Params, int], np.ndarray] | None = None
    """From the config, the parameters and a word's id, a vector for each of its senses."""
    split_weights: Callable[[nn.Module, Params, Array], Array] | None = None
    """From the module, its parameters and spelled words, a weight for a split after each byte."""
    runner: str = "packed"
    """How `embed` runs it: a key of `inference.model.RUNNERS`."""
    token_shape: Callable[[Any], tuple[int, ...]] = lambda config: ()
    """From the config, the shape of one token: () for an id, or (length,) for a spelled word."""
    stages: Callable[[Any, Params, Sequence[int], bool], list[Stage]] | None = None
    """Splits inference of the given layers into stages: one a layer, if the flag is set."""
    fused_attention: Callable[[Any, str, str], Kernel] | None = None
    """From the config, a platform and a dtype, the kernel for the module's `attention_kernel`."""
