"""The one training loop: batches in, and metrics, evaluations and checkpoints out."""

import collections
import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxemb import sharding
from jaxemb.checkpoint.arrays import Checkpointer
from jaxemb.data.sampling import Batch
from jaxemb.errors import TrainingError, warn
from jaxemb.models.base import Params
from jaxemb.models.parameters import count_params
from jaxemb.progress import Progress, say
from jaxemb.training.chips import find_chip
from jaxemb.training.metrics import TENSORBOARD, MetricsLog
from jaxemb.training.optimizers import make_schedule
from jaxemb.training.run_folder import RunFolder, checkpoint_items
from jaxemb.training.step import State, Trainer

MAX_BAD_STEPS = 10
_BATCHES_AHEAD = 4
_PROFILED = range(5, 10)  # counted from where this process starts, to leave compilation out


class Feed(NamedTuple):
    """What a job gives the loop."""

    batch: Callable[[int], tuple[Batch, int]]
    """This host's rows of the batch for a step, counted from 0, and the length of a row."""
    description: str
    evaluate: Callable[[Params], dict[str, float]] | None
    eval_every: int
    metric: str = "loss"
    """The score that picks the best checkpoint: the least loss, or the most of any other."""


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C for the loop to act on. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    can_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if can_handle else ()
    before = [signal.signal(number, note) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)


def prefetched(make: Callable[[int], Any], steps: range) -> Iterator[Any]:
    with ThreadPoolExecutor(2, "batches") as pool:
        ahead: collections.deque[Future[Any]] = collections.deque()
        for step in steps:
            ahead.append(pool.submit(make, step))
            if len(ahead) > _BATCHES_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class _Pace:
    """Speed since the last reading, leaving out evaluations and checkpoints."""

    def __init__(self, trainer: Trainer):
        self._objective = trainer.objective
        chip = find_chip(trainer.mesh.devices.flat[0].device_kind)
        self._peak = chip.teraflops * 1e12 * trainer.mesh.size if chip else None
        self.restart()

    def restart(self) -> None:
        self._since, self._tokens, self._flops, self.waited = time.perf_counter(), 0, 0.0, 0.0

    def count(self, batch_size: int, length: int) -> None:
        self._tokens += batch_size * length
        self._flops += batch_size * length * self._objective.flops_per_token(length)

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._since
        pace = {"tokens_per_second": self._tokens / seconds, "input_wait": self.waited / seconds}
        return pace | ({"mfu": self._flops / seconds / self._peak} if self._peak else {})


class Loop:
    def __init__(self, trainer: Trainer, feed: Feed, run: RunFolder):
        self._trainer, self._feed, self._run = trainer, feed, run
        self._config, self._train = trainer.config, trainer.config.train
        self._schedule = make_schedule(self._config.optimizer, self._train.steps)
        self._pace = _Pace(trainer)
        self._log: MetricsLog | None = None
        self._bad_steps = 0

    def run(self, state: State, first: int) -> None:
        """Train from `first` finished steps. A signal saves, then raises as it would have."""
        self._run.fetch_metrics()
        if first >= self._train.steps:
            say(
                f"The run in {self._run.root} has done {first:,} steps. Raise train.steps to go on."
            )
            return
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(_stop_requests())
            if sharding.is_leader():
                self._run.write_config(self._config)
                self._announce(state, first)
                self._log = stack.enter_context(
                    contextlib.closing(MetricsLog(self._run.local, first))
                )
            self._checkpointer = Checkpointer(self._run.checkpoints, self._train.keep_checkpoints)
            stack.callback(self._checkpointer.close)
            self._profiler = stack.enter_context(contextlib.ExitStack())
            self._progress = stack.enter_context(
                Progress("Training", self._train.steps, done=first, show=sharding.is_leader())
            )
            last, stop = self._steps(state, first, signals)
        if last < self._train.steps:
            say(f"Stopped, and saved step {last:,}. The same command goes on from there.")
            raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)

    def _announce(self, state: State, step: int) -> None:
        mesh = self._trainer.mesh
        say(
            f"{f'Resuming from step {step:,}' if step else 'Starting'}:"
            f" {count_params(state.params):,} parameters, {self._feed.description},"
            f" {mesh.size} × {mesh.devices.flat[0].device_kind}."
        )

    def _batch(self, step: int) -> tuple[Any, int, int]:
        """The global batch, this host's number of rows, and their length."""
        batch, length = self._feed.batch(step)
        rows = len(next(iter(batch.values())))
        return sharding.place_rows(self._trainer.mesh, batch), rows, length

    def _steps(self, state: State, first: int, signals: list[int]) -> tuple[int, int]:
        """Returns the last step done, and the signal that ended the run, if one did."""
        train, mesh = self._train, self._trainer.mesh
        batches = prefetched(self._batch, range(first, train.steps))
        unread, stop = None, 0
        for step in range(first + 1, train.steps + 1):
            self._profile(step - first, state)
            asked = time.perf_counter()
            batch, rows, length = next(batches)
            self._pace.waited += time.perf_counter() - asked
            wish = sharding.place_rows(mesh, np.full(rows, max(signals, default=0), np.int32))
            state, report = self._trainer.step(state, batch, wish, np.int32(step - 1))

            # Reading each report one step late keeps the devices busy meanwhile.
            stop = self._read(*unread) if unread else 0
            unread = step, report, (len(wish), length)
            is_last = step == train.steps
            evaluates = is_last or step % self._feed.eval_every == 0
            saves = is_last or stop or step % train.checkpoint_every == 0
            if saves or (evaluates and self._feed.evaluate):
                stop, unread = max(stop, self._read(*unread)), None
                loss = self._evaluate(step, state) if evaluates else None
                # While updates fail, a new checkpoint would only push a good one out.
                if is_last or stop or (saves and not self._bad_steps):
                    self._save(step, state, loss)
                self._pace.restart()
            if stop:
                break
        return step, stop

    def _profile(self, steps_here: int, state: State) -> None:
        if self._train.profile and steps_here in (_PROFILED.start, _PROFILED.stop):
            jax.block_until_ready(state)
            self._profiler.close()
            if steps_here == _PROFILED.start:
                self._profiler.enter_context(jax.profiler.trace(self._run.local / TENSORBOARD))

    def _read(self, step: int, report: Any, shape: tuple[int, int]) -> int:
        values = {name: float(value) for name, value in jax.device_get(report).items()}
        applied, stop = values.pop("applied"), int(values.pop("stop"))
        self._pace.count(*shape)
        pace = self._pace.read()
        note = f"loss {values['loss']:.3f}  {pace['tokens_per_second']:,.0f} tokens/s"
        self._progress.advance(1, note + (f"  MFU {pace['mfu']:.0%}" if "mfu" in pace else ""))
        if step in (1, self._train.steps) or step % self._train.log_every == 0:
            if self._log:
                rate = {"learning_rate": float(self._schedule(step - 1))}
                self._log.write(step, {"loss": values["loss"], **values, **rate, **pace})
            self._pace.restart()
        self._bad_steps = 0 if applied else self._bad_steps + 1
        if self._bad_steps == 1:
            warn(f"Step {step}: the loss or its gradient is not finite, so the update was skipped.")
        if self._bad_steps == MAX_BAD_STEPS or (self._bad_steps > 1 and step == self._train.steps):
            raise TrainingError(
                f"The gradient was not finite for {self._bad_steps} steps in a row, up to step"
                f" {step}. Earlier checkpoints are kept: lower optimizer.learning_rate and rerun."
            )
        return stop

    def _evaluate(self, step: int, state: State) -> float | None:
        """The held-out score, as a loss: less is better."""
        if not self._feed.evaluate:
            return None
        scores = self._feed.evaluate(state.params | {"frozen": self._trainer.frozen})
        metric, score = self._feed.metric, scores[self._feed.metric]
        if self._log:
            self._log.write(step, {f"eval_{name}": value for name, value in scores.items()})
            say(f"Step {step:,}: held-out {metric} {score:.4f}")
        return (score if metric == "loss" else -score) if math.isfinite(score) else None

    def _save(self, step: int, state: State, loss: float | None) -> None:
        if self._log:  # first, so that no checkpoint is ahead of the metrics
            self._log.flush()
            self._run.publish_metrics()
        self._checkpointer.save(step, checkpoint_items(state), loss)
