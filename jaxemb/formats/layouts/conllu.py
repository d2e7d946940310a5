"""CoNLL-U, the layout of Universal Dependencies and Universal Propositions."""

import re
from collections.abc import Iterator, Sequence

from jaxemb.errors import InputError
from jaxemb.formats.decoding import TextFile
from jaxemb.formats.layouts.base import Layout, Request, Row
from jaxemb.formats.layouts.roles import head_roles, with_roles
from jaxemb.formats.layouts.sentences import Line, blocks, cells_of, sentence_record, split_cells
from jaxemb.formats.tables import Record, is_number

_ID = re.compile(r"\d+([-.]\d+)?")
_COLUMNS = {"lemma": 3, "upos": 4, "xpos": 5, "feats": 6, "deprel": 8}


def is_conllu(sample: Sequence[str]) -> bool:
    """Ten columns or more, with a word's number first, and its head's number seventh."""
    rows = [line.split("\t") for line in sample if line.strip() and not line.startswith("#")]
    return bool(rows) and all(
        len(cells) >= 10 and _ID.fullmatch(cells[0]) and re.fullmatch(r"\d+|_", cells[6])
        for cells in rows
    )


def _words(block: list[Line], name: str) -> Iterator[Row]:
    """Syntactic words: "can't" is its two parts, and empty nodes are not words."""
    for number, line in block:
        if line.lstrip().startswith("#"):
            continue
        cells = split_cells(line.strip())
        if len(cells) < 2 or not _ID.fullmatch(cells[0].strip()):
            raise InputError(
                f"{name}, line {number}: expected a word's number and then the word."
                " If the word comes first, use --format conll."
            )
        if cells[0].strip().isdecimal():
            yield Row(number, cells)


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    name, label = file.name, (request.label_column or "upos").lower()
    if request.tags and not (is_number(label) or label in _COLUMNS):
        listed = ", ".join(_COLUMNS)
        raise InputError(f"{name}: the tags' column must be a number from 1, or one of {listed}.")
    for block in blocks(file.lines(), name):
        if not (rows := list(_words(block, name))):
            continue
        sentence = sentence_record(rows, 2, request, name)
        if request.predicates:
            yield from with_roles(sentence, head_roles(rows, name))
            continue
        if request.tags and request.labelled:
            sentence.fields["tags"] = cells_of(rows, _COLUMNS.get(label) or int(label), name)
        yield sentence


CONLLU = Layout(
    "conllu",
    _read,
    (".conllu",),
    lambda sample, request: request.tags and is_conllu(sample),
    is_table=False,
)
