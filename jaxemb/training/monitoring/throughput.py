"""How fast a run goes, in tokens per second and MFU, and profiles of its steps."""

import contextlib
import time
from collections.abc import Iterator

import jax

from jaxemb.devices.chips import find_chip
from jaxemb.progress import say
from jaxemb.training.run_folder import TENSORBOARD, RunFolder
from jaxemb.training.step import State
from jaxemb.training.trainer import Trainer

_PROFILED_STEPS = 5
_FIRST_PROFILED = 5  # This counts from where the process starts, to leave compilation out.


class Throughput:
    """The speed since the last restart. The loop restarts it after evaluations and checkpoints."""

    def __init__(self, trainer: Trainer):
        chip = find_chip(trainer.mesh.devices.flat[0].device_kind)
        self._peak_flops = chip.teraflops * 1e12 * trainer.mesh.size if chip else None
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()
        self._tokens = self._flops = self._waited = 0.0

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        asked = time.perf_counter()
        yield
        self._waited += time.perf_counter() - asked

    def add_batch(self, batch_size: int, length: int, flops_per_token: float) -> dict[str, float]:
        """Count one more batch, and return the speed so far."""
        self._tokens += batch_size * length
        self._flops += batch_size * length * flops_per_token
        seconds = time.perf_counter() - self._since
        speed = {"tokens_per_second": self._tokens / seconds, "input_wait": self._waited / seconds}
        if self._peak_flops and self._flops:
            speed["mfu"] = self._flops / seconds / self._peak_flops
        return speed


class Profiler(contextlib.ExitStack):
    """Traces a few steps: early ones if the config says so, and whenever the run is asked to."""

    def __init__(self, run: RunFolder, first: int, early: bool):
        super().__init__()
        self._run = run
        self._early_step = first + _FIRST_PROFILED if early else None
        self._end: int | None = None

    def before(self, step: int, state: State) -> None:
        if step == self._end:
            jax.block_until_ready(state)
            self.close()
            self._end = None
            say(
                f"Traced steps {step - _PROFILED_STEPS:,} to {step - 1:,}"
                f" into {self._run.root / TENSORBOARD}."
            )
        elif not self._end and (step == self._early_step or self._run.profile_wanted.is_set()):
            self._run.profile_wanted.clear()
            jax.block_until_ready(state)
            self.enter_context(jax.profiler.trace(self._run.local / TENSORBOARD))
            self._end = step + _PROFILED_STEPS
