"""A family of Hugging Face models, described as data that can be read in both directions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxemb.errors import ModelError
from jaxemb.models.encoder import EncoderConfig

_ACTIVATIONS = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}


class HeadNames(NamedTuple):
    """Where a task's head is: its last layer, and any hidden one before it."""

    output: str = "classifier"
    hidden: str | None = None
    activation: str | None = None
    bias: bool = True


@dataclass(frozen=True)
class Family:
    model_type: str
    prefix: str
    """What the encoder's tensor names start with, in a file that also has heads."""
    config: Mapping[str, str]
    """Our config's keys, and theirs."""
    weights: Mapping[str, str | tuple[str, ...]]
    """Our modules and theirs. `{}` is a layer's number; a tuple is joined side by side."""
    heads: Mapping[str, str]
    """The same for heads. A name that starts with a dot is under the prefix."""
    architectures: Mapping[frozenset[str], str]
    """The class in transformers for a set of heads, the largest set first."""
    classifier: HeadNames
    """The head for a whole text or pair."""
    chooser: HeadNames | None
    """The head for multiple choice."""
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
    derive: Callable[[dict[str, Any]], dict[str, Any]] = lambda _: {}
    """Our config's values that follow from others."""

    def head_names(self, kind: str) -> HeadNames | None:
        heads = {"tagging": HeadNames(), "question_answering": HeadNames("qa_outputs")}
        return (heads | {"multiple_choice": self.chooser}).get(kind, self.classifier)

    def read_config(self, theirs: Mapping[str, Any], source: str) -> EncoderConfig:
        for key, value in self.required.items():
            if theirs.get(key, value) != value:
                raise ModelError(f"{source}: {key}={theirs[key]} is not supported, only {value}.")
        given = {
            **self.defaults,
            **{key: value for key, value in theirs.items() if value is not None},
        }
        ours = {name: given[key] for name, key in self.config.items() if key in given}
        if isinstance(ours.get("activation"), str):
            ours["activation"] = _ACTIVATIONS.get(ours["activation"], ours["activation"])
        config = EncoderConfig.parse({"family": self.model_type, **self.fixed, **ours}, source)
        return config.replace(**self.derive(ours))

    def write_config(self, config: EncoderConfig) -> dict[str, Any]:
        ours = config.model_dump() | {"embedding_width": config.table_width}
        ours["activation"] = {ours: name for name, ours in _ACTIVATIONS.items()}[config.activation]
        return {
            "model_type": self.model_type,
            **{key: ours[name] for name, key in self.config.items()},
        }

    def can_hold(self, config: EncoderConfig) -> bool:
        try:
            again = self.read_config(self.write_config(config), self.model_type)
            return again.replace(family=config.family) == config
        except (ModelError, ValueError):
            return False
