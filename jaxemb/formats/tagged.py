"""Tagged sentences from CoNLL files: a column of tags, or a column of roles for each predicate."""

import re
from collections.abc import Iterator

from jaxemb.errors import InputError
from jaxemb.formats import conll
from jaxemb.formats.decoding import display_name, read_lines
from jaxemb.formats.records import RecordOptions
from jaxemb.formats.tables import Record, Row

_CONLLU_COLUMNS = {"lemma": "3", "upos": "4", "xpos": "5", "feats": "6", "deprel": "8"}
_CONLLU_PREDICATES = 10  # the index of the column that Universal Propositions adds first
_HEADER = re.compile(r"(word|token|form)s?( \w+)* (tag|label|ner|u?pos)s?", re.IGNORECASE)
_BRACKETS = re.compile(r"(?:\(([^()*]+))*\*(\)*)")


def read_tagged(
    source: str, options: RecordOptions, is_conllu: bool, predicates: bool
) -> Iterator[Record]:
    """Records with `words`, `tags`, and perhaps a `predicate`."""
    name, lines = display_name(source), read_lines(source, options.encoding)
    sentences = conll.conllu_sentences(lines, name) if is_conllu else conll.conll_sentences(lines)
    for rows in sentences:
        if rows[0][0] == 1 and _HEADER.fullmatch(" ".join(rows[0][1])) and not (rows := rows[1:]):
            continue
        column = "2" if is_conllu else options.column or ("4" if predicates else None)
        where = f"{name}, line {rows[0][0]}"
        places = [f"{name}, line {number}" for number, _ in rows]
        fields = {"words": conll.words_of(rows, column, name)}
        if predicates:
            for predicate, tags in (_head_roles if is_conllu else _span_roles)(rows, name):
                yield Record(where, {**fields, "tags": tags, "predicate": predicate}, places)
            continue
        width = max(len(cells) for _, cells in rows)
        if label := options.label_column or ("upos" if is_conllu else width > 1 and str(width)):
            number = _CONLLU_COLUMNS.get(label.lower(), label) if is_conllu else label
            fields["tags"] = conll.cells_of(rows, number, name)
        yield Record(where, fields, places)


def _head_roles(rows: list[Row], name: str) -> Iterator[tuple[int, list[str]]]:
    """Universal Propositions marks the head word of each argument: a span of one word."""
    senses = ["".join(cells[_CONLLU_PREDICATES:][:1]) for _, cells in rows]
    predicates = [index for index, sense in enumerate(senses) if sense not in ("", "_")]
    for column, predicate in enumerate(predicates, _CONLLU_PREDICATES + 2):
        roles = conll.cells_of(rows, str(column), name)
        yield predicate, ["O" if role in ("_", "V") else f"B-{role}" for role in roles]


def _span_roles(rows: list[Row], name: str) -> Iterator[tuple[int, list[str]]]:
    """CoNLL-2012 brackets each argument, and the predicate as V, which is not scored."""
    for column in range(1, len(rows[0][1]) + 1):
        cells = conll.cells_of(rows, str(column), name)
        predicate = next((index for index, cell in enumerate(cells) if "(V*" in cell), None)
        if predicate is None:
            continue
        tags, role = [], None
        for (number, _), cell in zip(rows, cells, strict=True):
            if not (found := _BRACKETS.fullmatch(cell)):
                raise InputError(f"{name}, line {number}: '{cell}' is not a role's bracket.")
            role = found[1] or role
            tags.append("O" if role in (None, "V") else f"{'B' if found[1] else 'I'}-{role}")
            role = None if found[2] else role
        yield predicate, tags
