"""Results as tables on the terminal. Users' text stays text there."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(f"{number:.3f}" for number in value)
    if isinstance(value, float):
        return f"{value:.4f}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Table

    grid = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        grid.add_row(*map(_cell, row))
    for column in grid.columns:
        column.overflow = "fold"
    Console(markup=False, highlight=False, emoji=False).print(grid)


def records(rows: Sequence[Mapping[str, Any]]) -> None:
    table((list(row.values()) for row in rows), list(rows[0]) if rows else ())
