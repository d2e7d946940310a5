"""The job of training a model for a task, on the loop that pre-training uses."""

import math

import jax

from jaxemb.checkpoint import native
from jaxemb.checkpoint.sources import read_any_model
from jaxemb.checkpoint.stored import TaskModel
from jaxemb.cluster import hosts, sharding
from jaxemb.config import override
from jaxemb.data.sampling import Rows
from jaxemb.errors import ConfigError, check_choice
from jaxemb.formats.results import Table
from jaxemb.models.base import Params
from jaxemb.progress import Progress, say
from jaxemb.storage.paths import Name
from jaxemb.tasks.datasets import TaskData, read_task_data
from jaxemb.tasks.items import TaskBatch, plan_batch
from jaxemb.tasks.network import Network, Prepared, find_mixes, layer_weights
from jaxemb.tasks.predictor import as_task_model
from jaxemb.tasks.settings import FinetuneConfig
from jaxemb.tasks.start import starting_model
from jaxemb.training.changes import check_allowed, find_changes
from jaxemb.training.loop import Feed, Loop
from jaxemb.training.metrics import read_metrics
from jaxemb.training.run_folder import RunFolder, read_run_config
from jaxemb.training.settings import ConfigSource, Overrides
from jaxemb.training.step import Trainer


def finetune(config: ConfigSource, workdir: Name, overrides: Overrides = None) -> Table:
    """Train a model for a task in `workdir`, or go on with the run that is there.

    The arguments and the result are as for `pretrain`.
    """
    settings = FinetuneConfig.read(config, overrides)
    data, run = read_task_data(settings), RunFolder(workdir, "finetune")
    with hosts.together():
        with run.claimed():
            metric, has_mix = _train(settings, data, run)
        rows = read_metrics(run.root)
        heads = as_task_model(read_any_model(run.root), str(run.root)).heads if has_mix else {}
    if hosts.is_leader():
        _report(rows, metric, heads)
    return rows


def _train(settings: FinetuneConfig, data: TaskData, run: RunFolder) -> tuple[str, bool]:
    """Gives the metric that picks the best checkpoint, and whether the model mixes layers."""
    mesh = sharding.make_mesh()
    before = read_run_config(run.root, FinetuneConfig) if run.has_checkpoint else None
    model = _resume(before, settings, data, run) if before else starting_model(settings, data)
    network = Network(model, mesh, settings.train, settings.task.lm_weight)
    if hosts.is_leader():
        say(f"Read {data.summary}")
    settings, feed = _feed(settings, network, data)
    trainer = Trainer(settings, network, mesh)
    if before:
        step, state = run.restore(trainer.abstract_state)
    else:
        _begin(run, model, data)
        step, state = 0, trainer.init()
        state = state._replace(params=_started(state.params, model))
    Loop(trainer, feed, run).run(state, step, before)
    return feed.metric, bool(find_mixes(trainer.abstract_state.params["heads"]))


def _resume(
    before: FinetuneConfig, settings: FinetuneConfig, data: TaskData, run: RunFolder
) -> TaskModel:
    check_allowed(find_changes(before, settings), run.root)
    if run.manifest().get("examples") != data.fingerprint():
        raise ConfigError(
            "The examples have changed since the run began. Put the files back, or start a run in"
            " another folder with init_from set to this one."
        )
    return as_task_model(read_any_model(run.root), str(run.root))


def _begin(run: RunFolder, model: TaskModel, data: TaskData) -> None:
    stored, frozen = model.backbone, {}
    if hosts.is_leader():
        run.begin(examples=data.fingerprint())
        config, vocabulary = (stored.config, stored.vocabulary) if stored else (None, None)
        native.write_description(run.root, config, vocabulary, model.spec)
    hosts.wait_for_all()
    if model.spec.bilstm:
        frozen = {"model": stored and stored.params["model"], "heads": model.heads}
    if frozen := {name: tree for name, tree in frozen.items() if tree}:
        native.write_params(run.root / native.FROZEN, frozen)


def _started(fresh: Params, model: TaskModel) -> Params:
    if model.spec.bilstm or not model.backbone:
        return fresh
    given = {"model": model.backbone.params["model"], "heads": model.heads}
    return jax.tree.map(
        lambda new, old: new if new is old else sharding.place(new, old.sharding),
        override(fresh, given),
        fresh,
    )


def _feed(
    settings: FinetuneConfig, network: Network, data: TaskData
) -> tuple[FinetuneConfig, Feed]:
    """Also gives the config with its epochs turned into steps."""
    kind, train = network.kind, settings.train
    metric = kind.metrics[0] if settings.task.metric == "auto" else settings.task.metric
    check_choice("For this task, task.metric", metric, kind.metrics)
    for example in data.train:  # a bad label is found before any long work
        kind.gold(example)
    gold = list(map(kind.gold, data.held_out))
    prepared = network.prepare(data.train, with_targets=True, keep=True)
    network.report_cuts("training example(s)")
    held_out = network.prepare(data.held_out, with_targets=False, keep=True) if gold else None
    network.report_cuts("held-out example(s)")

    epoch = sum(map(len, prepared.items)) / train.batch_size
    steps = math.ceil(train.epochs * epoch)
    # Each epoch, but not so often that saving takes longer than training.
    usual = {"steps": steps, "checkpoint_every": max(math.ceil(epoch), 20)}
    train = train.replace(**{k: v for k, v in usual.items() if k not in train.model_fields_set})
    settings = settings.replace(train=train)

    def evaluate(params: Params, _steps: int) -> dict[str, float]:
        assert held_out
        with Progress("Evaluating", len(gold), show=False) as progress:
            return kind.score(network.predict(params, held_out, progress), gold).overall

    batches = TaskBatches(settings, network, prepared)
    description = f"{train.steps:,} steps of {train.batch_size}"
    return settings, Feed(
        batches,
        description,
        lambda done: {"epoch": done / epoch},
        evaluate if gold else None,
        train.checkpoint_every,
        metric,
    )


class TaskBatches:
    """A step's batch: `train.batch_size` items, in an order that the seed fixes, packed in rows."""

    def __init__(self, settings: FinetuneConfig, network: Network, prepared: Prepared):
        self._settings, self._network, self._prepared = settings, network, prepared
        self._items = [item for items in prepared.items for item in items]

    def __call__(self, step: int) -> tuple[TaskBatch, int]:
        train, mesh = self._settings.train, self._network.mesh
        everything = Rows((self._settings.seed,), step, train.batch_size, range(train.batch_size))
        items = [self._items[index] for index in everything.examples(len(self._items))[0]]
        least, parts = self._network.backbone.shortest_row, mesh.size * train.accumulation
        places, rows, length = plan_batch(items, least, parts)
        return self._prepared.batch(items, places, sharding.local_rows(mesh, rows), length), length


def _report(rows: Table, metric: str, heads: Params) -> None:
    if scored := [row for row in rows if row.get(f"eval_{metric}") is not None]:
        best = max(scored[::-1], key=lambda row: row[f"eval_{metric}"])
        say(
            f"The best held-out {metric} is {best[f'eval_{metric}']:.4f}, at step {best['step']:,}."
        )
    for name, weights in layer_weights(heads).items():
        say(f"{name}: {' '.join(f'{weight:.3f}' for weight in weights)}")
