"""Results as tables on the terminal. Users' text stays text there."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxemb.formats import results


def _cell(value: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in results.cell_text(value))


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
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


def concordance(rows: Sequence[dict[str, Any]]) -> None:
    """Each use of a word on a line, with the words under one another."""
    from rich.console import Console
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    width = max((console.width - 30) // 2, 20)
    for row in rows:
        before, word, after = map(_cell, results.concordance(row, width))
        label = f"sense {row['sense']}" if "sense" in row else f"{row['score']:.3f}"
        line = Text.assemble(f"{label}  {before:>{width}}", (f"[{word}]", "bold"), after)
        console.print(line, soft_wrap=True)


def result(rows: Sequence[dict[str, Any]], as_json: bool) -> None:
    """What a command found, on standard output."""
    from jaxemb.formats.predictions import json_text

    if as_json:
        sys.stdout.buffer.write(json_text(rows) + b"\n")
    elif rows and "start" in rows[0]:
        concordance(rows)
    else:
        records(rows)
