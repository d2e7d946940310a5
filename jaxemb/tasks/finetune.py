"""The job of fine-tuning, with one seed or several, on the loop that pre-training uses."""

import json

import jax

from jaxemb.checkpoint import native
from jaxemb.checkpoint.arrays import saved_steps
from jaxemb.checkpoint.migrations import Legacy
from jaxemb.config import override
from jaxemb.devices import hosts, sharding
from jaxemb.errors import ConfigError, TrainingError, warn
from jaxemb.formats.results import Table
from jaxemb.models.architecture import Params
from jaxemb.progress import say
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import check_unused, check_writable, write_files
from jaxemb.tasks.contrastive.vector_tasks import VECTOR_TASKS
from jaxemb.tasks.contrastive.vector_tuning import VectorTuning
from jaxemb.tasks.data.datasets import read_task_data
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.head_tuning import HeadTuning
from jaxemb.tasks.seed_runs import Seeds, check_comparable
from jaxemb.tasks.tuning import Tuning
from jaxemb.training.config_changes import check_allowed, find_changes
from jaxemb.training.job_config import ConfigSource, Overrides
from jaxemb.training.loop import Loop
from jaxemb.training.monitoring.metrics import read_metrics
from jaxemb.training.run_folder import MANIFEST, RunFolder, read_run_config

_SUMMARY = "seeds.json"
# These may change on a resume, since the fingerprint shows whether they give the same examples.
_READING_KEYS = ("data.format", "data.encoding", "data.column", "data.label_column")


def finetune(config: ConfigSource, workdir: Name, overrides: Overrides = None) -> Table:
    """Train a model for a task, or for sentences or senses, in `workdir`. Or resume the run there.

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


def _seed_folders(settings: FinetuneConfig, workdir: Name) -> dict[int, RunFolder]:
    root = RunFolder(workdir, "finetune").root
    return {seed: RunFolder(root / f"seed-{seed}", "finetune") for seed in settings.all_seeds}


def _read_examples(settings: FinetuneConfig, workdir: Name) -> Tuning:
    """They are read once for all seeds, in the way of the oldest release that began a run."""
    if not settings.data.train:
        raise ConfigError("There are no examples to read. Set data.train=FILE.")
    if settings.task.kind in VECTOR_TASKS:
        return VectorTuning(settings)
    runs = _seed_folders(settings, workdir).values() or [RunFolder(workdir, "finetune")]
    earliest = min(runs, key=lambda run: run.legacy.run_format)
    begun = native.read_task(earliest.root) if earliest.legacy != Legacy() else None
    return HeadTuning(read_task_data(settings.with_legacy(earliest.legacy), begun))


class _Finetuning:
    _metric: str
    """What picks the best checkpoint. It is known once a run has been set up."""

    def __init__(self, settings: FinetuneConfig, tuning: Tuning):
        self._settings, self._tuning = settings, tuning

    def with_each_seed(self, workdir: Name) -> Seeds:
        if not self._tuning.has_held_out:
            raise ConfigError(
                "Seeds are compared by their held-out scores, and no example is held out."
                " Set data.eval."
            )
        # Marked as a job of its own, so that a single run and a set of seeds never share a folder.
        parent = RunFolder(workdir, "finetune seeds=N")
        runs = _seed_folders(self._settings, workdir)
        with parent.locked():
            if hosts.is_leader() and not (parent.root / MANIFEST).exists():
                check_unused(parent.root / _SUMMARY)
                parent.begin()
            # Runs that have begun go first, so that a changed setting is refused before training.
            order = sorted(runs, key=lambda seed: not runs[seed].has_checkpoint)
            rows = {}
            for number, seed in enumerate(order, 1):
                if hosts.is_leader():
                    say(f"Seed {seed} ({number} of {len(runs)}), in {runs[seed].root}.")
                rows[seed] = self._row_of_seed(seed, runs[seed])
            seeds = Seeds(rows[seed] for seed in runs)
            if hosts.is_leader():
                summary = {"runs": seeds, "mean": seeds.mean, "std": seeds.std}
                write_files(parent.root, {_SUMMARY: json.dumps(summary, indent=2) + "\n"})
                metric = self._metric
                say(
                    f"Over {len(seeds)} seeds, the held-out {metric} is {seeds.mean[metric]:.4f},"
                    f" with a standard deviation of {seeds.std[metric]:.4f}."
                )
        return seeds

    def _row_of_seed(self, seed: int, run: RunFolder) -> dict[str, object]:
        rows = self.run(seed, run)
        best = _best_row(rows, self._metric)
        if not best:
            raise TrainingError(f"The run in {run.root} has no held-out score.")
        scores = {key.removeprefix("eval_"): best[key] for key in best if key.startswith("eval_")}
        return {"seed": seed, "step": best["step"], **scores, "folder": str(run.root)}

    def run(self, seed: int, run: RunFolder) -> Table:
        with run.locked():
            self._settings = run.with_kept_defaults(self._settings)
            self._train(self._settings.replace(seed=seed, seeds=None), run)
        rows = read_metrics(run.root)
        remarks = self._tuning.remarks(run)
        if hosts.is_leader():
            _report(rows, self._metric)
            for remark in remarks:
                say(remark)
        return rows

    def _train(self, settings: FinetuneConfig, run: RunFolder) -> None:
        tuning = self._tuning
        before = read_run_config(run.root, FinetuneConfig) if run.has_checkpoint else None
        if before:
            _check_can_resume(before, settings, tuning, run)
        trainer, feed = tuning.set_up(settings, self._settings, run if before else None)
        self._metric = feed.metric
        if before and self._settings.seeds:
            check_comparable(find_changes(before, trainer.config), run.root)
            if saved_steps(run.checkpoints)[-1] >= trainer.config.train.steps:
                return
        if before:
            step, state = run.restore(trainer.abstract_state)
        else:
            if hosts.is_leader():
                run.begin(examples=tuning.fingerprint())
            tuning.describe_in(run)
            step, state = 0, trainer.init()
            state = state._replace(params=_with_given(state.params, tuning.pretrained_params()))
        Loop(trainer, feed, run).run(state, step, before)


def _check_can_resume(
    before: FinetuneConfig, settings: FinetuneConfig, tuning: Tuning, run: RunFolder
) -> None:
    check_allowed(find_changes(before, settings), run.root, free=_READING_KEYS)
    if run.manifest().get("examples") != tuning.fingerprint():
        raise ConfigError(
            "The examples have changed since the run began. Put the files back and read them as"
            " before, or start a run in another folder with init_from set to this one."
        )


def _with_given(fresh: Params, given: Params) -> Params:
    return jax.tree.map(
        lambda new, old: new if new is old else sharding.place(new, old.sharding),
        override(fresh, given),
        fresh,
    )


def _best_row(rows: Table, metric: str) -> dict[str, float] | None:
    """Of those that have a checkpoint, which step 0 has not."""
    key = f"eval_{metric}"
    scored = [row for row in reversed(rows) if row["step"] and row.get(key) is not None]
    return max(scored, key=lambda row: row[key], default=None)


def _report(rows: Table, metric: str) -> None:
    best = _best_row(rows, metric)
    if not best:
        return
    score = best[f"eval_{metric}"]
    at_start = None if rows[0]["step"] else rows[0][f"eval_{metric}"]
    before = "" if at_start is None else f" Before training it was {at_start:.4f}."
    say(f"The best held-out {metric} is {score:.4f}, at step {best['step']:,}.{before}")
    if at_start is not None and score < at_start:
        warn("Training made the model worse. Use init_from's, or try a lower learning rate.")
