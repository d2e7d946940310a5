"""Progress on standard error: a bar on a terminal or in a notebook, occasional lines in a log."""

import datetime
import time
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self

from jaxemb.errors import LOG, printable

if TYPE_CHECKING:  # rich is imported when it is used, so that --help starts quickly
    from rich.console import Console

_SECONDS_BETWEEN_LINES = 15


def plain_console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(message: str) -> None:
    LOG.info("%s", message)
    plain_console(stderr=True).print(printable(message), soft_wrap=True)


class Progress:
    """Counts work done, out of `total` if that is known."""

    def __init__(self, label: str, total: int | None, *, done: int = 0, show: bool = True):
        import rich.progress

        console = plain_console(stderr=True)
        # In a notebook, a bar is a widget.
        interactive = bool(find_spec("ipywidgets")) if console.is_jupyter else console.is_terminal
        self.done = done
        self._label = label
        self._total = total
        self._prints_lines = show and not interactive
        self._printed = time.monotonic()
        self._first: tuple[int, float] | None = None  # the count and the time at the first advance
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.fields[label]}", markup=False),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not (show and interactive),
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(
            self._describe(""), total=total, completed=done, label=printable(label)
        )

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, amount: int = 1, note: str = "") -> None:
        self.done += amount
        # The first piece of work also compiles, so the pace is measured from its end.
        self._first = self._first or (self.done, time.monotonic())
        description = self._describe(note)
        self._bar.update(self._task, completed=self.done, description=description)
        if self._prints_lines and time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            say(f"{self._label} {description}")

    def _describe(self, note: str) -> str:
        parts = [f"{self.done:,}/{self._total:,}" if self._total else f"{self.done:,}", note]
        first_done, first_time = self._first or (self.done, 0)
        if self._total and first_done < self.done < self._total:
            pace = (time.monotonic() - first_time) / (self.done - first_done)
            left = datetime.timedelta(seconds=round(pace * (self._total - self.done)))
            parts.append(f"{left} left")
        return printable("  ".join(filter(None, parts)))
