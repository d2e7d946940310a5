"""What a file format is, and what a job asks of one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxemb.formats.decoding import OnBadRow, TextFile, refuse
from jaxemb.formats.records import Record, is_column_number


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a job wants from a file."""

    column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    header: Sequence[str] = ()
    """Names for the columns of a table that has no header."""
    known: Sequence[str] = ()
    """Names of columns. A row that has one of them is a header."""
    usual: Sequence[str] = ()
    """Names that could be words or labels too. A row that has two of them is a header."""
    examples: bool = False
    """Whether a task reads examples, and so needs every column. Otherwise only a text is wanted."""
    needs_columns: bool = False
    """Whether plain text will not do."""
    labelled: bool = False
    tags: bool = False
    """Whether each word has a label of its own. A table's empty rows then come as empty records."""
    predicates: bool = False
    """Whether the tags are semantic roles, with an example for each predicate."""
    documents: bool = False
    """Whether an example is a whole document, and not a line or a sentence."""
    choose: Callable[[list[str]], list[str]] = list
    """Picks the columns that are used, for a format that can leave the others unread."""
    on_bad: OnBadRow = refuse
    variant: str = ""
    """What follows a colon in `--format`."""

    @property
    def named(self) -> list[str]:
        return [name for name in (self.column, self.pair_column, self.label_column) if name]

    @property
    def is_numbered(self) -> bool:
        """Whether columns are given by their numbers, which means that there is no header."""
        return any(map(is_column_number, self.named))


@dataclass(frozen=True)
class FileFormat:
    """One way in which a file may hold texts."""

    name: str
    """For `--format`."""
    read: Callable[[TextFile, Request], Iterator[Record]]
    suffixes: tuple[str, ...] = ()
    recognizes: Callable[[Sequence[str], Request], bool] = lambda sample, request: False
    """Whether a file with these first lines has this format. Asked if its name does not say."""
    is_table: bool = True
    """Whether the file names its records' fields. If not, they are `text` and perhaps `label`.

    In a corpus, each record of a table is a document.
    """
    variants: Collection[str] | None = ()
    """What may follow `NAME:` in `--format`, to choose between readings. None allows anything."""


class Row(NamedTuple):
    number: int
    """The number of the line where the row starts."""
    cells: list[str]


def drop_empty_end(cells: list[str]) -> list[str]:
    """Remove the empty cells at the end of a row, in place."""
    while cells and not cells[-1]:
        cells.pop()
    return cells


def format_flag(name: str) -> str:
    return f"--format {name} (in a config, data.format={name})"
