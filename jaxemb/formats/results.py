"""Results that show themselves in a notebook: tables, which are lists of dicts, and figures."""

import html
import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import regex

from jaxemb.errors import needs_extra

if TYPE_CHECKING:  # Matplotlib is an extra.
    import matplotlib.figure

Figure: TypeAlias = "matplotlib.figure.Figure"

_SHOWN_ROWS = 50
_CONTEXT = 60  # characters on each side of a marked word
_FORBIDDEN = regex.compile(r"[\p{Cc}\p{Cs}\p{Noncharacter_Code_Point}]")


def visible(text: str) -> str:
    """With Python's escapes for what XML and HTML forbid, and spaces for tabs and line ends."""
    return _FORBIDDEN.sub(lambda c: " " if c[0] in "\t\n\r" else ascii(c[0])[1:-1], text)


def escaped(text: str) -> str:
    """Any text as well-formed HTML."""
    return html.escape(visible(text))


def concordance(row: dict[str, Any], width: int = _CONTEXT) -> tuple[str, str, str]:
    """What comes before a row's word, the word, and what comes after."""
    text, start, end = row["text"], row["start"], row["end"]
    before, after = text[:start], text[end:]
    return (
        f"…{before[1 - width :]}" if len(before) > width else before,
        text[start:end],
        f"{after[: width - 1]}…" if len(after) > width else after,
    )


def marked(row: dict[str, Any], width: int = _CONTEXT) -> str:
    before, word, after = map(escaped, concordance(row, width))
    return f"{before}<mark>{word}</mark>{after}"


def cell_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(cell_text, value))
    if isinstance(value, dict):
        entries = ", ".join(f"{key}: {cell_text(part)}" for key, part in value.items())
        return f"({entries})"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], total: int) -> str:
    """The cells are HTML already. The class keeps MathJax from reading dollars as formulas."""
    lines = ["".join(f'<td style="text-align:left">{cell}</td>' for cell in row) for row in rows]
    head = "".join(f'<th style="text-align:left">{escaped(name)}</th>' for name in header)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    more = f"<p>{len(lines):,} of {total:,} rows</p>" if len(lines) < total else ""
    return f'<table class="tex2jax_ignore mathjax_ignore"><tr>{head}</tr>{body}</table>{more}'


def data_frame(data: Any, **options: Any) -> Any:
    with needs_extra("analysis"):
        import pandas
    return pandas.DataFrame(data, **options)


class Row(dict[str, Any]):
    """A row that knows which row of the user's DataFrame it came from, even once it is moved."""

    origin: tuple[Any, int] | None = None
    """That DataFrame's index, and a position in it."""


class Table(list[dict[str, Any]]):
    """A list of rows, each a dict."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return type(self)(found) if isinstance(index, slice) else found

    def to_pandas(self) -> Any:
        """Results for a DataFrame or a Series have its index."""
        frame = data_frame(list(self))
        origins = [row.origin for row in self if isinstance(row, Row) and row.origin]
        if origins and len(origins) == len(self):
            indexes, positions = zip(*origins, strict=True)
            if all(index is indexes[0] for index in indexes):
                frame.index = indexes[0].take(list(positions))
        return frame

    def with_index(self, index: Any, line_column: str | None = "line") -> Self:
        """Tie the rows to those of a DataFrame: by their `line`, or else one to one."""
        if index is not None:
            for position, row in enumerate(self):
                tied = row if isinstance(row, Row) else Row(row)
                tied.origin = index, row.get(line_column, position) if line_column else position
                self[position] = tied
        return self

    def _repr_html_(self) -> str:
        names = list(self[0]) if self else []
        is_marked = {"text", "start", "end"} <= set(names)
        if is_marked:  # The mark in the text shows what these columns hold.
            names = [name for name in names if name not in ("start", "end", "word")]
        rows = ([_html_cell(row, name, is_marked) for name in names] for row in self[:_SHOWN_ROWS])
        return html_table(names, rows, len(self))


def _html_cell(row: dict[str, Any], name: str, is_marked: bool) -> str:
    return marked(row) if is_marked and name == "text" else escaped(cell_text(row.get(name, "")))


def as_png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def new_figure(width: float, height: float) -> Figure:
    """pyplot would keep the figure alive. Without pyplot, a notebook needs `_repr_png_`."""
    with needs_extra("analysis"):
        import matplotlib.figure

    class ShownFigure(matplotlib.figure.Figure):
        _repr_png_ = as_png

    return ShownFigure((width, height), dpi=110, layout="constrained")
