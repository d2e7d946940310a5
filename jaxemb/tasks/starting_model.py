"""What a fine-tuning run starts from: its full spec, and the parameters that are not random."""

import dataclasses
from collections import Counter
from collections.abc import Callable

from jaxemb.checkpoint.families import family_for
from jaxemb.checkpoint.huggingface.family import HeadNames
from jaxemb.checkpoint.huggingface.head_tensors import pretrained_layers
from jaxemb.checkpoint.model_files import is_vector_file, read_model
from jaxemb.checkpoint.stored import StoredModel, TaskModel
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import ConfigError, warn
from jaxemb.formats.writers.static_vectors import StaticVectors, read_static_vectors
from jaxemb.inference.model import load
from jaxemb.inference.word_table import word_table
from jaxemb.models.architecture import Params
from jaxemb.models.heads.task_head import CONCAT_NORM_EPSILON, HeadShape
from jaxemb.models.heads.window import WindowConfig
from jaxemb.models.model_config import NO_LIMIT
from jaxemb.models.registry import architecture_of
from jaxemb.tasks.data.datasets import TaskData
from jaxemb.tasks.data.labels import Labels
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.kinds import kind_of, with_kind
from jaxemb.tasks.task_config import TaskConfig
from jaxemb.tasks.task_network import task_heads
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.words import Text, normal_form

_MAX_WORDS = 100_000


def starting_model(config: FinetuneConfig, data: TaskData) -> TaskModel:
    task, spec = config.task, data.spec
    # At the learning rates that a BiLSTM needs, a tanh would saturate.
    activation = "tanh" if task.method == "full" else "relu"
    spec = spec.replace(activation=activation if kind_of(spec).is_summary else None)
    if task.method == "window":
        return _over_words(spec, task.window, data, config.init_from)
    stored = read_model(config.init_from) if config.init_from else None
    if task.method == "features":
        return _over_features(spec.replace(bilstm=task.bilstm), data, stored)
    if not stored:
        raise ConfigError(
            "Set init_from to the model to fine-tune. With no init_from, a baseline needs"
            " task.method=features."
        )
    return _over_language_model(spec, config, stored)


def _over_language_model(spec: TaskSpec, config: FinetuneConfig, stored: StoredModel) -> TaskModel:
    task = config.task
    stored = with_dropout(stored, task.dropout)
    if task.add_markers:
        stored = _with_special_tokens(stored)
    spec = with_length(spec, config.data.length, stored)
    shape, heads = _concat_head(spec, task) if task.concat_pooling else _usual_head(spec, stored)
    kind = kind_of(spec)
    spec = kind.for_head(spec.replace(**dict(shape)))

    if stored.task:
        before = with_kind(stored.task)
        if not dict(task).get("labels") and _has_same_labels(before, spec):
            spec = spec.replace(labels=before.labels)
        continued = None
        if _head_of(before) == _head_of(spec):
            continued = kind.continuing(spec, before, task_heads(before, stored.params["heads"]))
        if continued:
            spec, heads = continued
        else:
            warn(
                f"The head of {config.init_from} is for another task, other labels or other units."
                " A new one starts."
            )

    if task.lm_weight and not stored.config.traits().tied_output:
        if "next_piece" not in stored.params["heads"]:
            raise ConfigError(
                f"task.lm_weight needs an output table, which {config.init_from} lacks."
            )
        heads["next_piece"] = stored.params["heads"]["next_piece"]
    return TaskModel(spec, heads, stored)


def with_dropout(model: StoredModel, rate: float | None) -> StoredModel:
    if rate is None:
        return model
    rates = dict.fromkeys(model.config.dropouts(), rate)
    return dataclasses.replace(model, config=model.config.replace(**rates))


def _with_special_tokens(model: StoredModel) -> StoredModel:
    """A subword model that has no special tokens gets those of GPT-1's fine-tuning."""
    old = model.vocabulary
    if not isinstance(old, Tokenizer) or old.has_special_tokens:
        return model
    new = old.with_special_tokens("<start>", "<delimiter>", "<classify>")
    config = model.config.replace(vocab_size=max(model.config.traits().vocab_size or 0, len(new)))
    params = architecture_of(config).adapt(model.params, config, old, new)
    return dataclasses.replace(model, config=config, params=params, vocabulary=new)


def _usual_head(spec: TaskSpec, stored: StoredModel) -> tuple[HeadShape, Params]:
    """The head's shape, and any of its layers that pre-training has made."""
    family = family_for(stored.config)
    names = HeadNames(activation=spec.activation)
    heads: Params = {}
    if family and spec.hub_class:
        # The family's own shape of head, so that the result can be exported.
        names = family.task_heads.get(spec.hub_class.name, names)
        heads = {"task": pretrained_layers(family, names, stored.params["heads"])}
    return names.shape(stored.config.traits(), kind_of(spec).is_summary), heads


def _concat_head(spec: TaskSpec, task: TaskConfig) -> tuple[HeadShape, Params]:
    """ULMFiT's head, with layer norms for its batch norms, so that texts do not interact."""
    if not kind_of(spec).is_summary:
        raise ConfigError(
            f"task.concat_pooling sums up a whole text, which task.kind={task.kind} does not."
            " Start from that kind's preset, and set the optimizer's keys there."
        )
    hidden = {"activation": "relu", "head_width": task.head_width}
    return HeadShape(concat_pooling=True, norm_epsilon=CONCAT_NORM_EPSILON).replace(**hidden), {}


def _has_same_labels(before: TaskSpec, spec: TaskSpec) -> bool:
    """In any order, and in any letter case that does not make another label."""
    if sorted(map(str.casefold, before.labels)) != sorted(map(str.casefold, spec.labels)):
        return False
    numbers = set(map(Labels(before.labels).find, spec.labels))
    return numbers == set(range(len(before.labels)))


def _head_of(spec: TaskSpec) -> dict[str, object]:
    return spec.model_dump(include={"kind", "labels", "crf", "bilstm", *HeadShape.model_fields})


def with_length(spec: TaskSpec, length: int | None, stored: StoredModel | None) -> TaskSpec:
    """The spec with the length that a user asks for, or else with the most that will do."""
    most = stored.config.traits().max_length if stored and not spec.bilstm else NO_LIMIT
    return spec.replace(length=min(length or spec.length, most))


def _count_words(data: TaskData, form: Callable[[str], str]) -> Counter[str]:
    passages = dict.fromkeys(passage for example in data.train for passage in example.passages)
    return Counter(form(word) for passage in passages for word in Text.of(passage).words)


def _over_features(spec: TaskSpec, data: TaskData, stored: StoredModel | None) -> TaskModel:
    assert spec.bilstm
    file = spec.bilstm.vectors
    counts = _count_words(data, str.lower)
    if spec.bilstm.word_width:
        spec = spec.replace(words=[word for word, _ in counts.most_common(_MAX_WORDS)])
    if not file:
        return TaskModel(spec, {}, stored)
    words, vectors = read_static_vectors(file)
    if not any(word.lower() in counts for word in words):
        raise ConfigError(f"{file} has a vector for no word of data.train.")
    return TaskModel(spec.replace(static_words=words), {"static": {"embedding": vectors}}, stored)


def _over_words(
    spec: TaskSpec, window: WindowConfig, data: TaskData, source: str | None
) -> TaskModel:
    counts = _count_words(data, normal_form)
    spec = spec.replace(window=window, words=[word for word, _ in counts.most_common(_MAX_WORDS)])
    if not source:
        return TaskModel(spec, {}, None)
    words, vectors = _read_word_vectors(source)
    rows: dict[str, int] = {}
    for row, word in enumerate(words):
        rows.setdefault(normal_form(word), row)  # The first form is as a rule the commonest.
    if counts.keys().isdisjoint(rows):
        raise ConfigError(f"{source} has a vector for no word of data.train.")
    spec = spec.replace(window=window.replace(word_width=vectors.shape[1]), static_words=list(rows))
    if len(rows) < len(words):  # A table may be large, so it is copied only to drop rows.
        vectors = vectors[list(rows.values())]
    return TaskModel(spec, {"static": {"embedding": vectors}}, None)


def _read_word_vectors(source: str) -> StaticVectors:
    if is_vector_file(source):
        return read_static_vectors(source, form=normal_form)
    table = word_table(load(source).runner)
    if not table:
        raise ConfigError(
            f"task.method=window starts from one vector for each word, and those of {source}"
            " depend on the context. Set init_from to a word2vec run, a word2vec or GloVe file,"
            " or null."
        )
    return table
