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

    grid = Table(*map(_cell, header), box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        grid.add_row(*map(_cell, row))
    for column in grid.columns:
        column.overflow = "fold"
    Console(markup=False, highlight=False, emoji=False).print(grid)


def records(rows: Sequence[Mapping[str, Any]]) -> None:
    table((list(row.values()) for row in rows), list(rows[0]) if rows else ())


def concordance(rows: Sequence[dict[str, Any]]) -> None:
    """Each use of a word on a line, with the words under one another."""
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    labels = [_label(row) for row in rows]
    margin = max(map(cell_len, labels), default=0) + 2
    width = max((console.width - margin - 20) // 2, 20)
    for label, row in zip(labels, rows, strict=True):
        before, word, after = map(_cell, results.concordance(row, width))
        gap = " " * max(margin + width - cell_len(label + before), 2)
        line = Text.assemble(label, gap, before, (f"[{word}]", "bold"), after)
        console.print(line, soft_wrap=True)


def _label(use: Mapping[str, Any]) -> str:
    label = f"sense {use['sense']}" if "sense" in use else f"{use['score']:.3f}"
    return f"{label}  {_cell(use['corpus'])}" if "corpus" in use else label


def print_json(value: object) -> None:
    from jaxemb.formats.writers.prediction_files import json_text

    sys.stdout.buffer.write(json_text(value) + b"\n")


def result(rows: Sequence[dict[str, Any]], as_json: bool) -> None:
    """What a command found, on standard output."""
    if as_json:
        print_json(rows)
    elif rows and "start" in rows[0]:
        concordance(rows)
    else:
        records(rows)
