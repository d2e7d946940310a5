"""The one training loop: batches in, and metrics, evaluations and checkpoints out."""

import collections
import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxemb.checkpoint.arrays import Checkpointer, saved_steps
from jaxemb.devices import hosts, sharding
from jaxemb.devices.chips import peak_memory
from jaxemb.errors import TrainingError, first_line, warn
from jaxemb.models.architecture import Params
from jaxemb.models.registry import count_params
from jaxemb.progress import Progress, say
from jaxemb.training.config_changes import Changes, find_changes, in_force_at, listed, side_effects
from jaxemb.training.job_config import JobConfig
from jaxemb.training.loss import Batch
from jaxemb.training.monitoring.divergence import PATIENCE, LossWatch
from jaxemb.training.monitoring.metrics import MetricsLog, read_metrics
from jaxemb.training.monitoring.throughput import Pace, Profiler
from jaxemb.training.monitoring.tracking import tracker
from jaxemb.training.optimizers import decay_start, make_schedule
from jaxemb.training.run_folder import RunFolder, checkpoint_items
from jaxemb.training.step import State
from jaxemb.training.trainer import Report, Trainer

MAX_BAD_STEPS = 10
# Enough batches are made ahead that training need not wait while a bucket is read.
_BATCHES_AHEAD, _BATCH_THREADS = 16, 4

T = TypeVar("T")


class Feed(NamedTuple):
    """What a job gives the loop."""

    batch: Callable[[int], tuple[Batch, int]]
    """This host's rows of the batch for a step, counted from 0, and the length of a row."""
    description: str
    position: Callable[[int], dict[str, float]]
    """How far through the data so many steps have come, for the log."""
    evaluate: Callable[[Params, int], dict[str, float]] | None
    """Scores the parameters that so many steps have made."""
    eval_every: int
    metric: str = "loss"
    """The score that picks the best checkpoint: the least loss, or the most of any other."""
    new_phases: Collection[int] = ()
    """The numbers of steps after which the batches change, so that the loss may jump."""
    held_out_id: int = 0
    """Tells one choice of held-out data from another, whose scores cannot be compared with it."""


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Note SIGTERM, SIGHUP and Ctrl-C for the loop to act on. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the run is meant to go on
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = [signal.signal(number, note) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)


def prefetched(make: Callable[[int], T], steps: range) -> Generator[T, None, None]:
    pool = ThreadPoolExecutor(_BATCH_THREADS, "batches")
    ahead: collections.deque[Future[T]] = collections.deque()
    try:
        for step in steps:
            ahead.append(pool.submit(make, step))
            if len(ahead) > _BATCHES_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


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


class Loop:
    def __init__(self, trainer: Trainer, feed: Feed, run: RunFolder):
        self._trainer, self._feed, self._run = trainer, feed, run
        self._config, self._train = trainer.config, trainer.config.train
        optimizer = self._config.optimizer
        self._schedule = make_schedule(optimizer, self._train.steps)
        # A longer run can go on from where this schedule's rate begins to fall.
        is_extensible = optimizer.schedule == "wsd"
        self._milestones = [decay_start(optimizer, self._train.steps)] * is_extensible
        self._pace = Pace(trainer)
        self._log: MetricsLog | None = None
        self._bad_steps, self._save_seconds = 0, 0.0

    def run(self, state: State, first: int, before: JobConfig | None) -> None:
        """Train from `first` finished steps, which had the config `before`.

        A signal saves, then raises as it would have.
        """
        train, is_leader = self._train, hosts.is_leader()
        changes = find_changes(before, self._config) if before else {}
        if first >= train.steps:
            self._say_finished(first, changes)
            return
        self._config.check_warmup()
        self._watch = LossWatch(train.divergence, self._earlier_losses(first))
        hosts.wait_for_all()  # to have read the log, before the leader rewrites it
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(_stop_requests())
            if is_leader:
                also = stack.enter_context(tracker(self._config, self._run))
                self._announce(state, first, before, changes)
                self._log = MetricsLog(self._run.local, first, also)
                stack.callback(self._log.close)
            kept = train.keep_checkpoints, train.keep_every, self._milestones
            self._checkpointer = Checkpointer(self._run.checkpoints, *kept, self._feed.held_out_id)
            stack.callback(self._checkpointer.close)
            profiles = train.profile and is_leader
            self._profiler = stack.enter_context(Profiler(self._run, first, profiles))
            progress = Progress("Training", train.steps, done=first, show=is_leader)
            self._progress = stack.enter_context(progress)
            batches = prefetched(self._batch, range(first, train.steps))
            with contextlib.closing(batches), hosts.reporting_failure(), _explaining_memory():
                last, stop = self._steps(state, first, batches, signals)
        # A signal may also have come during the last step, or the last save.
        latest_signals = hosts.gather(str(max(signals, default=0)))
        stop = max(stop, *map(int, latest_signals))
        if last < train.steps:
            saved = saved_steps(self._run.checkpoints)
            kept_step = f"saved step {saved[-1]:,}" if saved else "has no checkpoint"
            say(f"Stopped, and {kept_step}. The same command goes on from there.")
        if stop:
            raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)

    def _say_finished(self, steps: int, changes: Changes) -> None:
        done = f"The run in {self._run.root} has done {steps:,} steps"
        if changes:
            warn(
                f"{done}, so nothing was trained with the change of {listed(changes)}."
                " Choose another folder, or raise train.steps to go on."
            )
        else:
            say(f"{done}. Raise train.steps to go on.")

    def _earlier_losses(self, first: int) -> list[float]:
        """The losses logged in the current phase, before this process began."""
        since = max((step for step in self._feed.new_phases if step <= first), default=0)
        rows = read_metrics(self._run.root)
        return [row["loss"] for row in rows if since < row["step"] <= first and row.get("loss")]

    def _announce(
        self, state: State, step: int, before: JobConfig | None, changes: Changes
    ) -> None:
        mesh = self._trainer.mesh
        devices = f"{mesh.size} × {mesh.devices.flat[0].device_kind}"
        say(
            f"{f'Resuming from step {step:,}' if step else 'Starting'}:"
            f" {count_params(state.params):,} parameters, {self._feed.description}, {devices}."
        )
        if before and changes:
            say(f"Changed: {listed(changes)}.")
            trained_with = in_force_at(step, before, self._run.history())
            if effects := side_effects(trained_with, self._config, step):
                warn(" ".join(effects))
        facts = {"hosts": jax.process_count(), "devices": devices}
        self._run.record_start(self._config, step, changes, **facts)

    def _batch(self, step: int) -> tuple[Batch, int, int]:
        """The global batch, this host's number of rows, and their length."""
        batch, length = self._feed.batch(step)
        rows = len(next(iter(batch.values())))
        return sharding.place_rows(self._trainer.mesh, batch), rows, length

    def _steps(
        self,
        state: State,
        first: int,
        batches: Iterator[tuple[Batch, int, int]],
        signals: list[int],
    ) -> tuple[int, int]:
        """Returns the last step done, and the signal that ended the run, if one did."""
        train, mesh = self._train, self._trainer.mesh
        unread, stop, owes_save = None, 0, False
        for step in range(first + 1, train.steps + 1):
            self._profiler.before(step, state)
            with self._pace.waiting():
                batch, rows, length = next(batches)
            # A signal goes through the step, so that every host learns of it at the same one.
            asked = sharding.place_rows(mesh, np.full(rows, max(signals, default=0), np.int32))
            state, report = self._trainer.step(state, batch, asked, np.int32(step - 1))
            is_new = step - 1 in (first, *self._feed.new_phases)
            if is_new and self._log and sharding.platform(mesh) != "cpu":
                execution = self._trainer.describe_execution(batch)
                say(f"For batches of {len(asked)} × {length}: {execution}.")
            if step in (1, train.steps) or step % train.log_every == 0:
                report["parameter_norm"] = self._trainer.norm(state.params)

            # Reading each report one step late keeps the devices busy meanwhile.
            stop = self._read(*unread) if unread else 0
            unread = step, report, (len(asked), length)
            evaluates = step == train.steps or step % self._feed.eval_every == 0
            owes_save = owes_save or bool(stop) or self._is_checkpoint(step)
            if owes_save or (evaluates and self._feed.evaluate):
                stop, unread = max(stop, self._read(*unread)), None
                stored = self._trainer.as_stored(state)
                loss = self._evaluate(step, stored) if evaluates else None
                # While the run is in trouble, a new checkpoint would only push a good one out.
                is_last_chance = step == train.steps or stop
                is_due = is_last_chance or (owes_save and not self._bad_steps)
                if is_due and not self._watch.high_steps:
                    self._save(step, stored, loss)
                    owes_save = False
                del stored  # which may be a second copy on the devices
                self._pace.restart()
            if stop:
                break
        return step, stop

    def _is_checkpoint(self, step: int) -> bool:
        intervals = filter(None, (self._train.checkpoint_every, self._train.keep_every))
        is_special = step == self._train.steps or step in self._milestones
        return is_special or any(step % interval == 0 for interval in intervals)

    def _read(self, step: int, report: Report, shape: tuple[int, int]) -> int:
        values = {name: float(value) for name, value in jax.device_get(report).items()}
        applied, stop = values.pop("applied"), int(values.pop("stop"))
        self._pace.count(*shape)
        pace = self._pace.read()
        note = f"loss {values['loss']:.3f}  {pace['tokens_per_second']:,.0f} tokens/s"
        self._progress.advance(1, note + (f"  MFU {pace['mfu']:.0%}" if "mfu" in pace else ""))
        if "parameter_norm" in values:  # which only the steps to be logged have
            self._write_row(step, {"loss": values["loss"], **values, "length": shape[1], **pace})
            self._pace.restart()
        self._check_health(step, values["loss"], bool(applied))
        return stop

    def _write_row(self, step: int, values: dict[str, float]) -> None:
        if self._log:
            more = {
                "learning_rate": float(self._schedule(step - 1)),
                "device_memory_bytes": peak_memory(self._trainer.mesh.local_devices),
                "save_seconds": self._save_seconds,
            }
            self._log.write(step, values | self._feed.position(step) | more)
        self._save_seconds = 0.0

    def _check_health(self, step: int, loss: float, applied: bool) -> None:
        is_last = step == self._train.steps
        self._bad_steps = 0 if applied else self._bad_steps + 1
        if self._bad_steps == 1:
            warn(f"Step {step}: the loss or its gradient is not finite, so the update was skipped.")
        if self._bad_steps == MAX_BAD_STEPS or (self._bad_steps > 1 and is_last):
            raise self._diverged(
                f"The gradient was not finite for {self._bad_steps} steps in a row, up to step"
                f" {step}.",
                range(step - self._bad_steps + 1, step + 1),
            )
        if step - 1 in self._feed.new_phases:
            self._watch = LossWatch(self._train.divergence)
        watch = self._watch
        if applied:
            watch.add(loss)
        if watch.high_steps == PATIENCE or (watch.high_steps and is_last):
            raise self._diverged(
                f"The run has diverged: its loss rose from {watch.least:.4g} to {watch.mean:.4g},"
                f" and has been high from step {step - watch.high_steps + 1:,} to {step:,}.",
                # A step's loss shows what the update before it did.
                range(step - watch.high_steps, step + 1),
            )

    def _diverged(self, cause: str, suspects: range) -> TrainingError:
        self._checkpointer.wait()
        saved = saved_steps(self._run.checkpoints)
        if not saved:
            return TrainingError(f"{cause} Lower optimizer.learning_rate, and run it again.")
        good = max((step for step in saved if step < suspects[0]), default=saved[0])
        skips = self._config.rewind_settings(good, suspects[-1] - good)
        others = "".join(f", or with {key} to skip these batches" for key in skips)
        return TrainingError(
            f"{cause} The checkpoints from before are kept: {', '.join(map(str, saved))}. Run it"
            f" again with a lower optimizer.learning_rate{others}."
        )

    def _evaluate(self, step: int, state: State) -> float | None:
        """The held-out score, as a loss: less is better."""
        if not self._feed.evaluate:
            return None
        with np.errstate(over="ignore"):  # a diverging run's perplexity is infinite
            scores = self._feed.evaluate(state.params | {"frozen": self._trainer.frozen}, step)
        metric, score = self._feed.metric, scores[self._feed.metric]
        if self._log:
            self._log.write(step, {f"eval_{name}": value for name, value in scores.items()})
            say(f"Step {step:,}: held-out {metric} {score:.4f}")
        return (score if metric == "loss" else -score) if math.isfinite(score) else None

    def _save(self, step: int, state: State, loss: float | None) -> None:
        started = time.perf_counter()
        if self._log:  # first, so that no checkpoint is ahead of the metrics
            self._log.flush()
            self._run.publish()
        self._checkpointer.save(step, checkpoint_items(state), loss)
        self._save_seconds += time.perf_counter() - started
