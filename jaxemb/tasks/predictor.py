"""Running a finished task model over any number of examples."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax

from jaxemb.batching.packing import in_chunks
from jaxemb.checkpoint.label_types import label_values
from jaxemb.checkpoint.stored import StoredModel, TaskModel
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.devices import sharding
from jaxemb.errors import ModelError
from jaxemb.progress import Progress
from jaxemb.tasks.data.examples import Example, as_string
from jaxemb.tasks.kinds import with_kind
from jaxemb.tasks.kinds.kind import Prediction
from jaxemb.tasks.task_network import TaskNetwork, layer_weights, task_heads
from jaxemb.training.job_config import LoopConfig

_CHUNK_CHARACTERS = 1 << 17  # for each device


def as_task_model(model: StoredModel | TaskModel, name: str) -> TaskModel:
    if isinstance(model, TaskModel):
        return dataclasses.replace(model, spec=with_kind(model.spec))
    if not model.task:
        translates = model.vocabulary and model.vocabulary.target
        raise ModelError(
            f"{name} has no head for a task that jaxemb knows. Train one with `jaxemb finetune`."
            + (" To translate with it, call `jaxemb.translate` in Python." if translates else "")
        )
    return TaskModel(with_kind(model.task), model.params["heads"], model)


class Predictor:
    def __init__(self, model: TaskModel, spec: TaskSpec, dtype: str):
        mesh = sharding.make_mesh(jax.local_devices())
        self._network = TaskNetwork(
            dataclasses.replace(model, spec=spec), mesh, LoopConfig.parse({"dtype": dtype}, "dtype")
        )
        params = {"heads": task_heads(spec, model.heads)}
        if model.backbone and not spec.bilstm:
            params["model"] = model.backbone.params["model"]
        self._params = jax.device_put(params, sharding.replicated(mesh))

    def predict(
        self, examples: Iterable[Example], total: int | None = None
    ) -> Iterator[Prediction]:
        """In order, and in bounded memory."""
        spec, predictions = self._network.spec, self._predict(examples, total)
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
        network.report_cuts("example(s)")

    def evaluate(self, examples: list[Example]) -> dict[str, object]:
        kind = self._network.kind
        gold = list(map(kind.gold, examples))
        scores = kind.score(list(self._predict(examples, len(examples))), gold)
        tables = {"classes": scores.classes, "metrics": scores.metrics}
        return {
            "examples": len(examples),
            **scores.overall,
            **{name: table for name, table in tables.items() if table is not None},
            **layer_weights(self._params["heads"]),
        }


def _characters(example: Example) -> int:
    return len(" ".join(map(as_string, example.passages)))
