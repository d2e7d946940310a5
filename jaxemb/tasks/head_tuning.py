"""Fine-tuning for a task: a head, over a language model that is trained with it or is frozen."""

import dataclasses
import math
import statistics

import jax

from jaxemb.batching.sampling import Rows
from jaxemb.checkpoint import native
from jaxemb.checkpoint.huggingface.sentence_folder import write_modules
from jaxemb.checkpoint.model_files import read_any_model
from jaxemb.checkpoint.stored import TaskModel
from jaxemb.devices import hosts, sharding
from jaxemb.errors import check_choice
from jaxemb.models.architecture import Params
from jaxemb.progress import Progress, say
from jaxemb.tasks.data.datasets import TaskData
from jaxemb.tasks.data.labels import abridged
from jaxemb.tasks.finetune_config import FinetuneConfig, resolve_defaults
from jaxemb.tasks.items import Item, TaskBatch
from jaxemb.tasks.kinds import as_task_model
from jaxemb.tasks.starting_model import starting_model
from jaxemb.tasks.task_network import Prepared, TaskNetwork, find_mixes, layer_weights
from jaxemb.tasks.tuning import Tuning
from jaxemb.training.loop import Feed
from jaxemb.training.run_folder import RunFolder
from jaxemb.training.trainer import Shapes, Trainer


class HeadTuning(Tuning):
    """Training is set up again for another seed only if the model differs."""

    _model: TaskModel
    """`set_up` opens it for each run."""

    def __init__(self, data: TaskData):
        self._data = data
        self._training: _Training | None = None
        self.has_held_out = bool(data.held_out)

    def fingerprint(self) -> str:
        return self._data.fingerprint()

    def set_up(
        self, settings: FinetuneConfig, asked: FinetuneConfig, resumed: RunFolder | None
    ) -> tuple[Trainer, Feed]:
        if resumed:
            model = _read_task_model(resumed)
            spec = model.spec.replace(legacy_labels=self._data.spec.legacy_labels)
            self._model = dataclasses.replace(model, spec=spec)
        else:
            self._model = starting_model(settings, self._data)
        if not self._training or self._training.identity != _identity(self._model):
            self._training = _Training(settings, asked, self._model, self._data)
        return self._training.for_seed(settings.seed)

    def describe_in(self, run: RunFolder) -> None:
        model, stored = self._model, self._model.backbone
        if hosts.is_leader():
            config, vocabulary = (stored.config, stored.vocabulary) if stored else (None, None)
            native.write_description(run.root, config, vocabulary, model.spec)
            if stored:
                write_modules(stored, run.root)
        hosts.wait_for_all()
        if not model.trains_backbone and (stored or model.heads):
            trees = {"model": stored and stored.params["model"], "heads": model.heads}
            frozen = {name: tree for name, tree in trees.items() if tree}
            native.write_params(run.root / native.FROZEN, frozen)

    def pretrained_params(self) -> Params:
        model = self._model
        if not (model.trains_backbone and model.backbone):
            return {}
        return {"model": model.backbone.params["model"], "heads": model.heads}

    def remarks(self, run: RunFolder) -> list[str]:
        assert self._training
        if not find_mixes(self._training.trainer.abstract_state.params["heads"]):
            return []
        mixes = layer_weights(_read_task_model(run).heads)
        return [f"{name}: {' '.join(f'{x:.3f}' for x in mix)}" for name, mix in mixes.items()]


def _read_task_model(run: RunFolder) -> TaskModel:
    return as_task_model(read_any_model(run.root), str(run.root))


def _identity(model: TaskModel) -> object:
    """All of a model that a `_Training` depends on. Of the weights, that is only frozen ones."""
    stored = model.backbone
    return model.spec, stored and (stored.fingerprint() if model.spec.bilstm else stored.config)


class _Training:
    """What the runs of all seeds share: the tokenized examples, and the compiled programs."""

    def __init__(
        self, settings: FinetuneConfig, asked: FinetuneConfig, model: TaskModel, data: TaskData
    ):
        self.identity = _identity(model)
        mesh = sharding.make_mesh()
        network = self._network = TaskNetwork(model, mesh, settings.train, settings.task.lm_weight)
        kind, metric = network.kind, settings.task.metric
        self.metric = kind.metrics[0] if metric == "auto" else metric
        check_choice("For this task, task.metric", self.metric, kind.metrics)
        if hosts.is_leader():
            say(f"Read {data.summary}")
        # This also finds a bad label before any long work.
        kind.adapt_to_labels(list(map(kind.gold, data.train)))
        if kind.class_weights is not None and hosts.is_leader():
            pairs = zip(model.spec.labels, kind.class_weights, strict=False)
            weights = [f"{label} {weight:.3g}" for label, weight in pairs]
            say(f"Class weights: {abridged(weights, 20)}.")
        self._gold = list(map(kind.gold, data.held_out))
        self._prepared = network.prepare(data.train, with_targets=True, keep=True)
        network.warn_of_truncation("training example(s)")
        self._held_out = None
        if data.held_out:
            self._held_out = network.prepare(data.held_out, with_targets=False, keep=True)
        network.warn_of_truncation("held-out example(s)")

        self._steps_per_epoch = len(self._prepared.items) / settings.train.batch_size
        tuned = model.backbone if model.trains_backbone else None
        self._settings = resolve_defaults(settings, asked, tuned, self._steps_per_epoch)
        self.trainer = Trainer(self._settings, network, mesh)
        batches = TaskBatches(self._settings, network, self._prepared)
        self.trainer.check_batch_fits(*batches.typical_shapes())

    def for_seed(self, seed: int) -> tuple[Trainer, Feed]:
        train = self._settings.train
        return self.trainer.with_seed(seed), Feed(
            TaskBatches(self._settings.replace(seed=seed), self._network, self._prepared),
            f"{train.steps:,} steps of {train.batch_size}",
            lambda steps: {"epoch": steps / self._steps_per_epoch},
            self._evaluate if self._held_out else None,
            train.checkpoint_every,
            self.metric,
        )

    def _evaluate(self, params: Params, _steps: int) -> dict[str, float]:
        assert self._held_out
        with Progress("Evaluating", len(self._gold), show=False) as progress:
            predictions = self._network.predict(params, self._held_out, progress)
        return self._network.kind.score(predictions, self._gold).overall


class TaskBatches:
    """A step's batch: `train.batch_size` items, in an order that the seed fixes, packed in rows."""

    def __init__(self, settings: FinetuneConfig, network: TaskNetwork, prepared: Prepared):
        self._seed, self._batch_size = settings.seed, settings.train.batch_size
        self._mesh, self._prepared = network.mesh, prepared
        # Each device gets the same number of rows in each microbatch.
        self._row_multiple = network.mesh.size * settings.train.accumulation

    def __call__(self, step: int) -> tuple[TaskBatch, int]:
        prepared = self._prepared
        whole_batch = Rows((self._seed,), step, self._batch_size, range(self._batch_size))
        indices, _ = whole_batch.examples(len(prepared.items))
        items = [prepared.items[index] for index in indices]
        shape, slots = prepared.packing.plan_step(items, self._row_multiple)
        rows = sharding.local_rows(self._mesh, shape.rows)
        return prepared.batch(items, slots, rows, shape.length), shape.length

    def typical_shapes(self) -> tuple[Shapes, int]:
        """An average batch's tokens in the shortest rows. The batch may be huge, so is not made."""
        prepared, count = self._prepared, len(self._prepared.items)
        sample = [prepared.items[index] for index in range(0, count, math.ceil(count / 1000))]
        shortest = [min(sample, key=Item.size)]
        shape, slots = prepared.packing.plan_step(shortest, self._row_multiple)
        one_row = prepared.batch(shortest, slots, range(1), shape.length)
        tokens = self._batch_size * statistics.fmean(map(Item.size, sample))
        rows = math.ceil(tokens / shape.length / self._row_multiple) * self._row_multiple
        shapes = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype), one_row
        )
        return shapes, shape.length
