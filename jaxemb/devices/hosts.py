"""The hosts of one job: they start together, wait for each other, and fail together.

They talk through JAX's coordinator, and not through their devices, so a wait may be of any
length, and a host that is stuck on its devices can still be reached.
"""

import contextlib
import itertools
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxemb.devices import private_jax
from jaxemb.errors import LOG, ConfigError, JaxembError, TrainingError, first_line

_GRACE_SECONDS = 5  # for every host to fail and clean up by itself, after the first has failed
_job_numbers = itertools.count()


def _join() -> None:
    """Connect to the other hosts, if a launch script asked for that.

    JAX is not left to detect a cluster unasked, since that queries cloud metadata servers.
    """
    coordinator = os.environ.get("JAXEMB_COORDINATOR")
    if not coordinator or jax.distributed.is_initialized():
        return
    try:
        seconds = int(os.environ.get("JAXEMB_START_TIMEOUT", "300"))
        settings = {} if coordinator == "auto" else _explicit_cluster(coordinator)
    except (KeyError, ValueError):
        raise ConfigError(
            "With JAXEMB_COORDINATOR=HOST:PORT, JAXEMB_NUM_PROCESSES and JAXEMB_PROCESS_ID"
            " (and JAXEMB_START_TIMEOUT, if set) must be whole numbers."
        ) from None

    def give_up() -> None:
        # JAX's own time-out aborts the process with a C++ trace, so ours comes first.
        print(
            f"Error: not all hosts reached the coordinator ({coordinator}) in {seconds} s."
            " Check that each one started and can reach it, or raise JAXEMB_START_TIMEOUT.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    watchdog = threading.Timer(seconds, give_up)
    watchdog.start()
    try:
        # That service would swallow SIGTERM. The training loop has its own way to save and stop.
        with _switched_off("jax_enable_preemption_service"):
            jax.distributed.initialize(initialization_timeout=seconds + 30, **settings)
    finally:
        watchdog.cancel()


@contextlib.contextmanager
def _switched_off(option: str) -> Iterator[None]:
    """Switch off one of JAX's options for a while, in every thread."""
    before = jax.config.values[option]
    jax.config.update(option, False)
    try:
        yield
    finally:
        jax.config.update(option, before)


@contextlib.contextmanager
def _compiling_together() -> Iterator[None]:
    """Keep GPU hosts from reading compiled programs from the disk.

    XLA shares the autotuning of a program among them, and each waits for the others' results. A
    host that found the program in its cache would never send its share. Only host 0 writes that
    cache, so at a second start it would leave the others waiting for ever.
    """
    if jax.default_backend() != "gpu":
        yield
        return
    try:
        with _switched_off("jax_enable_compilation_cache"):
            compilation_cache.reset_cache()  # JAX reads the option only once
            yield
    finally:
        compilation_cache.reset_cache()


def _explicit_cluster(coordinator: str) -> dict[str, Any]:
    is_loopback = coordinator.startswith(("127.", "localhost:"))
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if is_loopback else None,
        "num_processes": int(os.environ["JAXEMB_NUM_PROCESSES"]),
        "process_id": int(os.environ["JAXEMB_PROCESS_ID"]),
        "cluster_detection_method": "deactivate",
    }


def is_leader() -> bool:
    return jax.process_index() == 0


class _Job:
    """One job's messages, in the coordinator's store of keys and values."""

    def __init__(self) -> None:
        self._store = private_jax.coordinator_store()
        self._prefix = f"jaxemb/{next(_job_numbers)}"
        self._rounds = itertools.count()
        self._has_failed = False
        self._unexpected: Exception | None = None
        self._ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="hosts", daemon=True)
        self._watcher.start()

    def _post(self, topic: str, text: str) -> None:
        self._store.key_value_set(f"{self._prefix}/{topic}/{jax.process_index():05}", text)

    def _posted(self, topic: str) -> list[str]:
        entries = self._store.key_value_dir_get(f"{self._prefix}/{topic}")
        return [text for _, text in sorted(entries)]

    def _first_failure(self) -> str | None:
        if not self._posted("failed"):
            return None
        return self._store.key_value_try_get(f"{self._prefix}/cause")

    def gather(self, text: str) -> list[str]:
        topic = f"round-{next(self._rounds)}"
        self._post(topic, text)
        pause = 0.005
        while len(texts := self._posted(topic)) < jax.process_count():
            if failure := self._first_failure():
                raise TrainingError(failure)
            pause = min(1.5 * pause, 1)
            time.sleep(pause)
        return texts

    def _agree_on(self, key: str, text: str) -> str:
        """All hosts get the text of whichever host is first to offer one."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # another host was first
            self._store.key_value_set(f"{self._prefix}/{key}", text)
        return self._store.key_value_try_get(f"{self._prefix}/{key}")

    def fail(self, error: Exception) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        is_ours = isinstance(error, JaxembError)
        reason = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}."
        cause = f"On host {jax.process_index()} ({socket.gethostname()}): {reason}"
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator is gone
            if self._agree_on("cause", cause) == cause and not is_ours:
                self._unexpected = error
            self._post("failed", "")

    def _all_fail_soon(self) -> bool:
        deadline = time.monotonic() + _GRACE_SECONDS
        while len(self._posted("failed")) < jax.process_count() and time.monotonic() < deadline:
            time.sleep(0.1)
        is_all = len(self._posted("failed")) == jax.process_count()
        return self._agree_on("all", str(is_all)) == "True"

    def _watch(self) -> None:
        """End this host if another fails, since a collective on its devices would hang for ever."""
        cause = None
        try:
            while not (cause := self._first_failure()):
                if self._ended.wait(0.5) and not self._has_failed:
                    return
            LOG.error("The job is ending. %s", cause)
            if self._all_fail_soon():
                return
        except jax.errors.JaxRuntimeError:
            cause = cause or "The host that coordinates the others is gone."
        if self._unexpected:
            traceback.print_exception(self._unexpected)
        print(f"Error: {cause}", file=sys.stderr, flush=True)
        if private_jax.distributed_id() == 0:
            time.sleep(2)  # without the coordinator, the others would abort unexplained
        os._exit(1)

    def end(self) -> None:
        self._ended.set()
        self._watcher.join()


_current: list[_Job] = []


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Run a job on all hosts. If it fails on one, it ends on all, and they name that one."""
    _join()
    if jax.process_count() == 1:
        yield
        return
    _current.append(_Job())
    try:
        with reporting_failure(), _compiling_together():
            yield
            wait_for_all()
    finally:
        _current.pop().end()


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    """Tell the other hosts of a failure at once, before any cleanup that would wait for them."""
    try:
        yield
    except Exception as error:
        if _current:
            _current[-1].fail(error)
        raise


def gather(text: str) -> list[str]:
    """Every host's message, in the order of the hosts."""
    return _current[-1].gather(text) if _current else [text]


def wait_for_all() -> None:
    gather("")
