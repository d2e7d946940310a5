"""A family of Hugging Face models, described as data that can be read in both directions.

Here and in `families/`, "theirs" is transformers' name for something, and "ours" is jaxemb's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxemb.config import override
from jaxemb.errors import ModelError, first_line, warn
from jaxemb.models.heads.task_head import HeadShape
from jaxemb.models.model_config import ModelConfig, Traits
from jaxemb.models.transformer.encoder_config import EncoderConfig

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
    prefix: str | None = None
    """What the encoder's tensor names start with under this head, if not the family's prefix."""

    def shape(self, traits: Traits, is_summary: bool) -> HeadShape:
        """`is_summary` says that the head scores whole texts."""
        shape: dict[str, object] = {"activation": self.activation, "bias": self.bias}
        if self.norm:
            style = traits.head_style
            shape |= {"activation": style.activation, "hidden_bias": style.biases}
            shape |= {"norm_epsilon": style.norm_epsilon}
        shape["mean_pooling"] = is_summary and traits.pooling == "mean"
        shape["late_pooling"] = is_summary and traits.pooling == "late"
        return HeadShape.parse(shape, traits.name)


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


def _without_implied(ours: Settings) -> dict[str, Any]:
    """Leave out what our config takes from another of its keys, so that one model has one form."""
    heads, width = ours.get("attention.num_heads"), ours.get("width")
    implied = {
        "head.activation": ours.get("mlp.activation", "gelu"),
        "attention.num_kv_heads": heads,
        "attention.head_dim": width / heads if heads and width else None,
    }
    return {key: value for key, value in ours.items() if (key, value) not in implied.items()}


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
    nullable: tuple[str, ...] = ()
    """Their keys for which null is a value, and does not mean the default."""
    widths: Callable[[Any], Mapping[str, Sequence[int]]] = lambda _: {}
    """From our config, the widths of a module's concatenated tensors, where they are unequal."""
    began_as_remote_code: bool = False
    """Whether its published folders still name code of their own, which transformers took in."""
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
    def class_stem(self) -> str:
        """What the names of its classes start with in transformers, such as "Bert"."""
        return self.architectures[frozenset()].removesuffix("Model").removesuffix("LMHead")

    def read_config(self, theirs: Settings, source: str) -> ModelConfig:
        given = dict(self.defaults)
        given |= {
            key: value for key, value in theirs.items() if value is not None or key in self.nullable
        }
        self._check_own_code(given.get("auto_map", {}), source)
        # This key would overrule the family's own direction.
        direction = {"is_causal": self.fixed.get("attention.causal", False)}
        ours = {name: given[key] for name, key in self.config.items() if key in given}
        try:
            check_supported(given, {**_ALWAYS_REQUIRED, **self.required, **direction})
            ours = _rename_activations(ours | dict(self.derive(given)), self.activations)
            ours = _without_implied(ours)
        except ModelError as error:
            raise ModelError(f"{source}: {error}") from None
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"{source}: {first_line(error)} is not supported.") from None
        named = {"family": self.model_type} if "family" in self.Config.model_fields else {}
        return self.Config.parse(override(named, {**self.fixed, **ours}), source)

    def _check_own_code(self, auto_map: Mapping[str, str], source: str) -> None:
        """A folder's code is never run. If its class is not the family's, it is another model."""
        if "AutoModel" not in auto_map or self.began_as_remote_code:
            return
        finding = f"{source}: auto_map names code of the model's own, which jaxemb does not run."
        if not auto_map["AutoModel"].endswith(f".{self.class_stem}Model"):
            raise ModelError(finding)
        warn(f"{finding} It is read as a plain {self.model_type}, as in transformers by default.")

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
            # Dropout changes no result, so a family that has no key for it leaves it out.
            unwritten = dict.fromkeys({"dropout"} - self.config.keys())
            return again.meaning() | unwritten == config.meaning() | unwritten
        except (ModelError, ValueError):
            return False
