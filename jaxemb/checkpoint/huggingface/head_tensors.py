"""The heads of fine-tuned models in Hugging Face folders, read and written."""

from collections import Counter
from collections.abc import Mapping

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.checkpoint.families import Family
from jaxemb.checkpoint.huggingface.family import HeadNames, Settings, check_supported
from jaxemb.checkpoint.huggingface.tensors import Tensor
from jaxemb.checkpoint.stored import check_tensors
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import ModelError, warn
from jaxemb.models.architecture import Params
from jaxemb.models.heads.task_head import TaskHead
from jaxemb.models.model_config import ModelConfig
from jaxemb.text.tokenizers import Tokenizer

_OURS = "jaxemb_task"  # a key of config.json, for the settings that transformers does not have
_KEPT = ("kind", "hub_class", "label_type", "length", "pairs", "columns")
_KEPT_FOR_ANSWERS = ("no_answer", "longest_answer")
_SQUAD_LENGTH = 384
_UNLABELLED_OUTPUTS = {"QuestionAnswering": 2, "MultipleChoice": 1}
_SUMMARIES = ("SequenceClassification", "MultipleChoice")


def _tensor_name(family: Family, names: HeadNames, layer: str, leaf: str) -> str:
    """Their name for one of the parameters of a `TaskHead`."""
    module = getattr(names, layer)
    module = family.prefix + module[1:] if module.startswith(".") else module
    return f"{module}.{'bias' if leaf == 'bias' else 'weight'}"


def _class_name(family: Family, hub_name: str) -> str:
    return f"{family.class_stem}For{hub_name}{family.task_heads[hub_name].variant}"


def prefix_under(family: Family, spec: TaskSpec) -> str:
    """What the encoder's tensor names start with, in a file that has this task's head."""
    names = family.task_heads.get(spec.hub_class.name) if spec.hub_class else None
    return (names and names.prefix) or family.prefix


def pretrained_layers(family: Family, names: HeadNames, heads: Params) -> Params:
    """The layers of a new head that pre-training has already made, such as BERT's pooler."""
    layers = {}
    for ours, theirs in family.heads.items():
        head, _, module = ours.partition("/")
        for layer in ("hidden", "norm"):
            if getattr(names, layer) == theirs and head in heads:
                layers[layer] = heads[head][module]
    return layers


def ends_with_padding(
    config: ModelConfig, spec: TaskSpec, tokenizer: Tokenizer, settings: Settings
) -> bool:
    """Whether transformers would take the last token, which a causal head reads, for padding."""
    reads_last = config.traits().causal and spec.hub_class and spec.hub_class.name in _SUMMARIES
    last_tokens = tokenizer.post_processor.after[-1:]
    return bool(reads_last) and settings.get("pad_token_id") in last_tokens


def read_head(
    family: Family,
    config: ModelConfig,
    settings: Settings,
    tensors: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    source: str,
) -> tuple[TaskSpec | None, Params]:
    """The task and its head, if the config names an architecture that has one."""
    architecture = str(settings.get("architectures"))
    hub_name = next((name for name in family.task_heads if f"For{name}" in architecture), "")
    names = family.task_heads.get(hub_name)
    if not names:
        return None, {}
    required: dict[str, object] = {}
    if names.summary_type:
        required |= {"summary_type": names.summary_type, "summary_activation": names.activation}
        required |= {"summary_use_proj": True, "summary_proj_to_labels": False}
    if names.variant not in architecture:
        required["architectures"] = _class_name(family, hub_name)
    try:
        check_supported(settings, required)
    except ModelError as error:
        warn(f"{source}: {error} The model is opened without its head.")
        return None, {}

    output_kernel = tensors.get(_tensor_name(family, names, "output", "kernel"))
    labels = _labels(settings, output_kernel, source)
    outputs = _UNLABELLED_OUTPUTS.get(hub_name, len(labels))
    spec = _read_spec(hub_name, labels, config, settings, source)
    if ends_with_padding(config, spec, tokenizer, settings):
        warn(
            f"{source}: each text ends with the token of pad_token_id, so the head reads the token"
            " before that, which jaxemb cannot. The model is opened without its head."
        )
        return None, {}
    spec = spec.replace(**dict(names.shape(config.traits(), hub_name in _SUMMARIES)))
    module = TaskHead(outputs, spec.head_shape)
    inputs = np.zeros((1, 1, config.traits().dim), np.float32)
    shapes = jax.eval_shape(module.init, jax.random.key(0), inputs, np.zeros((1, 1), np.int32))
    head = {}
    for path, expected in flatten_dict(shapes["params"]).items():
        name = _tensor_name(family, names, *path)
        found = {name: tensors[name]} if name in tensors else {}
        check_tensors(source, found, {name: expected.shape[::-1]})
        head[path] = np.ascontiguousarray(tensors[name].read().T, np.float32)
    return spec, {"task": unflatten_dict(head)}


def _labels(settings: Settings, output: Tensor | None, source: str) -> list[str]:
    """If the config does not name the labels, the output layer says how many there are."""
    named = settings.get("id2label")
    if not named:
        return _unnamed_labels(output.shape[0] if output and output.shape else 1)
    if not isinstance(named, dict) or set(named) != set(map(str, range(len(named)))):
        raise ModelError(f"{source}: id2label must name the labels numbered from 0.")
    names = [str(named[str(index)]) for index in range(len(named))]
    # Scores are given by name, so two outputs with one name would hide each other.
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _unnamed_labels(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def _read_spec(
    hub_name: str, labels: list[str], config: ModelConfig, settings: Settings, source: str
) -> TaskSpec:
    problem_type = None
    if hub_name == "SequenceClassification":
        problem_type = settings.get("problem_type") or "single_label_classification"
        if len(labels) == 1 and problem_type != "multi_label_classification":
            problem_type = "regression"
            labels = []
    max_length = config.traits().max_length
    if hub_name == "QuestionAnswering":
        max_length = min(max_length, _SQUAD_LENGTH)
    described = {
        "hub_class": [hub_name, problem_type],
        "labels": [] if hub_name in _UNLABELLED_OUTPUTS else labels,
        "length": max_length,
    }
    # transformers keeps our key when it trains an export for another task, and it is then stale.
    ours = settings.get(_OURS)
    merged = described | ours if isinstance(ours, dict) else described
    is_stale = merged["hub_class"] != described["hub_class"]
    return TaskSpec.parse(described if is_stale else merged, source)


def _in_users_units(output: Params, spec: TaskSpec) -> Params:
    """transformers gives a head's output as it is, so the last layer undoes any standardising."""
    layer = {name: array * spec.target_scale for name, array in output.items()}
    if spec.target_mean:
        layer["bias"] += spec.target_mean
    return layer


def write_head(
    family: Family, config: ModelConfig, spec: TaskSpec, heads: Params
) -> tuple[dict[str, np.ndarray], dict[str, object]]:
    """The head's tensors, and what the config must say of it."""
    hub_name, problem_type = spec.hub_class or ("", None)
    names = family.task_heads.get(hub_name)
    has_head = names and names.shape(config.traits(), hub_name in _SUMMARIES) == spec.head_shape
    unsupported = {
        "a BiLSTM over frozen features": spec.bilstm,
        "a CRF": spec.crf,
        "a marked predicate": spec.predicates,
        "the targets' mean in a head with no bias": spec.target_mean and not spec.bias,
        "this head": not has_head,
    }
    for part, is_used in unsupported.items():
        if is_used:
            raise ModelError(f"transformers has no place for {part}. Use the jaxemb format.")
    assert names
    head = heads["task"] | {"output": _in_users_units(heads["task"]["output"], spec)}
    tensors = {
        _tensor_name(family, names, *path): np.ascontiguousarray(array.T)
        for path, array in flatten_dict(head).items()
    }
    outputs = head["output"]["kernel"].shape[1]
    labels = spec.labels or _unnamed_labels(outputs)
    return tensors, {
        "architectures": [_class_name(family, hub_name)],
        "problem_type": problem_type,
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        _OURS: spec.model_dump(include={*_KEPT, *_KEPT_FOR_ANSWERS, *(spec.model_extra or ())}),
    }
