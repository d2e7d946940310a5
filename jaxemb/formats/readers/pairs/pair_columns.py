"""The names that tables of paired texts give their columns, and reading those cells."""

import itertools
import math
from collections.abc import Iterator, Sequence

from jaxemb.errors import InputError
from jaxemb.formats.decoding import display_name
from jaxemb.formats.reading import RecordOptions, read_records
from jaxemb.formats.records import Record, as_text, choose_column, find_column, quoted_list
from jaxemb.text.words import as_string

NamePairs = Sequence[tuple[str, str]]

SENTENCES = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
)
MATCHES = (
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "document"),
    ("query", "passage"),
)
GOOD_AND_BAD = (("sentence_good", "sentence_bad"), ("good", "bad"))
# The second names could be labels, or texts of one word, and so do not show a row to be a header.
_IN_A_HEADER = [first for first, _ in (*SENTENCES, *MATCHES, *GOOD_AND_BAD)]
_SECOND_NAMES = [second for _, second in (*SENTENCES, *MATCHES, *GOOD_AND_BAD)]
_SAMPLE_ROWS = 100


class PairTable:
    """The records of a file or a table. Its first few decide what the columns are."""

    def __init__(self, source: str, options: RecordOptions):
        self.source, self.options = source, options
        self._rest = read_records(source, options, _IN_A_HEADER, True, usual=_SECOND_NAMES)
        self.sample = list(itertools.islice(self._rest, _SAMPLE_ROWS))
        if not self.sample:
            raise InputError(f"{display_name(source)} holds no pairs.")
        self.names = list(self.sample[0].fields)
        self.where = self.sample[0].where

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain(self.sample, self._rest)

    def find(self, *usual: str, given: str | None = None) -> str | None:
        """The column that the user has named, or else the first with a usual name."""
        if given:
            return self.names[choose_column(self.names, given, self.where)]
        found = find_column(self.names, usual)
        return self.names[found[0]] if found else None

    def find_texts(self, usual: NamePairs) -> tuple[str, str] | None:
        for usual_first, usual_second in usual:
            first = self.find(usual_first, given=self.options.column)
            second = self.find(usual_second, given=self.options.pair_column)
            if first and second and first != second:
                return first, second
        return None

    def texts(self, usual: NamePairs) -> tuple[str, str]:
        found = self.find_texts(usual)
        if not found:
            raise InputError(
                f"{self.where}: which two of the columns {quoted_list(self.names)} hold the texts?"
                f" Call them {' and '.join(usual[0])}, or name them with --column and"
                " --pair-column (in Python or a config, data.column and data.pair_column)."
            )
        return found

    def no_label(self, what: str) -> InputError:
        return InputError(
            f"{self.where}: which of the columns {quoted_list(self.names)} holds {what}? Name it"
            " with --label-column (in Python or a config, data.label_column)."
        )


def text_in(record: Record, column: str) -> str:
    text = as_string(as_text(record.fields.get(column), record.where))
    if not text.strip():
        raise InputError(f"{record.where}: {column!r:.40} is empty. Fill it in, or remove the row.")
    return text


def as_number(cell: object) -> float | None:
    """With a decimal point or a decimal comma. None for anything but a finite number."""
    try:
        number = float(str(cell).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def number_in(record: Record, column: str) -> float:
    cell = record.fields.get(column)
    number = as_number(cell)
    if number is None:
        raise InputError(f"{record.where}: {column!r:.40} must be a number, not {cell!r:.40}.")
    return number
