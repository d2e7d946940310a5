"""The heads of fine-tuned models in Hugging Face folders, each way."""

from collections.abc import Mapping

import numpy as np

from jaxemb.checkpoint.families import Family
from jaxemb.checkpoint.families.family import HeadNames, Settings
from jaxemb.checkpoint.stored import check_shape
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.checkpoint.tensors import Tensor
from jaxemb.errors import ModelError
from jaxemb.models.base import Params
from jaxemb.models.encoder_config import EncoderConfig

_OURS = "jaxemb_task"  # a key of config.json, for what transformers has no place for
_KEPT = {"kind", "length", "pairs", "no_answer", "columns"}
_SQUAD_LENGTH = 384
_UNLABELLED_OUTPUTS = {"QuestionAnswering": 2, "MultipleChoice": 1}


def _layers(family: Family, names: HeadNames) -> dict[str, str]:
    """Our layers' names, and theirs."""
    theirs = {"hidden": names.hidden, "output": names.output}
    return {
        ours: family.prefix + name[1:] if name.startswith(".") else name
        for ours, name in theirs.items()
        if name
    }


def read_head(
    family: Family,
    config: EncoderConfig,
    settings: Settings,
    tensors: Mapping[str, Tensor],
    source: str,
) -> tuple[TaskSpec | None, Params]:
    """The task and its head, if the config names an architecture that has one."""
    architecture = str(settings.get("architectures"))
    hub_name = next((name for name in family.task_heads if f"For{name}" in architecture), "")
    names = family.task_heads.get(hub_name)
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
    labels = [named[str(index)] for index in range(len(named))]
    outputs, problem_type = _UNLABELLED_OUTPUTS.get(hub_name, len(labels)), None
    if hub_name == "SequenceClassification":
        problem_type = "regression" if outputs == 1 else "single_label_classification"
    is_unlabelled = hub_name in _UNLABELLED_OUTPUTS or (problem_type, outputs) == ("regression", 1)
    length = _SQUAD_LENGTH if hub_name == "QuestionAnswering" else config.max_length
    described = {
        "hub_class": (hub_name, problem_type),
        "labels": [] if is_unlabelled else labels,
        "length": min(length, config.max_length),
        "activation": names.activation,
        "bias": names.bias,
    }
    ours = settings.get(_OURS)
    spec = TaskSpec.parse(described | (ours if isinstance(ours, dict) else {}), source)
    head = {}
    for layer, name in _layers(family, names).items():
        size = config.width if layer == "hidden" else outputs
        head[layer] = {"kernel": read(f"{name}.weight", size, config.width)}
        if spec.bias:
            head[layer]["bias"] = read(f"{name}.bias", size)
    return spec, {"task": head}


def write_head(
    family: Family, spec: TaskSpec, heads: Params
) -> tuple[dict[str, np.ndarray], dict[str, object]]:
    """The head's tensors, and what the config must say of it."""
    names = family.task_heads.get(spec.hub_class.name) if spec.hub_class else None
    lacks = {
        "a BiLSTM over frozen features": spec.bilstm,
        "a CRF": spec.crf,
        "a marked predicate": spec.predicates,
        "this head": not names or (names.activation, names.bias) != (spec.activation, spec.bias),
    }
    for part, is_lacking in lacks.items():
        if is_lacking:
            raise ModelError(f"transformers has no place for {part}. Use the jaxemb format.")
    assert names and spec.hub_class
    tensors = {
        f"{name}.{'bias' if leaf == 'bias' else 'weight'}": np.ascontiguousarray(array.T)
        for layer, name in _layers(family, names).items()
        for leaf, array in heads["task"][layer].items()
    }
    stem = family.architectures[frozenset()].removesuffix("Model").removesuffix("LMHead")
    outputs = heads["task"]["output"]["kernel"].shape[1]
    labels = spec.labels or [f"LABEL_{index}" for index in range(outputs)]
    return tensors, {
        "architectures": [f"{stem}For{spec.hub_class.name}"],
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        _OURS: spec.model_dump(include={*_KEPT, *(spec.model_extra or ())}),
    }
