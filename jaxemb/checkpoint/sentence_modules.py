"""How a sentence-transformers model makes one vector of a text."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxemb.errors import ModelError

Matrix = Float[np.ndarray, "texts dim"]
Mode = Literal["first", "max", "mean", "sqrt_length", "weighted", "last"]
"""A way of pooling. "sqrt_length" is the sum over the root of the length, and "weighted" is a mean
weighted by position."""
Role = Literal["query", "document"]
StepParams = Mapping[str, Mapping[str, Any]]

STEPS_HEAD = "sentence_steps"
"""Among a run's heads, the `StepParams` that it trains."""
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def _sigmoid(x: Matrix) -> Matrix:
    return (1 + np.tanh(x / 2)) / 2


def _gelu(x: Matrix) -> Matrix:
    from scipy.special import ndtr

    return x * ndtr(x)


ACTIVATIONS: dict[str, Callable[[Matrix], Matrix]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": _gelu,
    "Sigmoid": _sigmoid,
    "SiLU": lambda x: x * _sigmoid(x),
}
"""By the names of their classes in `torch.nn`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    activation: str
    has_residual: bool
    tensors: Mapping[str, np.ndarray] = dataclasses.field(repr=False)
    """Named and laid out as in PyTorch: "linear.weight" is (outputs, inputs)."""

    def __call__(self, x: Any, activations: Mapping[str, Callable] = ACTIVATIONS) -> Any:
        """With JAX's `activations`, this takes JAX's arrays."""
        tensors = self.tensors
        y = x @ tensors["linear.weight"].T + tensors.get("linear.bias", 0)
        y = activations[self.activation](y)
        if not self.has_residual:
            return y
        return y + (x @ tensors["residual.weight"].T if "residual.weight" in tensors else x)


@dataclasses.dataclass(frozen=True)
class Normalize:
    def __call__(self, x: Matrix) -> Matrix:
        return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


@dataclasses.dataclass(frozen=True, eq=False)
class SentenceModules:
    """The fields are in the order in which they apply. A model with no modules has the defaults."""

    max_length: int
    """In tokens, including the prompt and the special tokens."""
    prompts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    default_prompt: str | None = None
    """The name of one of `prompts`."""
    lowercase: bool = False
    modes: tuple[Mode, ...] = ("mean",)
    """The ways of pooling, whose results are concatenated."""
    pools_prompt: bool = True
    steps: tuple[Dense | Normalize, ...] = ()
    truncate_dim: int | None = None
    similarity: str | None = None
    """The measure that suits the vectors. None is the cosine."""

    def prompt_name(self, role: Role) -> str | None:
        """Which of `prompts` goes before such a text in a search."""
        usual = (name for name in _PROMPT_NAMES[role] if self.prompts.get(name))
        return next(usual, self.default_prompt)

    def step_params(self) -> StepParams:
        """The weights of the dense steps, for training."""
        return {
            str(index): {name.replace(".", "_"): x for name, x in step.tensors.items()}
            for index, step in enumerate(self.steps)
            if isinstance(step, Dense)
        }

    def with_step_params(self, params: StepParams) -> Self:
        steps = list(self.steps)
        for index, step in enumerate(steps):
            if isinstance(step, Dense):
                own = params[str(index)]
                tensors = {name: own[name.replace(".", "_")] for name in step.tensors}
                steps[index] = dataclasses.replace(step, tensors=tensors)
        return dataclasses.replace(self, steps=tuple(steps))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self).encode("utf-8", "backslashreplace"))
        for step in self.steps:
            if isinstance(step, Dense):
                for _, tensor in sorted(step.tensors.items()):
                    digest.update(tensor.tobytes())
        return digest.hexdigest()


class Unsupported(NamedTuple):
    """Modules that jaxemb cannot follow. The model under them still gives word vectors."""

    reason: str


FindModules = Callable[[], SentenceModules | Unsupported | None]
"""Gives None for a model that has no modules, and raises `ModelError` if the hub cannot say."""


def find_or_reason(find: FindModules) -> SentenceModules | Unsupported | None:
    """For a job that can do without them, if the hub cannot be reached."""
    try:
        return find()
    except ModelError as error:
        return Unsupported(str(error))
