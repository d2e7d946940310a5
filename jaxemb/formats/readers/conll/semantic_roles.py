"""Semantic roles in CoNLL files, which have a column of them for each predicate."""

import re
from collections.abc import Iterator

from jaxemb.errors import InputError
from jaxemb.formats.readers.conll.sentences import cells_of
from jaxemb.formats.readers.file_format import Row
from jaxemb.formats.records import Record

_SENSE_COLUMN = 11  # Universal Propositions adds it, and then a column for each predicate.
_BRACKETS = re.compile(r"(?:\(([^()*]+))*\*(\)*)")


def head_roles(rows: list[Row], name: str) -> Iterator[tuple[int, list[str]]]:
    """Universal Propositions marks the head word of each argument: a span of one word."""
    senses = [cells[_SENSE_COLUMN - 1] if len(cells) >= _SENSE_COLUMN else "" for _, cells in rows]
    predicates = [index for index, sense in enumerate(senses) if sense not in ("", "_")]
    for column, predicate in enumerate(predicates, _SENSE_COLUMN + 1):
        roles = cells_of(rows, column, name)
        yield predicate, ["O" if role in ("_", "V") else f"B-{role}" for role in roles]


def span_roles(rows: list[Row], name: str) -> Iterator[tuple[int, list[str]]]:
    """CoNLL-2012 brackets each argument, and the predicate as V, which is not scored."""
    for column in range(1, len(rows[0].cells) + 1):
        cells = cells_of(rows, column, name)
        predicate = next((index for index, cell in enumerate(cells) if "(V*" in cell), None)
        if predicate is None:
            continue
        tags, role = [], None
        for (number, _), cell in zip(rows, cells, strict=True):
            bracket = _BRACKETS.fullmatch(cell)
            if not bracket:
                raise InputError(f"{name}, line {number}: {cell!r:.40} is not a role's bracket.")
            opens, closes = bracket.groups()
            role = opens or role
            tags.append("O" if role in (None, "V") else f"{'B' if opens else 'I'}-{role}")
            if closes:
                role = None
        if role:
            raise InputError(
                f"{name}, line {rows[-1].number}: '({role:.20}*' in column {column} never closes."
            )
        yield predicate, tags


def with_roles(sentence: Record, roles: Iterator[tuple[int, list[str]]]) -> Iterator[Record]:
    """The sentence once for each of its predicates."""
    for predicate, tags in roles:
        yield sentence._replace(fields={**sentence.fields, "tags": tags, "predicate": predicate})
