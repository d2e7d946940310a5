"""A model as it passes between files and the rest of jaxemb."""

import hashlib
import math
from dataclasses import dataclass

import jax
import numpy as np

from jaxemb.checkpoint.sentence_modules import FindModules
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import ModelError
from jaxemb.models.base import ModelConfig, Params
from jaxemb.text.vocabulary import Vocabulary

# Journals and caches hold fingerprints. So a setting that came later counts only if it is used.
_FIRST_RELEASED = frozenset(
    [
        "kind",
        "family",
        "vocab_size",
        "width",
        "num_layers",
        "num_heads",
        "mlp_width",
        "num_positions",
        "position_offset",
        "embedding_width",
        "shared_layers",
        "causal",
        "norm_first",
        "num_types",
        "activation",
        "norm_epsilon",
        "dropout",
        "attention_dropout",
        "cell_width",
        "cell_clip",
        "projection_clip",
        "skip_connections",
        "character_width",
        "filters",
        "num_highways",
        "word_length",
    ]
)


@dataclass(frozen=True, eq=False)
class StoredModel:
    config: ModelConfig
    params: Params
    """Float32 NumPy arrays: the model's under "model", and each head's by name under "heads"."""
    vocabulary: Vocabulary | None
    """Published ELMo weights have none, since they have no softmax."""
    task: TaskSpec | None = None
    sentence_modules: FindModules = lambda: None
    """A function, so that the hub is asked for them only when they are needed."""
    folder: str | None = None
    """Where a model in the jaxemb format was read, for the settings of the run that made it."""

    def fingerprint(self) -> str:
        """Of a sample of the weights, since a run's folder names a new model as the run goes on."""
        fields = type(self.config).model_fields
        unused = {
            name
            for name, value in self.config
            if name not in _FIRST_RELEASED and value == fields[name].default
        }
        digest = hashlib.sha256(self.config.model_dump_json(exclude=unused).encode())
        for leaf in jax.tree.leaves(self.params["model"]):
            digest.update(leaf.flat[:: max(leaf.size // 4096, 1)].tobytes())
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class TaskModel:
    """What predicts for a task. A baseline has no language model under its heads."""

    spec: TaskSpec
    heads: Params
    backbone: StoredModel | None

    @property
    def trains_backbone(self) -> bool:
        """If not, all that a run starts from is frozen, and it trains a new task model above."""
        return bool(self.backbone) and not self.spec.bilstm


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
