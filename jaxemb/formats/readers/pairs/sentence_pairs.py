"""Pairs of whole texts: rated for similarity, matched, or grammatical and not."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxemb.errors import InputError
from jaxemb.formats.readers.pairs import pair_columns
from jaxemb.formats.readers.pairs.pair_columns import PairTable, as_number, number_in, text_in
from jaxemb.formats.records import Record, as_text
from jaxemb.text.words import as_string

_RATINGS = ("score", "relatedness_score", "similarity", "similarity_score", "rating")
_NEGATIVE = re.compile(r"(?i)(hard[ _-]?)?neg(ative|s?$|[\d _-])(?!.*(ids?|scores?)[\d _-]*$)")
_NEGATIVE_OR_ID = re.compile(rf"{_NEGATIVE.pattern}|(id|idx|index|)$")
_PHENOMENA = ("linguistics_term", "phenomenon", "category")


class RatedPair(NamedTuple):
    first: str
    second: str
    rating: float


class Match(NamedTuple):
    """A text, one that it should find, and any that it should not."""

    anchor: str
    positive: str
    negatives: tuple[str, ...] = ()


class MinimalPair(NamedTuple):
    good: str
    bad: str
    phenomenon: str


def rated_columns(table: PairTable) -> tuple[str, str, str] | None:
    """The two texts and the rating, if the table plainly has them."""

    def numbers(column: str) -> list[float | None]:
        return [as_number(record.fields.get(column)) for record in table.sample]

    def has_fractions(column: str) -> bool:
        """Whole numbers may be classes, which have no order."""
        return any(number and number % 1 for number in numbers(column))

    if table.names == ["1", "2", "3"] and not table.options.named:
        are_numbers = [None not in numbers(column) for column in table.names]
        is_rated = are_numbers == [False, False, True] and has_fractions("3")
        return ("1", "2", "3") if is_rated else None
    texts = table.find_texts(pair_columns.SENTENCES)
    rating = table.find(*_RATINGS, given=table.options.label_column)
    label = table.find("label")
    if not rating and label and has_fractions(label):
        rating = label
    return (*texts, rating) if texts and rating else None


def read_rated_pairs(table: PairTable) -> Iterator[RatedPair]:
    columns = rated_columns(table)
    if not columns:
        table.texts(pair_columns.SENTENCES)  # This reports it, if the texts are what is lacking.
        raise table.no_label("the rating")
    first, second, rating = columns
    for record in table:
        yield RatedPair(text_in(record, first), text_in(record, second), number_in(record, rating))


def read_matches(table: PairTable) -> Iterator[Match]:
    anchor, positive = table.texts([*pair_columns.MATCHES, *pair_columns.SENTENCES])
    label = table.find("label", *_RATINGS)
    if not table.find_texts(pair_columns.MATCHES):  # Nothing says that such sentences match.
        others = (name for name in table.names if name not in (anchor, positive))
        label = next((name for name in others if not _NEGATIVE_OR_ID.match(name.strip())), None)
    if label and not (table.options.column and table.options.pair_column):
        raise InputError(
            f"{table.where}: every row is taken for two texts that match, and the column"
            f" {label!r:.40} suggests that some do not. Keep just the rows that do. Then remove"
            " that column, or name the texts' with data.column and data.pair_column."
        )
    for record in table:
        yield Match(text_in(record, anchor), text_in(record, positive), _negatives(record))


def _negatives(record: Record) -> tuple[str, ...]:
    """Each of those columns holds a text, a list of texts, or nothing."""
    texts = []
    for name, cell in record.fields.items():
        if _NEGATIVE.match(name.strip()):
            cells = cell if isinstance(cell, list) else [cell]
            texts += [as_text(each, record.where) for each in cells]
    return tuple(filter(str.strip, map(as_string, texts)))


def read_minimal_pairs(table: PairTable) -> Iterator[MinimalPair]:
    good, bad = table.texts(pair_columns.GOOD_AND_BAD)
    group = table.find(*_PHENOMENA, given=table.options.label_column)
    for record in table:
        phenomenon = str(record.fields.get(group) or "") if group else ""
        yield MinimalPair(text_in(record, good), text_in(record, bad), phenomenon)
