"""Running independent tasks: in this process, on this machine's cores, or on a Dask cluster."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import loky

from jaxemb.errors import JaxembError, first_line, needs_extra

T = TypeVar("T")
Task = TypeVar("Task")


class Workers:
    """Dask's workers if there is a `scheduler`; or else a process for each core, or this one."""

    def __init__(self, scheduler: str | None = None, all_cores: bool = False):
        self._scheduler = scheduler
        self._processes = loky.cpu_count() if all_cores else 1  # LOKY_MAX_CPU_COUNT lowers it
        self._stack = contextlib.ExitStack()
        self._executor: Any = None
        self._client: Any = None

    def __enter__(self) -> Self:
        if self._scheduler:
            self._client = self._stack.enter_context(_connect(self._scheduler))
            self._executor = self._client.get_executor(pure=False)
        elif self._processes > 1:
            self._executor = loky.ProcessPoolExecutor(
                self._processes,
                initializer=_exit_with_parent,
                initargs=(os.getpid(),),
                env={"TOKENIZERS_PARALLELISM": "false"},
            )
            self._stack.callback(self._executor.shutdown, kill_workers=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def count(self) -> int:
        """How many tasks can run at once."""
        return max(sum(self._client.nthreads().values()), 1) if self._client else self._processes

    def map(
        self, function: Callable[[Task], T], tasks: Iterable[Task], ahead: int | None = None
    ) -> Iterator[T]:
        """The results in order. `ahead` limits the tasks in flight, and so the results held."""
        if not self._executor:
            yield from map(function, tasks)
            return
        # The function may hold a large vocabulary, so each worker unpickles it only once.
        pickled = pickle.dumps(function)
        if self._client:
            pickled = self._client.submit(bytes, pickled, pure=False)
        submitted = (self._executor.submit(_call, pickled, task) for task in tasks)
        waiting = collections.deque(itertools.islice(submitted, ahead))
        while waiting:
            yield _result(waiting.popleft())
            waiting.extend(itertools.islice(submitted, 1))


_unpickle = functools.lru_cache(1)(pickle.loads)


def _call(pickled: bytes, task: object) -> object:
    return _unpickle(pickled)(task)


def _result(future: concurrent.futures.Future[T]) -> T:
    try:
        return future.result()
    except JaxembError:
        raise
    except Exception as error:
        is_lost = isinstance(error, loky.BrokenProcessPool | concurrent.futures.CancelledError)
        if not is_lost and not type(error).__module__.startswith("distributed"):
            raise
        raise JaxembError(
            f"A worker or the scheduler was lost: {first_line(error)}. Check that workers have"
            " enough memory and this version of jaxemb. The same command resumes from here."
        ) from None


def _connect(scheduler: str) -> Any:
    with needs_extra("dask"):
        import distributed
    try:
        return distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise JaxembError(
            f"Cannot reach a Dask scheduler at {scheduler}: {first_line(error)}."
        ) from None


def _exit_with_parent(parent: int) -> None:
    """A killed parent cannot stop its workers, so each one watches for that."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
