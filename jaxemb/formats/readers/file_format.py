"""What a layout is, and what a job asks of one."""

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
    """Names of which one shows a row to be a header."""
    usual: Sequence[str] = ()
    """Names that could well be words or labels too, so that it takes two."""
    examples: bool = False
    """Whether a task reads, and so looks at every column. Otherwise only a text is wanted."""
    needs_columns: bool = False
    """Whether plain text will not do."""
    labelled: bool = False
    tags: bool = False
    """Whether each word has a label of its own. A table's empty rows then come as empty records."""
    predicates: bool = False
    documents: bool = False
    """Whether an example is a whole document, and not a line or a sentence."""
    choose: Callable[[list[str]], list[str]] = list
    """Picks the columns that are used, for a layout that can leave the others unread."""
    on_bad: OnBadRow = refuse
    variant: str = ""
    """What follows a colon in `--format`."""

    @property
    def named(self) -> list[str]:
        return [name for name in (self.column, self.pair_column, self.label_column) if name]

    @property
    def is_numbered(self) -> bool:
        """Whether columns are given by their places, which says that there is no header."""
        return any(map(is_column_number, self.named))


@dataclass(frozen=True)
class FileFormat:
    """One way in which a file may hold texts."""

    name: str
    """For `--format`."""
    read: Callable[[TextFile, Request], Iterator[Record]]
    suffixes: tuple[str, ...] = ()
    recognizes: Callable[[Sequence[str], Request], bool] = lambda sample, request: False
    """Whether a file that begins with these lines is its own. Asked if the name does not tell."""
    is_table: bool = True
    """Whether the file names its records' fields. If not, they are `text` and perhaps `label`.

    In a corpus, each record of a table is a document.
    """
    variants: Collection[str] | None = ()
    """What may follow its name and a colon, to settle a doubt. None allows anything."""


class Row(NamedTuple):
    number: int
    """Of the line where it starts."""
    cells: list[str]


def format_flag(name: str) -> str:
    return f"--format {name} (in a config, data.format={name})"
