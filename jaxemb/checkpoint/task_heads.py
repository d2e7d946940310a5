"""The heads of fine-tuned models in Hugging Face folders, each way."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxemb.checkpoint.families import Family
from jaxemb.checkpoint.stored import check_shape
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.checkpoint.tensors import Tensor
from jaxemb.errors import ModelError
from jaxemb.models.base import Params
from jaxemb.models.encoder_config import EncoderConfig

_CLASSES = {
    "classification": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "question_answering": "ForQuestionAnswering",
    "multiple_choice": "ForMultipleChoice",
}
_OURS = "jaxemb_task"  # a key of config.json, for what transformers has no place for
_KEPT = {"length", "pairs", "no_answer", "columns"}
_SQUAD_LENGTH = 384


def _layers(family: Family, kind: str) -> dict[str, str]:
    """Our layers' names, and theirs."""
    names = family.head_names(kind)
    assert names
    theirs = {"hidden": names.hidden, "output": names.output}
    return {
        ours: family.prefix + name[1:] if name.startswith(".") else name
        for ours, name in theirs.items()
        if name
    }


def read_head(
    family: Family,
    config: EncoderConfig,
    settings: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    source: str,
) -> tuple[TaskSpec | None, Params]:
    """The task and its head, if the config names an architecture that has one."""
    architecture = str(settings.get("architectures"))
    kind = next((kind for kind, ending in _CLASSES.items() if ending in architecture), "")
    names = family.head_names(kind) if kind else None
    if not names or settings.get("problem_type") == "multi_label_classification":
        return None, {}

    def read(name: str, *shape: int) -> np.ndarray:
        if name not in tensors:
            raise ModelError(f"{source}: the weights lack the tensor '{name}'.")
        check_shape(source, name, tensors[name].shape, shape)
        return np.ascontiguousarray(tensors[name].read().T, np.float32)

    named = settings.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    if not isinstance(named, dict) or set(named) != set(map(str, range(len(named)))):
        raise ModelError(f"{source}: id2label must name the labels numbered from 0.")
    kind = "regression" if kind == "classification" and len(named) == 1 else kind
    has_labels = kind in ("classification", "tagging")
    length = _SQUAD_LENGTH if kind == "question_answering" else config.max_length
    described = {
        "kind": kind,
        "labels": [named[str(index)] for index in range(len(named) * has_labels)],
        "length": min(length, config.max_length),
        "activation": names.activation,
        "bias": names.bias,
    }
    ours = settings.get(_OURS)
    spec = TaskSpec.parse(described | (ours if isinstance(ours, dict) else {}), source)
    head = {}
    for layer, name in _layers(family, kind).items():
        size = config.width if layer == "hidden" else spec.outputs
        head[layer] = {"kernel": read(f"{name}.weight", size, config.width)}
        if spec.bias:
            head[layer]["bias"] = read(f"{name}.bias", size)
    return spec, {"task": head}


def write_head(
    family: Family, spec: TaskSpec, heads: Params
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The head's tensors, and what the config must say of it."""
    names = family.head_names(spec.kind)
    lacks = {
        "a BiLSTM over frozen features": spec.bilstm,
        "a CRF": spec.crf,
        "a marked predicate": spec.predicates,
        "this head": not names or (names.activation, names.bias) != (spec.activation, spec.bias),
    }
    for part, is_lacking in lacks.items():
        if is_lacking:
            raise ModelError(f"transformers has no place for {part}. Use the jaxemb format.")
    tensors = {
        f"{name}.{'bias' if leaf == 'bias' else 'weight'}": np.ascontiguousarray(array.T)
        for layer, name in _layers(family, spec.kind).items()
        for leaf, array in heads["task"][layer].items()
    }
    stem = family.architectures[frozenset()].removesuffix("Model").removesuffix("LMHead")
    labels = spec.labels or [f"LABEL_{index}" for index in range(spec.outputs)]
    return tensors, {
        "architectures": [stem + _CLASSES[spec.kind]],
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        _OURS: spec.model_dump(include=_KEPT),
    }
