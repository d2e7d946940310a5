"""The job of training a model for a task, on the loop that pre-training uses."""

import dataclasses
import math
import statistics

import jax

from jaxemb.checkpoint import native
from jaxemb.checkpoint.arrays import saved_steps
from jaxemb.checkpoint.huggingface.sentence_folder import write_modules
from jaxemb.checkpoint.migrations import Legacy
from jaxemb.checkpoint.model_files import read_any_model
from jaxemb.checkpoint.stored import TaskModel
from jaxemb.config import override
from jaxemb.devices import hosts, sharding
from jaxemb.errors import ConfigError, TrainingError, check_choice
from jaxemb.formats.results import Table
from jaxemb.models.architecture import Params
from jaxemb.pretraining.data.sampling import Rows
from jaxemb.progress import Progress, say
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import check_writable
from jaxemb.tasks.data.datasets import TaskData, read_task_data
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.items import TaskBatch
from jaxemb.tasks.predictor import as_task_model
from jaxemb.tasks.recipe import resolve_defaults
from jaxemb.tasks.seed_runs import Seeds, check_comparable, run_seeds
from jaxemb.tasks.starting_model import starting_model
from jaxemb.tasks.task_network import Prepared, TaskNetwork, find_mixes, layer_weights
from jaxemb.training.config_changes import check_allowed, find_changes
from jaxemb.training.job_config import ConfigSource, Overrides
from jaxemb.training.loop import Feed, Loop
from jaxemb.training.monitoring.metrics import read_metrics
from jaxemb.training.run_folder import RunFolder, read_run_config
from jaxemb.training.trainer import Shapes, Trainer

_SHOWN_WEIGHTS = 20
# These may change on a resume, since the fingerprint shows whether they give the same examples.
_READING_KEYS = ("data.format", "data.encoding", "data.column", "data.label_column")


def finetune(config: ConfigSource, workdir: Name, overrides: Overrides = None) -> Table:
    """Train a model for a task in `workdir`, or go on with the run that is there.

    The arguments and the result are as for `pretrain`. With the key `seeds`, each seed has a run in
    a folder below `workdir`. The result is then a row of scores for each, with `mean` and `std`.
    """
    settings = FinetuneConfig.read(config, overrides)
    check_writable(workdir)
    job = _Finetuning(settings, _read_examples(settings, workdir))
    with hosts.together():
        if settings.seeds:
            return job.with_each_seed(workdir)
        return job.run(settings.seed, RunFolder(workdir, "finetune"))


def _read_examples(settings: FinetuneConfig, workdir: Name) -> TaskData:
    """Once for all seeds, as the earliest of their runs read them."""
    parent = RunFolder(workdir, "finetune")
    runs = [RunFolder(parent.root / f"seed-{seed}", "finetune") for seed in settings.all_seeds]
    earliest = min(runs or [parent], key=lambda run: run.legacy.run_format)
    begun = native.read_task(earliest.root) if earliest.legacy != Legacy() else None
    return read_task_data(settings.with_legacy(earliest.legacy), begun)


class _Finetuning:
    def __init__(self, settings: FinetuneConfig, data: TaskData):
        self._settings, self._data = settings, data
        self._training: _Training | None = None

    def with_each_seed(self, workdir: Name) -> Seeds:
        if not self._data.held_out:
            raise ConfigError(
                "Seeds are compared by their held-out scores, and no example is held out."
                " Set data.eval."
            )
        found = run_seeds(self._settings.all_seeds, workdir, self._best_scores)
        if self._training and hosts.is_leader():
            metric = self._training.metric
            say(
                f"Over {len(found)} seeds, the held-out {metric} is {found.mean[metric]:.4f},"
                f" with a standard deviation of {found.std[metric]:.4f}."
            )
        return found

    def _best_scores(self, seed: int, run: RunFolder) -> dict[str, float]:
        rows = self.run(seed, run)
        assert self._training
        if not (best := _best_row(rows, self._training.metric)):
            raise TrainingError(f"The run in {run.root} has no held-out score.")
        scores = {k.removeprefix("eval_"): v for k, v in best.items() if k.startswith("eval_")}
        return {"step": best["step"], **scores}

    def run(self, seed: int, run: RunFolder) -> Table:
        with run.locked():
            self._settings = run.with_kept_defaults(self._settings)
            training = self._train(self._settings.replace(seed=seed, seeds=None), run)
        rows, heads = read_metrics(run.root), {}
        if find_mixes(training.trainer.abstract_state.params["heads"]):
            heads = as_task_model(read_any_model(run.root), str(run.root)).heads
        if hosts.is_leader():
            _report(rows, training.metric, heads)
        return rows

    def _train(self, settings: FinetuneConfig, run: RunFolder) -> "_Training":
        data = self._data
        before = read_run_config(run.root, FinetuneConfig) if run.has_checkpoint else None
        model = _resume(before, settings, data, run) if before else starting_model(settings, data)
        if not self._training or self._training.identity != _identity(model):
            self._training = _Training(settings, self._settings, model, data)
        trainer, feed = self._training.for_seed(settings.seed)
        if before and self._settings.seeds:
            check_comparable(find_changes(before, trainer.config), run.root)
            if saved_steps(run.checkpoints)[-1] >= trainer.config.train.steps:
                return self._training
        if before:
            step, state = run.restore(trainer.abstract_state)
        else:
            _begin(run, model, data)
            step, state = 0, trainer.init()
            state = state._replace(params=_started(state.params, model))
        Loop(trainer, feed, run).run(state, step, before)
        return self._training


def _resume(
    before: FinetuneConfig, settings: FinetuneConfig, data: TaskData, run: RunFolder
) -> TaskModel:
    check_allowed(find_changes(before, settings), run.root, free=_READING_KEYS)
    if run.manifest().get("examples") != data.fingerprint():
        raise ConfigError(
            "The examples have changed since the run began. Put the files back and read them as"
            " before, or start a run in another folder with init_from set to this one."
        )
    model = as_task_model(read_any_model(run.root), str(run.root))
    spec = model.spec.replace(legacy_labels=data.spec.legacy_labels)
    return dataclasses.replace(model, spec=spec)


def _begin(run: RunFolder, model: TaskModel, data: TaskData) -> None:
    stored, frozen = model.backbone, {}
    if hosts.is_leader():
        run.begin(examples=data.fingerprint())
        config, vocabulary = (stored.config, stored.vocabulary) if stored else (None, None)
        native.write_description(run.root, config, vocabulary, model.spec)
        if stored:
            write_modules(stored, run.root)
    hosts.wait_for_all()
    if not model.trains_backbone:
        frozen = {"model": stored and stored.params["model"], "heads": model.heads}
    if frozen := {name: tree for name, tree in frozen.items() if tree}:
        native.write_params(run.root / native.FROZEN, frozen)


def _started(fresh: Params, model: TaskModel) -> Params:
    if not model.trains_backbone:
        return fresh
    assert model.backbone
    given = {"model": model.backbone.params["model"], "heads": model.heads}
    return jax.tree.map(
        lambda new, old: new if new is old else sharding.place(new, old.sharding),
        override(fresh, given),
        fresh,
    )


def _identity(model: TaskModel) -> object:
    """All of a model that a `_Training` depends on. Of the weights, that is only frozen ones."""
    stored = model.backbone
    return model.spec, stored and (stored.fingerprint() if model.spec.bilstm else stored.config)


class _Training:
    """What the runs of all seeds share: the tokenized examples, and the compiled programs."""

    def __init__(
        self, settings: FinetuneConfig, asked: FinetuneConfig, model: TaskModel, data: TaskData
    ):
        self.identity, mesh = _identity(model), sharding.make_mesh()
        network = self._network = TaskNetwork(model, mesh, settings.train, settings.task.lm_weight)
        kind, metric = network.kind, settings.task.metric
        self.metric = kind.metrics[0] if metric == "auto" else metric
        check_choice("For this task, task.metric", self.metric, kind.metrics)
        if hosts.is_leader():
            say(f"Read {data.summary}")
        # This also finds a bad label before any long work.
        network.adapt_to_labels(list(map(kind.gold, data.train)))
        if kind.class_weights is not None and hosts.is_leader():
            pairs = zip(model.spec.labels[:_SHOWN_WEIGHTS], kind.class_weights, strict=False)
            more = ", ..." * (len(model.spec.labels) > _SHOWN_WEIGHTS)
            say(f"Class weights: {', '.join(f'{x} {weight:.3g}' for x, weight in pairs)}{more}.")
        self._gold = list(map(kind.gold, data.held_out))
        self._prepared = network.prepare(data.train, with_targets=True, keep=True)
        network.report_cuts("training example(s)")
        self._held_out = None
        if data.held_out:
            self._held_out = network.prepare(data.held_out, with_targets=False, keep=True)
        network.report_cuts("held-out example(s)")

        self._epoch = len(self._prepared.all_items) / settings.train.batch_size
        self._settings = resolve_defaults(settings, asked, model, self._epoch)
        self.trainer = Trainer(self._settings, network, mesh)
        batches = TaskBatches(self._settings, network, self._prepared)
        self.trainer.check_batch_fits(*batches.typical_shapes())

    def for_seed(self, seed: int) -> tuple[Trainer, Feed]:
        settings, train = self._settings.replace(seed=seed), self._settings.train
        return self.trainer.with_seed(seed), Feed(
            TaskBatches(settings, self._network, self._prepared),
            f"{train.steps:,} steps of {train.batch_size}",
            lambda done: {"epoch": done / self._epoch},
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
        self._settings, self._network, self._prepared = settings, network, prepared
        self._items = prepared.all_items

    def __call__(self, step: int) -> tuple[TaskBatch, int]:
        train, mesh = self._settings.train, self._network.mesh
        everything = Rows((self._settings.seed,), step, train.batch_size, range(train.batch_size))
        items = [self._items[index] for index in everything.examples(len(self._items))[0]]
        parts = mesh.size * train.accumulation
        places, rows, length = self._network.packing.plan_step(items, parts)
        return self._prepared.batch(items, places, sharding.local_rows(mesh, rows), length), length

    def typical_shapes(self) -> tuple[Shapes, int]:
        """A mean batch's tokens in the shortest rows, without making a batch, which may be huge."""
        train, mesh = self._settings.train, self._network.mesh
        parts = mesh.size * train.accumulation
        count = len(self._items)
        sample = [self._items[index] for index in range(0, count, math.ceil(count / 1000))]
        shortest = [min(sample, key=lambda item: item.size())]
        places, _, length = self._network.packing.plan_step(shortest, parts)
        one_row = self._prepared.batch(shortest, places, range(1), length)
        tokens = train.batch_size * statistics.fmean(item.size() for item in sample)
        rows = math.ceil(tokens / length / parts) * parts
        shapes = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype), one_row
        )
        return shapes, length


def _best_row(rows: Table, metric: str) -> dict[str, float] | None:
    scored = [row for row in reversed(rows) if row.get(f"eval_{metric}") is not None]
    return max(scored, key=lambda row: row[f"eval_{metric}"], default=None)


def _report(rows: Table, metric: str, heads: Params) -> None:
    if best := _best_row(rows, metric):
        say(
            f"The best held-out {metric} is {best[f'eval_{metric}']:.4f}, at step {best['step']:,}."
        )
    for name, weights in layer_weights(heads).items():
        say(f"{name}: {' '.join(f'{weight:.3f}' for weight in weights)}")
