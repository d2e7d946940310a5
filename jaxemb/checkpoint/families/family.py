"""A family of Hugging Face models, described as data that can be read in both directions.

In this folder, "theirs" is transformers' name for something, and "ours" is jaxemb's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxemb.config import override
from jaxemb.errors import ModelError, first_line
from jaxemb.models.architecture import ModelConfig, Traits
from jaxemb.models.encoder_config import EncoderConfig
from jaxemb.models.heads.task_head import HeadShape

_ACTIVATIONS = {
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python": "gelu",
    "gelu": "gelu",
    "relu": "relu",
    "swish": "silu",
    "silu": "silu",
    "tanh": "tanh",
}
# What transformers acts on in any family's config.
_ALWAYS_REQUIRED = {"add_cross_attention": False, "pruned_heads": {}, "quantization_config": None}
Settings = Mapping[str, Any]
"""As in config.json."""


class HeadNames(NamedTuple):
    """Their names for the layers of a task's head: the last one, and any hidden one before it."""

    output: str = "classifier"
    hidden: str | None = None
    activation: str | None = None
    bias: bool = True
    norm: str | None = None
    """A norm after the hidden layer. Both then follow the model's `HeadStyle`."""
    required: tuple[tuple[str, object], ...] = ()
    """Keys of their config that would change this head, each with the one value that we have."""
    variant: str = ""
    """What ends the name of this head's class, if transformers has several for the task."""

    def shape(self, traits: Traits, is_summary: bool) -> HeadShape:
        """`is_summary` says that the head scores whole texts."""
        shape: dict[str, object] = {"activation": self.activation, "bias": self.bias}
        if self.norm:
            style = traits.head_style
            shape |= {"activation": style.activation, "hidden_bias": style.biases}
            shape |= {"norm_epsilon": style.norm_epsilon}
        mean_pooling = is_summary and traits.mean_pooling
        return HeadShape.parse(shape | {"mean_pooling": mean_pooling}, traits.name)


class BareTensor(NamedTuple):
    """A tensor of theirs that is no layer's weight or bias, for a module of ours with one array."""

    name: str
    shape: Callable[[tuple[int, ...], Any], tuple[int, ...]]
    """From the shape of our array, after any transposing, and from our config."""
    transposed: bool = False


def _rename_activations(settings: Settings, new_names: Mapping[str, str]) -> dict[str, Any]:
    renamed = dict(settings)
    for key, value in settings.items():
        if key.endswith("activation") and isinstance(value, str):
            renamed[key] = new_names.get(value, value)
    return renamed


_TAGGER = HeadNames("classifier")
_ANSWERER = HeadNames("qa_outputs")


@dataclass(frozen=True)
class Family:
    model_type: str
    prefix: str
    """What the encoder's tensor names start with, in a file that also has heads."""
    config: Mapping[str, str]
    """The dotted paths of our config, and their keys."""
    weights: Mapping[str, str | tuple[str, ...] | BareTensor]
    """Our modules and theirs. `{}` is a layer's index, and a tuple is concatenated."""
    heads: Mapping[str, str]
    """The same for heads. A name that starts with a dot is under the prefix."""
    architectures: Mapping[frozenset[str], str]
    """The class in transformers for a set of heads, the largest set first."""
    classifier: HeadNames
    """The head for a whole text or pair."""
    chooser: HeadNames | None
    """The head for multiple choice."""
    tagger: HeadNames | None = _TAGGER
    answerer: HeadNames | None = _ANSWERER
    """The heads for a label at each piece, and for the ends of an answer."""
    Config: type[ModelConfig] = EncoderConfig
    """The config class of the architecture that the family is read as."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Our config's values that all models of the family share."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Their config's values that we have no alternative to."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Their config's values where a file leaves them out, if ours are not the same."""
    ignored: tuple[str, ...] = ()
    """Patterns for tensors that hold nothing new: tied copies and buffers."""
    transposed: bool = True
    """PyTorch stores a dense layer as (outputs, inputs), unless it is GPT-2's."""
    absent: tuple[str, ...] = ()
    """Tensors that our parameters include, but that the model neither stores nor uses."""
    activations: Mapping[str, str] = field(default_factory=lambda: _ACTIVATIONS)
    """Their names, and ours. The last of several names is the one written."""
    derive: Callable[[Settings], Settings] = lambda _: {}
    """From their config with its defaults, our values that are not just under another key."""
    describe: Callable[[Any], Settings] = lambda _: {}
    """The reverse of `derive`."""

    @property
    def head_names(self) -> set[str]:
        """Our names for the pre-training heads that the family can hold."""
        return {module.partition("/")[0] for module in self.heads}

    @property
    def task_heads(self) -> dict[str, HeadNames]:
        """The task heads that transformers has for this family, by what follows `AutoModelFor`."""
        heads = {
            "SequenceClassification": self.classifier,
            "TokenClassification": self.tagger,
            "QuestionAnswering": self.answerer,
            "MultipleChoice": self.chooser,
        }
        return {name: head for name, head in heads.items() if head}

    def _check_supported(self, given: Settings, source: str) -> None:
        required = {**_ALWAYS_REQUIRED, **self.required}
        if "is_causal" in given:  # which overrules a family's own direction
            required["is_causal"] = self.fixed.get("attention.causal", False)
        for key, value in required.items():
            if given.get(key, value) != value:
                raise ModelError(
                    f"{source}: {key}={given[key]!s:.80} is not supported, only {value}."
                )
        if "AutoModel" in given.get("auto_map", ()):
            raise ModelError(
                f"{source}: auto_map names code of the model's own, which jaxemb does not run."
            )

    def read_config(self, theirs: Settings, source: str) -> ModelConfig:
        given = dict(self.defaults)
        given |= {key: value for key, value in theirs.items() if value is not None}
        self._check_supported(given, source)
        ours = {name: given[key] for name, key in self.config.items() if key in given}
        try:
            ours |= self.derive(given)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"{source}: {first_line(error)} is not supported.") from None
        ours = _rename_activations(ours, self.activations)
        if ours.get("head.activation") == ours.get("mlp.activation", "gelu"):
            del ours["head.activation"]
        named = {"family": self.model_type} if "family" in self.Config.model_fields else {}
        return self.Config.parse(override(named, {**self.fixed, **ours}), source)

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        traits = config.traits()
        their_names = {ours: theirs for theirs, ours in self.activations.items()}
        ours = _rename_activations(config.meaning(), their_names)
        ours["embeddings.width"] = traits.table_width or traits.dim
        keys = {key: ours[name] for name, key in self.config.items()}
        return {"model_type": self.model_type, **self.required, **keys, **self.describe(config)}

    def can_hold(self, config: ModelConfig) -> bool:
        """Whether the config means the same after it is written and read back."""
        try:
            again = self.read_config(self.write_config(config), self.model_type)
            return again.meaning() == config.meaning()
        except (ModelError, ValueError):
            return False
