"""A model as it passes between files and the rest of jaxemb."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxemb.checkpoint.sentence_modules import FindModules, find_or_reason
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import ModelError
from jaxemb.models.architecture import Params
from jaxemb.models.model_config import ModelConfig
from jaxemb.storage.cache import hash_json
from jaxemb.text.vocabularies.vocabulary import Vocabulary, tokenizer_fingerprint

T = TypeVar("T")

_BLOCK_NUMBERS = 1 << 21


@dataclass(frozen=True, eq=False)
class StoredModel:
    config: ModelConfig
    params: Params
    """The model's under "model", and each head's by name under "heads".

    They are float32 NumPy arrays, unless `load` has kept them in 16 bits or on the devices.
    """
    vocabulary: Vocabulary | None
    """Published ELMo weights have none, since they have no softmax."""
    task: TaskSpec | None = None
    sentence_modules: FindModules = lambda: None
    """A function, so that the hub is asked for them only when they are needed."""
    folder: str | None = None
    """Where a model in the jaxemb format was read, for the settings of the run that made it."""

    def in_float32(self) -> "StoredModel":
        """With its parameters on the host, as training and the jaxemb format need them."""
        leaves = jax.tree.leaves(self.params)
        if all(isinstance(leaf, np.ndarray) and leaf.dtype == np.float32 for leaf in leaves):
            return self
        params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), self.params)
        return dataclasses.replace(self, params=params)

    def __reduce__(self) -> tuple[type["StoredModel"], tuple[object, ...]]:
        """The copy needs neither this process's devices nor the hub."""
        modules = functools.partial(_as_given, find_or_reason(self.sentence_modules))
        params = jax.device_get(self.params)
        return StoredModel, (self.config, params, self.vocabulary, self.task, modules, self.folder)

    def fingerprint(self) -> str:
        """A hash of all that decides the model's states: its settings, weights and vocabulary."""
        # Defaults are left out, so that a setting which is added later changes no fingerprint.
        settings = self.config.by_short_key(exclude_defaults=True)
        vocabulary = self.vocabulary and tokenizer_fingerprint(self.vocabulary)
        return hash_json([settings, hash_params(self.params["model"]), vocabulary])

    def fingerprint_with_heads(self) -> str:
        task = self.task and self.task.model_dump_json(exclude_defaults=True)
        return hash_json([self.fingerprint(), hash_params(self.params["heads"]), task])


def _as_given(value: T) -> T:
    return value


@dataclass(frozen=True, eq=False)
class TaskModel:
    """What predicts for a task. A baseline has no language model under its heads."""

    spec: TaskSpec
    heads: Params
    backbone: StoredModel | None

    @property
    def trains_backbone(self) -> bool:
        """Whether a run fine-tunes the language model. If not, it trains a task model above it."""
        return bool(self.backbone) and not self.spec.bilstm


def hash_params(params: Params) -> str:
    """A hash of every value, name and shape, wherever and in whatever dtype the arrays lie."""
    hashes: list[str] = []
    with ThreadPoolExecutor(4) as pool:
        for leaf in jax.tree.leaves(params):
            # A transposed array is copied to be hashed, so it is taken a block at a time.
            blocks = np.array_split(np.atleast_1d(leaf), np.size(leaf) // _BLOCK_NUMBERS + 1)
            hashes += pool.map(_hash_block, blocks)
    return hash_json([jax.tree.map(np.shape, params), hashes])


def _hash_block(block: np.ndarray) -> str:
    numbers = np.ascontiguousarray(block, np.float32)
    return hashlib.sha256(numbers.ravel().view(np.uint8).data).hexdigest()


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """An array on a 64-byte boundary, which JAX's CPU backend can use without a copy."""
    raw = np.zeros(np.dtype(dtype).itemsize * math.prod(shape) + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + len(raw) - 64].view(dtype).reshape(shape)


def check_tensors(
    source: str, found: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """The tensors `found` in a file must be just those that the config implies, in those shapes."""
    for name, shape in shapes.items():
        if name not in found:
            raise ModelError(f"{source}: the weights lack the tensor '{name}'.")
        if found[name].shape != shape:
            raise ModelError(
                f"{source}: '{name}' has shape {found[name].shape}, but the config implies"
                f" {shape}. The weights and the config are not of the same model."
            )
    if extra := found.keys() - shapes.keys():
        raise ModelError(
            f"{source}: the weights hold '{min(extra)}', which the config does not explain."
        )
