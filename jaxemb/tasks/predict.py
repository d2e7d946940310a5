"""The jobs that use a finished model: `evaluate` and `predict`."""

import dataclasses
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from jaxemb.batching.packing import in_chunks
from jaxemb.checkpoint.model_files import read_any_model
from jaxemb.checkpoint.stored import StoredModel, TaskModel
from jaxemb.checkpoint.task_spec import TaskSpec, label_values
from jaxemb.config import Config, override
from jaxemb.devices import sharding, weights
from jaxemb.errors import ConfigError, InputError
from jaxemb.formats.inputs import Texts, find_inputs, index_of, is_lone
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.results import Table
from jaxemb.formats.sources import can_reread
from jaxemb.inference.model import Model, ModelSource
from jaxemb.progress import Progress
from jaxemb.tasks.data.example_reader import ExampleReader
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.finetune_config import ExampleConfig, FinetuneConfig
from jaxemb.tasks.kinds import as_task_model, kind_of
from jaxemb.tasks.kinds.kind import Prediction
from jaxemb.tasks.starting_model import with_length
from jaxemb.tasks.task_network import TaskNetwork, layer_weights, task_heads
from jaxemb.text.words import as_string
from jaxemb.training.job_config import LoopConfig, Overrides

_CHUNK_CHARACTERS = 1 << 17  # So many are prepared at once for each device.


def evaluate(
    files: list[str], model: ModelSource, opened: TaskModel, overrides: Overrides, task: str | None
) -> dict[str, Any]:
    reader = _reader(opened, task, overrides, labelled=True)
    examples = list(reader.read(files))
    spec = _with_label_names(reader.spec, reader.declared_labels(files[-1]))
    spec = kind_of(spec).for_scoring(spec, examples)
    return _predictor(model, opened, spec).evaluate(examples)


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
    sources = find_inputs([inputs] if isinstance(inputs, Mapping) else inputs, "texts")
    in_memory = [source for source in sources if isinstance(source, MemorySource)]
    if not in_memory:
        return Table(predict_files(sources, model, overrides, task))
    if len(in_memory) < len(sources):
        raise InputError("Give files or tables, but not both in one list.")
    task_model = as_task_model(*open_model(model))
    reader = _reader(task_model, task, overrides, labelled=False)
    is_pair = _is_two_strings(inputs) and reader.pairs is not False
    if is_pair:
        in_memory = [MemorySource([inputs])]
    examples = [example for source in in_memory for example in reader.convert(source)]
    predictor = _predictor(model, task_model, reader.spec)
    predictions = Table(map(dict, predictor.predict(examples, len(examples))))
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
    task_model = as_task_model(*open_model(model))
    reader = _reader(task_model, task, overrides, labelled=False)
    # Files are read through first, so that a bad row is found now and not hours in.
    total = sum(1 for _ in reader.read(sources)) if all(map(can_reread, sources)) else None
    predictions = _predictor(model, task_model, reader.spec).predict(reader.read(sources), total)
    if brief:
        predictions = map(kind_of(reader.spec).brief, predictions)
    return ({"line": line, **prediction} for line, prediction in enumerate(predictions))


def _is_two_strings(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(isinstance(x, str) for x in value)


def open_model(model: ModelSource) -> tuple[StoredModel | TaskModel, str]:
    """The model, and its name for messages."""
    if isinstance(model, Model):
        return model.stored, "This model"
    return read_any_model(model), os.fspath(model)


class _Settings(Config):
    data: ExampleConfig = ExampleConfig()


def _reader(
    model: TaskModel, task: str | None, overrides: Overrides, labelled: bool
) -> ExampleReader:
    """Its `spec` is the model's, as the preset `task` and the user's settings change it."""
    spec, kind = model.spec, kind_of(model.spec)
    data = _Settings.parse(override({}, overrides or {}), "The settings").data
    if task:
        preset = FinetuneConfig.read(task)
        if preset.task.kind != spec.kind:
            raise ConfigError(
                f"The task {task} is {preset.task.kind}, and the model does {spec.kind}."
            )
        spec = kind.for_preset(spec, preset.task).replace(columns=preset.data.options)
    spec = spec.replace(label_type=data.label_type or spec.label_type)
    return kind.Reader(with_length(spec, data.length, model.backbone), data.options, labelled)


def _with_label_names(spec: TaskSpec, names: tuple[str, ...]) -> TaskSpec:
    """A model that only numbers its labels takes their names from a data set that lists them."""
    numbers = [str(number) for number in range(len(names))]
    is_numbered = [label.removeprefix("LABEL_") for label in spec.labels] == numbers
    return spec.replace(labels=names) if is_numbered and set(names) != set(numbers) else spec


class _Predictor:
    """Runs a finished task model over any number of examples, in order and in bounded memory."""

    def __init__(self, model: TaskModel, spec: TaskSpec, dtype: str, attention: str):
        mesh = sharding.make_mesh(jax.local_devices())
        settings = LoopConfig.parse({"dtype": dtype, "attention": attention}, "load")
        self._network = TaskNetwork(
            dataclasses.replace(model, spec=spec), mesh, settings, training=False
        )
        params = {"heads": task_heads(spec, model.heads)}
        if model.backbone and not spec.bilstm:
            params["model"] = model.backbone.params["model"]
        self._params = jax.device_put(params, weights.shardings_of(params, mesh))

    def predict(self, examples: Iterable[Example], total: int | None) -> Iterator[Prediction]:
        spec = self._network.spec
        predictions = self._predict(examples, total)
        if spec.label_type == "str":
            return predictions
        values = label_values(spec.labels, spec.label_type)
        return (self._network.kind.with_values(each, values) for each in predictions)

    def _predict(self, examples: Iterable[Example], total: int | None) -> Iterator[Prediction]:
        network = self._network
        with Progress("Predicting", total, show=(total or 0) > 100) as progress:
            for chunk in in_chunks(examples, _characters, _CHUNK_CHARACTERS * network.mesh.size):
                prepared = network.prepare(chunk, with_targets=False, keep=False)
                predictions = network.predict(self._params, prepared, progress)
                for example, prediction in zip(chunk, predictions, strict=True):
                    yield prediction if example.id is None else {"id": example.id, **prediction}
        network.warn_of_truncation("example(s)")

    def evaluate(self, examples: list[Example]) -> dict[str, object]:
        kind = self._network.kind
        gold = list(map(kind.gold, examples))
        scores = kind.score(list(self._predict(examples, len(examples))), gold)
        tables = scores._asdict()
        return {
            "examples": len(examples),
            **tables.pop("overall"),
            **{name: table for name, table in tables.items() if table is not None},
            **layer_weights(self._params["heads"]),
        }


def _characters(example: Example) -> int:
    return len(" ".join(map(as_string, example.passages)))


# With this cache, a second `predict` on a loaded model compiles nothing.
_PREDICTORS: weakref.WeakKeyDictionary[Model, tuple[StoredModel, TaskSpec, _Predictor]]
_PREDICTORS = weakref.WeakKeyDictionary()


def _predictor(source: ModelSource, model: TaskModel, spec: TaskSpec) -> _Predictor:
    if not isinstance(source, Model):
        return _Predictor(model, spec, "float32", "auto")
    if source.dtype == "int8":
        raise ConfigError("A task's model cannot predict in int8. Load it without that dtype.")
    if source not in _PREDICTORS or _PREDICTORS[source][:2] != (source.stored, spec):
        predictor = _Predictor(model, spec, source.dtype, source.attention_choice)
        _PREDICTORS[source] = source.stored, spec, predictor
    return _PREDICTORS[source][2]
