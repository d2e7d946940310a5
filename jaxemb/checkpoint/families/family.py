"""A family of Hugging Face models, described as data that can be read in both directions.

In this folder, "theirs" is transformers' name for something, and "ours" is jaxemb's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxemb.config import override
from jaxemb.errors import ModelError, first_line
from jaxemb.models.encoder_config import EncoderConfig
from jaxemb.models.heads.task_head import HeadShape
from jaxemb.models.model_config import ModelConfig, Traits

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
    summary_type: str | None = None
    """If the hidden layer is transformers' `SequenceSummary`, the token that it must read."""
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


def usual_heads(summary: HeadNames) -> dict[str, HeadNames]:
    """The task heads of most families, which differ only in the one that scores a whole text."""
    return {
        "SequenceClassification": summary,
        "TokenClassification": HeadNames("classifier"),
        "QuestionAnswering": HeadNames("qa_outputs"),
        "MultipleChoice": summary,
    }


def check_supported(theirs: Settings, required: Settings) -> None:
    for key, value in required.items():
        if theirs.get(key, value) != value:
            raise ModelError(f"{key}={theirs[key]!s:.80} is not supported, only {value}.")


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
    task_heads: Mapping[str, HeadNames]
    """The task heads that transformers has for this family, by what follows `AutoModelFor`."""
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

    def read_config(self, theirs: Settings, source: str) -> ModelConfig:
        given = dict(self.defaults)
        given |= {key: value for key, value in theirs.items() if value is not None}
        if "AutoModel" in given.get("auto_map", ()):
            raise ModelError(
                f"{source}: auto_map names code of the model's own, which jaxemb does not run."
            )
        # This key would overrule the family's own direction.
        direction = {"is_causal": self.fixed.get("attention.causal", False)}
        ours = {name: given[key] for name, key in self.config.items() if key in given}
        try:
            check_supported(given, {**_ALWAYS_REQUIRED, **self.required, **direction})
            ours |= self.derive(given)
        except ModelError as error:
            raise ModelError(f"{source}: {error}") from None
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
