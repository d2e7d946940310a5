"""Keeping Orbax's logs from the user, while the host program's own logging stays as it is."""

import contextlib
import gc
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from typing import cast

_SECONDS_TO_WIND_DOWN = 3
_ABANDONED_COROUTINE = re.compile(r"coroutine '(PyTreeHandler|Store)\..* was never awaited")


@contextlib.contextmanager
def root_logger_unchanged() -> Iterator[None]:
    """Orbax logs through absl, which sets up the root logger if that has no handler yet.

    The host program's own `logging.basicConfig` would then do nothing.
    """
    if logging.root.handlers or not logging.lastResort:
        yield
        return
    logging.root.addHandler(logging.lastResort)  # which is what a root with no handler uses
    try:
        yield
    finally:
        logging.root.removeHandler(logging.lastResort)


class _NotFromOrbax(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        # asyncio reports a failed task from its own code, so only its traceback names Orbax.
        report = record.pathname
        if record.name == "asyncio":
            report = logging.Formatter().format(record)
        return "/orbax/" not in report and "tensorstore/" not in report


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Orbax logs a traceback for each failure that it then raises, and that we explain."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(root_logger_unchanged())
        not_from_orbax = _NotFromOrbax()
        for name in ("absl", "asyncio"):
            logger = logging.getLogger(name)
            logger.addFilter(not_from_orbax)
            undo.callback(logger.removeFilter, not_from_orbax)
        try:
            yield
        except Exception:
            _undo_later(undo.pop_all())
            raise


def _undo_later(undo: contextlib.ExitStack) -> None:
    """A failure leaves threads and coroutines behind, which complain until they are collected."""
    # `filterwarnings` would merge this with the filter of another failure, which ends earlier.
    filters = cast(list[object], warnings.filters)
    ignored = ("ignore", _ABANDONED_COROUTINE, RuntimeWarning, None, 0)
    filters.insert(0, ignored)

    def finish() -> None:
        gc.collect()
        undo.close()
        if ignored in filters:
            filters.remove(ignored)

    timer = threading.Timer(_SECONDS_TO_WIND_DOWN, finish)
    timer.daemon = True
    timer.start()
