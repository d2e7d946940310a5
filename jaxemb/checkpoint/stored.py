"""A model as it passes between files and the rest of jaxemb."""

import math
from dataclasses import dataclass

import numpy as np

from jaxemb.errors import ModelError
from jaxemb.models.base import Params
from jaxemb.models.parameters import AnyConfig
from jaxemb.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class StoredModel:
    config: AnyConfig
    params: Params
    """Float32 NumPy arrays: the model's under "model", and each head's by name under "heads"."""
    vocabulary: Vocabulary | None
    """Published ELMo weights have none, since they have no softmax."""


def aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """A float32 array on a 64-byte boundary, which JAX's CPU backend can use without a copy."""
    raw = np.empty(4 * math.prod(shape) + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + len(raw) - 64].view(np.float32).reshape(shape)


def check_shape(source: str, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(found) != tuple(expected):
        raise ModelError(
            f"{source}: '{name}' has shape {tuple(found)}, but the config implies"
            f" {tuple(expected)}. The weights and the config are not of the same model."
        )
