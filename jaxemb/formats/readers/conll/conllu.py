"""CoNLL-U, the format of Universal Dependencies and Universal Propositions, and CoNLL-U Plus."""

import re
from collections.abc import Iterator, Sequence

from jaxemb.errors import InputError
from jaxemb.formats.decoding import TextFile
from jaxemb.formats.readers.conll.sentences import blocks, cells_of, sentence_record, split_cells
from jaxemb.formats.readers.file_format import FileFormat, Request, Row
from jaxemb.formats.records import Record, is_column_number

_ID = re.compile(r"\d+([-.]\d+)?")
_STANDARD = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_DECLARATION = re.compile(r"\s*+#\s*+global\.columns\s*+=(.*)")
_NAMES_FOR_FORM = ("text", "sentence", "words", "tokens")  # as in tables that are read with it
_SENSE_COLUMN = 11  # Universal Propositions adds it, and then a column for each predicate.


def declares_columns(sample: Sequence[str]) -> bool:
    """A CoNLL-U Plus file begins with the names of its columns."""
    return any(map(_DECLARATION.match, sample))


def is_conllu(sample: Sequence[str]) -> bool:
    """Ten columns or more, with a word's number first, and its head's number seventh."""
    rows = [line.split("\t") for line in sample if line.strip() and not line.startswith("#")]
    return bool(rows) and all(
        len(cells) >= 10 and _ID.fullmatch(cells[0]) and re.fullmatch(r"\d+|_", cells[6])
        for cells in rows
    )


def _words(block: list[tuple[int, str]], declared: Sequence[str], name: str) -> Iterator[Row]:
    """Syntactic words: "can't" is its two parts, and empty nodes are not words."""
    columns = declared or _STANDARD
    for number, line in block:
        cells = split_cells(line.strip())
        is_hashtag = columns[0] != "id" and "\t" in line and len(cells) == len(columns)
        if line.lstrip().startswith("#") and not is_hashtag:
            continue
        if declared and len(cells) != len(declared):
            raise InputError(
                f"{name}, line {number}: {len(cells)} cell(s), but global.columns declares"
                f" {len(declared)}."
            )
        word_id = cells[columns.index("id")].strip() if "id" in columns else "1"
        if not _ID.fullmatch(word_id) or (len(cells) < 2 and not declared):
            raise InputError(
                f"{name}, line {number}: expected a word's number and then the word."
                " If the word comes first, use --format conll."
            )
        if word_id.isdecimal():
            yield Row(number, cells)


def _column(wanted: str, columns: Sequence[str], flag: str, name: str) -> int:
    """The number, from 1, of a column that is given by its number or its name."""
    if is_column_number(wanted):
        return int(wanted)
    if wanted.lower() in columns:
        return columns.index(wanted.lower()) + 1
    raise InputError(
        f"{name} has no column {wanted!r:.40}. Give {flag} a number from 1, or one of"
        f" {', '.join(columns[:20])}."
    )


def _head_roles(rows: list[Row], name: str) -> Iterator[dict[str, object]]:
    """Universal Propositions marks the head word of each argument: a span of one word."""
    senses = [cells[_SENSE_COLUMN - 1] if len(cells) >= _SENSE_COLUMN else "" for _, cells in rows]
    predicates = [index for index, sense in enumerate(senses) if sense not in ("", "_")]
    for column, predicate in enumerate(predicates, _SENSE_COLUMN + 1):
        roles = cells_of(rows, column, name)
        tags = ["O" if role in ("_", "V") else f"B-{role}" for role in roles]
        yield {"tags": tags, "predicate": predicate}


def read_conllu(file: TextFile, request: Request) -> Iterator[Record]:
    name = file.name
    declared: tuple[str, ...] = ()
    form = request.column if request.column and request.column not in _NAMES_FOR_FORM else "form"
    for block in blocks(file.lines(), name):
        # Files that were joined may each have a declaration of their own.
        for _, line in block:
            if declaration := _DECLARATION.match(line):
                declared = tuple(declaration[1].lower().split())
        columns = declared or _STANDARD
        rows = list(_words(block, declared, name))
        if not rows:
            continue
        sentence = sentence_record(rows, _column(form, columns, "--column", name), request, name)
        if request.predicates:
            if declared:
                raise InputError(
                    f"{name} is CoNLL-U Plus. Semantic roles are read from the layouts of"
                    " Universal Propositions 1.0 and CoNLL-2012."
                )
            for roles in _head_roles(rows, name):
                yield sentence._replace(fields=sentence.fields | roles)
            continue
        if request.tags and request.labelled:
            others = [column for column in columns if column not in ("id", "form")]
            tags = request.label_column or (others[0] if len(others) == 1 else "upos")
            column = _column(tags, columns, "--label-column", name)
            sentence.fields["tags"] = cells_of(rows, column, name)
        yield sentence


def _recognizes(sample: Sequence[str], request: Request) -> bool:
    """CoNLL-U Plus may have any of CoNLL's extensions, so the format `conll` recognizes it."""
    return request.tags and is_conllu(sample) and not declares_columns(sample)


CONLLU = FileFormat(
    "conllu", read_conllu, (".conllu", ".conllup", ".cupt"), _recognizes, is_table=False
)
