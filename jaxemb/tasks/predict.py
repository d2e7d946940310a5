"""The jobs that use a finished model: `evaluate` and `predict`."""

import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from jaxemb.checkpoint.model_files import read_any_model
from jaxemb.checkpoint.stored import StoredModel, TaskModel
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.config import Config, override
from jaxemb.errors import ConfigError, InputError
from jaxemb.formats.inputs import Data, Texts, find_inputs, index_of, is_lone, names_to_store
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.reading import RecordOptions
from jaxemb.formats.results import Table
from jaxemb.formats.sources import can_reread, find_sources
from jaxemb.inference.model import Model, ModelSource
from jaxemb.pretraining import lm_evaluation
from jaxemb.tasks.finetune_config import ExampleConfig, FinetuneConfig
from jaxemb.tasks.kinds import kind_of
from jaxemb.tasks.predictor import Predictor, as_task_model
from jaxemb.tasks.starting_model import with_length
from jaxemb.training.job_config import Overrides


class _Settings(Config):
    data: ExampleConfig = ExampleConfig()


def _open(model: ModelSource) -> tuple[StoredModel | TaskModel, str]:
    if isinstance(model, Model):
        return model.stored, "This model"
    return read_any_model(model), os.fspath(model)


def _settle(
    model: TaskModel, task: str | None, overrides: Overrides
) -> tuple[TaskSpec, RecordOptions]:
    """The model's spec and the way to read, under a preset's name and the user's settings."""
    spec, data = model.spec, _Settings.parse(override({}, overrides or {}), "The settings").data
    if task:
        preset = FinetuneConfig.read(task)
        if preset.task.kind != spec.kind:
            raise ConfigError(
                f"The task {task} is {preset.task.kind}, and the model does {spec.kind}."
            )
        spec = kind_of(spec).for_preset(spec, preset.task).replace(columns=preset.data.options)
    spec = spec.replace(label_type=data.label_type or spec.label_type)
    return with_length(spec, data.length, model.backbone), data.options


def _named(spec: TaskSpec, names: tuple[str, ...]) -> TaskSpec:
    """A model that only numbers its labels takes their names from a data set that lists them."""
    numbers = [str(number) for number in range(len(names))]
    is_numbered = [label.removeprefix("LABEL_") for label in spec.labels] == numbers
    return spec.replace(labels=names) if is_numbered and set(names) != set(numbers) else spec


# So that calling `predict` on a loaded model again compiles nothing. An entry goes with its model.
_KEPT: weakref.WeakKeyDictionary[Model, tuple[StoredModel, TaskSpec, Predictor]]
_KEPT = weakref.WeakKeyDictionary()


def _predictor(given: ModelSource, model: TaskModel, spec: TaskSpec) -> Predictor:
    if not isinstance(given, Model):
        return Predictor(model, spec, "float32")
    if given not in _KEPT or _KEPT[given][:2] != (given.stored, spec):
        _KEPT[given] = given.stored, spec, Predictor(model, spec, given.dtype)
    return _KEPT[given][2]


def evaluate(
    data: Data,
    model: ModelSource,
    overrides: Overrides = None,
    *,
    task: str | None = None,
) -> dict[str, Any]:
    """Score a model on files or tables: for its task if it has one, or else as a language model.

    `overrides` has dotted keys, such as `data.column`. `task` names a fine-tuning preset, for
    files in that data set's layout.
    """
    names = names_to_store(data, "data.eval")
    if not (sources := find_sources(names)):
        raise InputError("There is nothing to evaluate on: the list is empty.")
    stored, name = _open(model)
    if isinstance(stored, StoredModel) and not stored.task and not task:
        return lm_evaluation.evaluate(names, stored, name, overrides)
    found = as_task_model(stored, name)
    spec, options = _settle(found, task, overrides)
    kind = kind_of(spec)
    reader = kind.Reader(spec, options, labelled=True)
    examples = list(reader.read(sources))
    spec = _named(spec, kind.declared_labels(reader, sources[-1]))
    spec = kind.for_scoring(spec, examples)
    return _predictor(model, found, spec).evaluate(examples)


def predict(
    inputs: Texts | Mapping[str, object],
    model: ModelSource,
    overrides: Overrides = None,
    *,
    task: str | None = None,
) -> Any:
    """One prediction for each input, or for each row of a table or of the file at a `Path`.

    An input is a string, a list of words, a tuple of two texts, or a mapping with the fields that
    a row of a file would have. A lone string, pair or mapping gives a lone result.
    """
    is_tuple = isinstance(inputs, tuple) and [isinstance(x, str) for x in inputs] == [True] * 2
    sources = find_inputs([inputs] if isinstance(inputs, Mapping) else inputs, "texts")
    in_memory = [source for source in sources if isinstance(source, MemorySource)]
    if not in_memory:
        return Table(predict_files(sources, model, overrides, task))
    if len(in_memory) < len(sources):
        raise InputError("Give files or tables, but not both in one list.")
    found = as_task_model(*_open(model))
    spec, options = _settle(found, task, overrides)
    reader = kind_of(spec).Reader(spec, options, labelled=False)
    is_pair = is_tuple and reader.pairs is not False
    examples = [
        example
        for source in ([MemorySource([inputs])] if is_pair else in_memory)
        for example in reader.convert(source)
    ]
    predictions = Table(map(dict, _predictor(model, found, spec).predict(examples, len(examples))))
    if is_pair or is_lone(inputs) or isinstance(inputs, Mapping):
        return predictions[0]
    return predictions.with_index(index_of(inputs))


def predict_files(
    sources: list[str],
    model: ModelSource,
    overrides: Overrides,
    task: str | None,
    brief: bool = False,
) -> Iterator[dict[str, object]]:
    """With `brief`, just as much of each prediction as suits a table in a terminal."""
    found = as_task_model(*_open(model))
    spec, options = _settle(found, task, overrides)
    reader = kind_of(spec).Reader(spec, options, labelled=False)
    # Files are read through first, so that a bad row is found now and not hours in.
    total = sum(1 for _ in reader.read(sources)) if all(map(can_reread, sources)) else None
    predictions = _predictor(model, found, spec).predict(reader.read(sources), total)
    if brief:
        predictions = map(kind_of(spec).brief, predictions)
    return ({"line": line, **prediction} for line, prediction in enumerate(predictions))
