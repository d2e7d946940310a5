"""The one training loop: batches in, and metrics, evaluations and checkpoints out."""

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxemb.checkpoint.arrays import Checkpointer, saved_steps
from jaxemb.devices import hosts, sharding
from jaxemb.devices.chips import peak_memory
from jaxemb.devices.threads import map_in_threads
from jaxemb.errors import TrainingError, first_line, warn
from jaxemb.models.architecture import Params
from jaxemb.models.registry import count_params
from jaxemb.progress import Progress, say
from jaxemb.training.config_changes import Changes, describe_changes, find_changes, side_effects
from jaxemb.training.job_config import JobConfig
from jaxemb.training.loss import Batch
from jaxemb.training.monitoring.divergence import PATIENCE, LossWatch
from jaxemb.training.monitoring.metrics import MetricsLog, read_metrics, tracker
from jaxemb.training.monitoring.throughput import Profiler, Throughput
from jaxemb.training.optimizers import decay_start, make_schedule
from jaxemb.training.run_folder import RunFolder, checkpoint_items
from jaxemb.training.step import Report, State
from jaxemb.training.trainer import Trainer

_MAX_SKIPPED_STEPS = 10
# Enough batches are made ahead that training need not wait while a bucket is read.
prefetched = functools.partial(map_in_threads, threads=4, ahead=16)

Scores = dict[str, float]
_PlacedBatch = tuple[Batch, int, int]
"""The global batch on the devices, this host's number of rows, and their length."""


class Feed(NamedTuple):
    """What a job gives the loop."""

    batch: Callable[[int], tuple[Batch, int]]
    """This host's rows of the batch for a step, counted from 0, and the length of a row."""
    description: str
    position: Callable[[int], dict[str, float]]
    """How far through the data so many steps have come, for the log."""
    evaluate: Callable[[Params, int], Scores] | None
    """Scores the parameters that so many steps have made."""
    eval_every: int
    metric: str = "loss"
    """The score that picks the best checkpoint: the lowest loss, or the highest of any other."""
    new_phases: Collection[int] = ()
    """The numbers of steps after which the batches change, so that the loss may jump."""
    held_out_id: int = 0
    """Tells one choice of held-out data from another, whose scores cannot be compared with it."""
    probe: Callable[[Params], dict[str, Scores]] | None = None
    """At each evaluation, further scores by name. They are only logged."""
    evaluates_start: bool = False
    """Whether the model is also scored before the first step, to show what training has gained."""


class Loop:
    """Every host runs the loop. Only the leader logs."""

    def __init__(self, trainer: Trainer, feed: Feed, run: RunFolder):
        self._trainer = trainer
        self._feed = feed
        self._run = run
        self._config = trainer.config
        self._train = trainer.config.train
        optimizer = self._config.optimizer
        self._schedule = make_schedule(optimizer, self._train.steps)
        # A checkpoint is kept from before the learning rate decays, for a longer run to resume.
        is_wsd = optimizer.schedule == "wsd"
        self._milestones = [decay_start(optimizer, self._train.steps)] if is_wsd else []
        self._throughput = Throughput(trainer)
        self._log: MetricsLog | None = None
        self._skipped_steps = 0
        self._save_seconds = 0.0

    def run(self, state: State, first: int, before: JobConfig | None) -> None:
        """Start, or resume after `first` steps that had the config `before`.

        A signal saves a checkpoint, and then raises what it would have raised.
        """
        train = self._train
        changes = find_changes(before, self._config) if before else {}
        if first >= train.steps:
            self._say_finished(first, changes)
            return
        self._config.check_warmup()
        self._watch = LossWatch(train.divergence, self._earlier_losses(first))
        hosts.wait_for_all()  # Every host must have read the log before the leader rewrites it.

        with contextlib.ExitStack() as stack:
            signals = _stop_requests(stack)
            if hosts.is_leader():
                track = stack.enter_context(tracker(self._config, self._run))
                self._announce(count_params(state.params), first, before, changes)
                self._log = MetricsLog(self._run.local, first, track)
                stack.callback(self._log.close)
            kept = train.keep_checkpoints, train.keep_every, self._milestones
            self._checkpointer = Checkpointer(self._run.checkpoints, *kept, self._feed.held_out_id)
            with (
                contextlib.closing(self._checkpointer),
                Profiler(self._run, first, train.profile and hosts.is_leader()) as self._profiler,
                Progress("Training", train.steps, done=first, show=hosts.is_leader()) as self._bar,
                contextlib.closing(prefetched(self._batch, range(first, train.steps))) as batches,
                hosts.reporting_failure(),
                _explaining_memory(),
            ):
                last, stop = self._steps(state, first, batches, signals)

        # A signal may also have come during the last step, or the last save.
        latest_signals = hosts.gather(str(max(signals, default=0)))
        stop = max(stop, *map(int, latest_signals))
        if last < train.steps:
            saved = saved_steps(self._run.checkpoints)
            kept_step = f"saved step {saved[-1]:,}" if saved else "has no checkpoint"
            say(f"Stopped, and {kept_step}. The same command resumes from there.")
        if stop:
            raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)

    def _steps(
        self, state: State, first: int, batches: Iterator[_PlacedBatch], signals: list[int]
    ) -> tuple[int, int]:
        """Returns the last step done, and the signal that ended the run, or 0 for none."""
        train = self._train
        unread = None
        needs_save = False
        if self._feed.evaluates_start and not first:
            self._evaluate(0, state)
            self._throughput.restart()
        for step in range(first + 1, train.steps + 1):
            self._profiler.before(step, state)
            with self._throughput.waiting():
                batch, local_rows, length = next(batches)
            own_signal = np.full(local_rows, max(signals, default=0), np.int32)
            signal_by_row = sharding.place_rows(self._trainer.mesh, own_signal)
            shape = len(signal_by_row), length

            state, report = self._trainer.step(state, batch, signal_by_row, np.int32(step - 1))
            if step - 1 in (first, *self._feed.new_phases):
                self._say_execution(batch, *shape)
            if self._is_logged(step):
                report["parameter_norm"] = self._trainer.norm(state.params)

            # Reading each report one step late keeps the devices busy meanwhile.
            stop = self._read(*unread) if unread else 0
            unread = step, report, shape, self._trainer.objective_for(batch).flops_per_token(length)

            is_last = step == train.steps
            evaluates = is_last or step % self._feed.eval_every == 0
            needs_save = needs_save or bool(stop) or is_last or self._is_checkpoint(step)
            if needs_save or (evaluates and (self._feed.evaluate or self._feed.probe)):
                stop = max(stop, self._read(*unread))
                unread = None
                stored = self._trainer.as_stored(state)
                loss = self._evaluate(step, stored) if evaluates else None
                # While the run is in trouble, a new checkpoint would only push a good one out.
                is_due = is_last or stop or (needs_save and not self._skipped_steps)
                if is_due and not self._watch.high_steps:
                    self._save(step, stored, loss)
                    needs_save = False
                del stored  # It may be a second copy of the state on the devices.
                self._throughput.restart()
            if stop:
                break
        return step, stop

    def _batch(self, step: int) -> _PlacedBatch:
        batch, length = self._feed.batch(step)
        local_rows = len(jax.tree.leaves(batch)[0])
        return sharding.place_rows(self._trainer.mesh, batch), local_rows, length

    def _is_logged(self, step: int) -> bool:
        return step in (1, self._train.steps) or step % self._train.log_every == 0

    def _is_checkpoint(self, step: int) -> bool:
        intervals = filter(None, (self._train.checkpoint_every, self._train.keep_every))
        return step in self._milestones or any(step % interval == 0 for interval in intervals)

    def _read(
        self, step: int, report: Report, shape: tuple[int, int], flops_per_token: float
    ) -> int:
        """Wait for a step's report, log it and check it. Returns any host's signal, or 0."""
        values = {name: float(value) for name, value in jax.device_get(report).items()}
        was_applied = bool(values.pop("applied"))
        stop = int(values.pop("stop"))
        speed = self._throughput.add_batch(*shape, flops_per_token)
        note = f"loss {values['loss']:.3f}  {speed['tokens_per_second']:,.0f} tokens/s"
        self._bar.advance(1, note + (f"  MFU {speed['mfu']:.0%}" if "mfu" in speed else ""))
        if self._is_logged(step):
            self._write_row(step, {"loss": values["loss"], **values, "length": shape[1], **speed})
            self._throughput.restart()
        self._check_finite(step, was_applied)
        self._check_divergence(step, values["loss"], was_applied)
        return stop

    def _write_row(self, step: int, values: dict[str, float]) -> None:
        if self._log:
            values |= self._feed.position(step)
            values["learning_rate"] = float(self._schedule(step - 1))
            values["device_memory_bytes"] = peak_memory(self._trainer.mesh.local_devices)
            values["save_seconds"] = self._save_seconds
            self._log.write(step, values)
        self._save_seconds = 0.0

    def _evaluate(self, step: int, state: State) -> float | None:
        """The held-out score, as a loss: lower is better."""
        feed = self._feed
        scores = {}
        if feed.evaluate:
            with np.errstate(over="ignore"):  # A diverging run's perplexity is infinite.
                scores = feed.evaluate(state.params | {"frozen": self._trainer.frozen}, step)
        self._log_scores(step, scores, feed.probe(state.params) if feed.probe else {})
        if not scores:
            return None
        loss = scores[feed.metric] if feed.metric == "loss" else -scores[feed.metric]
        return loss if math.isfinite(loss) else None

    def _log_scores(self, step: int, scores: Scores, probes: dict[str, Scores]) -> None:
        if not (self._log and (scores or probes)):
            return
        row = {f"eval_{key}": value for key, value in scores.items()}
        metric = self._feed.metric
        findings = [f"held-out {metric} {scores[metric]:.4f}"] if scores else []
        for name, found in probes.items():
            row |= {f"probe_{name}_{key}": value for key, value in found.items()}
            main = "spearman" if "spearman" in found else "accuracy"
            findings.append(f"{name} {main} {found[main]:.3f}")
        self._log.write(step, row)
        say(f"Step {step:,}: {', '.join(findings)}")

    def _save(self, step: int, state: State, loss: float | None) -> None:
        started = time.perf_counter()
        if self._log:  # The metrics go first, so that no checkpoint is ahead of them.
            self._log.flush()
            self._run.publish()
        self._checkpointer.save(step, checkpoint_items(state), loss)
        self._save_seconds += time.perf_counter() - started

    def _check_finite(self, step: int, was_applied: bool) -> None:
        skipped = self._skipped_steps = 0 if was_applied else self._skipped_steps + 1
        if skipped == 1:
            warn(f"Step {step}: the loss or its gradient is not finite, so the update was skipped.")
        if skipped == _MAX_SKIPPED_STEPS or (skipped > 1 and step == self._train.steps):
            cause = f"The gradient was not finite for {skipped} steps in a row, up to step {step}."
            raise self._diverged(cause, step - skipped + 1, step)

    def _check_divergence(self, step: int, loss: float, was_applied: bool) -> None:
        if step - 1 in self._feed.new_phases:
            self._watch = LossWatch(self._train.divergence)
        watch = self._watch
        if was_applied:
            watch.add(loss)
        if watch.high_steps == PATIENCE or (watch.high_steps and step == self._train.steps):
            first_high = step - watch.high_steps + 1
            cause = (
                f"The run has diverged: its loss rose from {watch.lowest:.4g} to {watch.mean:.4g},"
                f" and has been high from step {first_high:,} to {step:,}."
            )
            # A step's loss shows what the update before it did.
            raise self._diverged(cause, first_high - 1, step)

    def _diverged(self, cause: str, first_bad: int, last_bad: int) -> TrainingError:
        """An error that says how to roll back past the bad steps."""
        self._checkpointer.wait()
        saved = saved_steps(self._run.checkpoints)
        if not saved:
            return TrainingError(f"{cause} Lower optimizer.learning_rate, and run it again.")
        good = max((step for step in saved if step < first_bad), default=saved[0])
        settings = self._config.rewind_settings(good, last_bad - good)
        hint = "".join(f", or with {setting} to skip these batches" for setting in settings)
        return TrainingError(
            f"{cause} The checkpoints from before are kept: {', '.join(map(str, saved))}. Run it"
            f" again with a lower optimizer.learning_rate{hint}."
        )

    def _earlier_losses(self, first: int) -> list[float]:
        """The losses logged in the current phase, before this process began."""
        since = max((step for step in self._feed.new_phases if step <= first), default=0)
        rows = read_metrics(self._run.root)
        return [row["loss"] for row in rows if since < row["step"] <= first and row.get("loss")]

    def _announce(self, size: int, step: int, before: JobConfig | None, changes: Changes) -> None:
        mesh = self._trainer.mesh
        devices = f"{mesh.size} × {mesh.devices.flat[0].device_kind}"
        start = f"Resuming from step {step:,}" if step else "Starting"
        say(f"{start}: {size:,} parameters, {self._feed.description}, {devices}.")
        if before and changes:
            say(f"Changed: {describe_changes(changes)}.")
            if effects := side_effects(before, self._config, step, self._run.history()):
                warn(" ".join(effects))
        self._run.record_start(self._config, step, changes, devices)

    def _say_execution(self, batch: Batch, rows: int, length: int) -> None:
        if self._log and sharding.platform(self._trainer.mesh) != "cpu":
            say(f"For batches of {rows} × {length}: {self._trainer.describe_execution(batch)}.")

    def _say_finished(self, steps: int, changes: Changes) -> None:
        done = f"The run in {self._run.root} has done {steps:,} steps"
        if changes:
            warn(
                f"{done}, so nothing was trained with the change of {describe_changes(changes)}."
                " Choose another folder, or raise train.steps to resume."
            )
        else:
            say(f"{done}. Raise train.steps to resume.")


def _stop_requests(stack: contextlib.ExitStack) -> list[int]:
    """Note SIGTERM, SIGHUP and Ctrl-C until `stack` closes. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the run must continue.
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            before = signal.signal(number, note)
            stack.callback(signal.signal, number, before or signal.SIG_DFL)
    return received


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise TrainingError(
            f"A device ran out of memory ({first_line(error)}). Try train.remat=true, a higher"
            " train.accumulation, or train.sharding=fsdp."
        ) from None
