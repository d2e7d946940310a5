"""Results on the terminal. Users' text is escaped, so that it is never read as markup."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxemb.formats import results
from jaxemb.progress import plain_console

if TYPE_CHECKING:
    from jaxemb.formats.embeddings import Embedding

PREVIEW_TEXTS = 5
_PREVIEW_RECORDS = 20
_PREVIEW_WORDS = 30
_PREVIEW_NUMBERS = 6
_MORE = "There is more. Use -o FILE for all of it."


def _cell(value: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in results.cell_text(value))


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    from rich.table import Table

    grid = Table(*map(_cell, header), box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        grid.add_row(*map(_cell, row))
    for column in grid.columns:
        column.overflow = "fold"
    plain_console().print(grid)


def records(rows: Sequence[Mapping[str, Any]]) -> None:
    table((list(row.values()) for row in rows), list(rows[0]) if rows else ())


def confusion(matrix: Mapping[str, Mapping[str, int]]) -> None:
    """A matrix that is too wide for a terminal is shown as its commonest mistakes."""
    header = ["right \\ predicted", *matrix]
    if sum(max(len(name), 5) + 2 for name in header) <= plain_console().width:
        table(([truth, *row.values()] for truth, row in matrix.items()), header)
        return
    cells = ((truth, *cell) for truth, row in matrix.items() for cell in row.items())
    mistakes = [(truth, guess, count) for truth, guess, count in cells if count and guess != truth]
    mistakes.sort(key=lambda mistake: -mistake[2])
    table(mistakes[:_PREVIEW_RECORDS], ["right", "predicted", "count"])


def concordance(rows: Sequence[dict[str, Any]]) -> None:
    """Keyword in context: each use of a word on a line, with the words aligned."""
    from rich.cells import cell_len
    from rich.text import Text

    console = plain_console()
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
    elif rows and rows[0].keys() >= {"text", "start", "end"} and "bits" not in rows[0]:
        concordance(rows)
    else:
        records(rows)


def writer(output: str | None, as_json: bool) -> Callable[[list[dict[str, Any]]], None]:
    """To standard output, or to a file whose name is checked now, before the work."""
    from jaxemb.formats.writers.prediction_files import prediction_writer

    return prediction_writer(output) if output else functools.partial(result, as_json=as_json)


def preview_records(rows: Iterable[Mapping[str, Any]]) -> None:
    first = list(itertools.islice(rows, _PREVIEW_RECORDS + 1))
    records(first[:_PREVIEW_RECORDS])
    if len(first) > _PREVIEW_RECORDS:
        print(_MORE)


def preview_vectors(embeddings: Sequence["Embedding"]) -> None:
    from rich.table import Table

    console = plain_console()
    for each in embeddings[:PREVIEW_TEXTS]:
        console.print(f"line {each.line}: vectors of shape {each.vectors.shape}", style="bold")
        last_layer = each.vectors[-1] if each.vectors.ndim == 3 else each.vectors
        grid = Table.grid(padding=(0, 2), pad_edge=True)
        for word, vector in zip(each.words[:_PREVIEW_WORDS], last_layer, strict=False):
            label = word if word.isprintable() else ascii(word)
            numbers = " ".join(f"{x:6.2f}" for x in vector[:_PREVIEW_NUMBERS])
            grid.add_row(label[:24], f"{numbers} ...")
        if len(last_layer) > _PREVIEW_WORDS:
            grid.add_row("...")
        console.print(grid)
    if len(embeddings) > PREVIEW_TEXTS:
        console.print(_MORE)
