"""Pairs of uses of a word, each labelled for whether its two have the same sense (WiC)."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxemb.errors import InputError
from jaxemb.formats.readers.pairs import pair_columns
from jaxemb.formats.readers.pairs.pair_columns import PairTable, number_in, text_in
from jaxemb.formats.reading import RecordOptions, read_records
from jaxemb.formats.records import Record
from jaxemb.storage.paths import locate
from jaxemb.text.phrases import find_phrase
from jaxemb.text.words import Span

_OFFSETS = ("start1", "end1", "start2", "end2")
_WORDS = ("word", "lemma", "target")
_LABELS = dict.fromkeys(("t", "true", "1", "1.0"), True)
_LABELS |= dict.fromkeys(("f", "false", "0", "0.0"), False)
_MCL_WIC_SUFFIX = re.compile(r"\.data(?=(\.\w+)?$)")


class WordUse(NamedTuple):
    text: str
    span: Span


class UsePair(NamedTuple):
    first: WordUse
    second: WordUse
    is_same_sense: bool


def holds_uses(table: PairTable) -> bool:
    has_targets = all(map(table.find, _OFFSETS)) or table.find(*_WORDS)
    return bool(has_targets and table.find_texts(pair_columns.SENTENCES))


def read_use_pairs(table: PairTable) -> Iterator[UsePair]:
    first, second = table.texts(pair_columns.SENTENCES)
    offsets = [name for name in map(table.find, _OFFSETS) if name]
    word = table.find(*_WORDS)
    if len(offsets) < len(_OFFSETS) and not word:
        raise InputError(
            f"{table.where}: where is the word in each sentence? Give its characters in the"
            f" columns {', '.join(_OFFSETS)}, or the word itself in a column 'word'."
        )
    label_of = _labels(table)
    for record in table:
        if len(offsets) == len(_OFFSETS):
            uses = (
                _at_offsets(record, first, *offsets[:2]),
                _at_offsets(record, second, *offsets[2:]),
            )
        else:
            uses = _found(record, first, str(word)), _found(record, second, str(word))
        yield UsePair(*uses, _is_true(label_of(record), record.where))


def _at_offsets(record: Record, column: str, start_column: str, end_column: str) -> WordUse:
    text = text_in(record, column)
    start, end = number_in(record, start_column), number_in(record, end_column)
    is_inside = 0 <= start < end <= len(text) and start.is_integer() and end.is_integer()
    word = text[int(start) : int(end)] if is_inside else ""
    if not word.strip():
        raise InputError(
            f"{record.where}: characters {start:g} to {end:g} hold no word of {column!r:.40}, which"
            f" has {len(text):,}. Offsets count characters from 0, and leave out the end."
        )
    return WordUse(text, (int(end) - len(word.lstrip()), int(start) + len(word.rstrip())))


def _found(record: Record, column: str, word_column: str) -> WordUse:
    text, word = text_in(record, column), text_in(record, word_column)
    spans = find_phrase(word, text)
    if len(spans) != 1:
        raise InputError(
            f"{record.where}: {column!r:.40} has {word!r:.40} {len(spans)} times, and not once."
            f" Give the word's characters in the columns {', '.join(_OFFSETS)}."
        )
    return WordUse(text, spans[0])


def _labels(table: PairTable) -> Callable[[Record], object]:
    """They are in a column or, as MCL-WiC has them, by id in a .gold file beside the .data."""
    column = table.find("label", "tag", given=table.options.label_column)
    if column:
        return lambda record: record.fields.get(column)
    gold_file, is_mcl_wic = _MCL_WIC_SUFFIX.subn(".gold", table.source)
    if not is_mcl_wic:
        raise table.no_label("whether the sense is the same")
    if not locate(gold_file).exists():
        raise InputError(f"{table.source} has no labels, and there is no {gold_file} beside it.")
    records = read_records(gold_file, RecordOptions(), ["id"], needs_columns=True)
    tags = {str(fields.get("id")): fields.get("tag") for _, fields, _ in records}
    return lambda record: tags.get(str(record.fields.get("id")))


def _is_true(label: object, where: str) -> bool:
    spelling = str(label).strip().casefold()
    if spelling not in _LABELS:
        raise InputError(
            f"{where}: the label must be T, true or 1 for the same sense, or F, false or 0 for"
            f" another, not {label!r:.40}."
        )
    return _LABELS[spelling]
