"""CoNLL's columns: a word a line with its tags, and a blank line after each sentence."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

from jaxemb.errors import InputError
from jaxemb.formats.decoding import TextFile
from jaxemb.formats.readers.conll.conllu import declares_columns, is_conllu, read_conllu
from jaxemb.formats.readers.conll.sentences import (
    blocks,
    cells_of,
    column_number,
    sentence_record,
    split_cells,
    split_lines,
)
from jaxemb.formats.readers.file_format import FileFormat, Request, Row, format_flag
from jaxemb.formats.readers.tables.headers import count_names
from jaxemb.formats.records import Record, is_column_number

# The lines that begin and end documents, and comments in CoNLL-U's form. They are never words.
_METADATA = re.compile(r"-DOCSTART-|# ?[\w.]++( \w++)? = |#(begin|end) document")
_HEADER = re.compile(
    r"(word|token|form)s?( \w+){0,20} (ner_)?(tag|label|ner|u?pos)s?", re.IGNORECASE
)
_SPAN_TAG = re.compile(r"O|[BIMESLU]-(?P<label>.+)")
_ROLE_BRACKET = re.compile(r"(?:\(([^()*]+))*\*(\)*)")
_CONLL_2012_WORD_COLUMN = 4
_MAX_SEEN_TAGS = 10_000


def _recognizes(sample: Sequence[str], request: Request) -> bool:
    """Such files go by all sorts of names. Their lines have as many cells as their neighbours."""
    if declares_columns(sample):
        return not request.documents
    first = next(filter(str.strip, sample), "")
    if not request.tags or not all(map(is_column_number, request.named)) or is_conllu(sample):
        return False
    if first.startswith("-DOCSTART-"):
        return True
    if not (request.labelled or request.predicates):
        return False
    lines = [line for line in sample if not line.startswith("#")]
    has_header = "\t" in first and count_names(first.split("\t"), request) > 1
    if has_header and not request.is_numbered and not any(map(_METADATA.match, sample)):
        return False  # a table, which may have one word per row too
    if "\t" in first and all(re.fullmatch('".+"', cell) for cell in first.split("\t")):
        return False  # a table with every cell in quotes
    for line in lines[:20]:
        cells_with_spaces = [cell for cell in line.split("\t") if " " in cell.strip()]
        if len(cells_with_spaces) > 1:
            return False  # a table whose rows each hold a whole sentence
    rows = [split_cells(line) for line in lines]
    widths = [len(cells) for cells in rows if cells]
    if 2 * widths.count(1) > len(widths):
        return False
    alike = [len(one) == len(other) for one, other in itertools.pairwise(rows) if one and other]
    return 2 * sum(alike) >= len(alike)


class _Columns:
    """What the first lines show of a file: how many columns it has, and what they hold."""

    def __init__(self, sample: Sequence[str], name: str):
        self.name = name
        sentences: list[list[Row]] = []
        for block in blocks(sample, name):
            lines = itertools.dropwhile(lambda line: line[1].startswith("#"), block)
            rows = split_lines((n, line) for n, line in lines if not _METADATA.match(line))
            rows = rows if sentences else _without_header(rows)
            if rows:
                sentences.append(rows)
        self.rows = [row for rows in sentences for row in rows]
        self.width = statistics.mode(len(row.cells) for row in self.rows) if self.rows else 0
        # The Penn Treebank tags "#" as itself.
        self.seen_tags = {"#", *(row.cells[-1].strip() for row in self.rows)}
        numbered = list(filter(_numbers_its_words, sentences))
        has_room = self.width > 2 or (self.width == 2 and len(self.rows) > len(sentences))
        self.is_numbered = has_room and 2 * len(numbered) > len(sentences)

    def is_comment(self, number: int, line: str, width: int, variant: str) -> bool:
        """A line that begins a sentence with "#" is a word if it has the cells and tag of one."""
        cells = split_cells(line)
        if variant or self.is_numbered:
            return variant != "no-comments"
        if len(cells) == 1:
            return False
        tag = cells[-1].strip()
        is_as_wide = not width or len(cells) == width
        if is_as_wide and (tag in self.seen_tags or _SPAN_TAG.fullmatch(tag)):
            return False
        if not is_as_wide or "=" in tag:
            return True
        if cells[0] != "#":  # a hashtag
            return False
        raise InputError(
            f"{self.name}, line {number}: is {line!r:.60} a comment, or the word '#'? Choose"
            f" with --format conll:no-comments or {format_flag('conll:comments')}."
        )

    def word_column(self, request: Request) -> int:
        if request.column:
            return column_number(request.column, self.name)
        if request.predicates:
            return _CONLL_2012_WORD_COLUMN
        if self.is_numbered and self.width > 4:
            raise InputError(
                f"{self.name}, line {self.rows[0].number}: the first column numbers the"
                " words. Use --format conllu, or choose the words with --column."
            )
        return 2 if self.is_numbered else 1

    def ends_with_inner_spans(self) -> bool:
        """GermEval numbers its words, and its last column has only the spans inside other spans."""
        if not self.is_numbered or self.width != 4:
            return False
        outer_labels, inner_labels = set(), set()
        for cells in (row.cells for row in self.rows if len(row.cells) == 4):
            outer = _SPAN_TAG.fullmatch(cells[2].strip())
            inner = _SPAN_TAG.fullmatch(cells[3].strip())
            if not (outer and inner) or (inner["label"] and not outer["label"]):
                return False
            outer_labels.add(outer["label"])
            inner_labels.add(inner["label"])
        # Entities also lie inside syntactic chunks, and there the last column is the one wanted.
        has_chunks = bool(outer_labels & {"NP", "VP", "PP"})
        return not (has_chunks and any(inner_labels))

    def holds_spans(self, column: int) -> bool:
        tags = {row.cells[column - 1].strip() for row in self.rows if len(row.cells) >= column}
        return tags > {"O"} and all(map(_SPAN_TAG.fullmatch, tags))

    def check_order(self, words: int, tags: int | None, request: Request) -> None:
        """Some data sets put the tags first, and some files have notes after them."""
        if self.holds_spans(self.width):
            return
        if not request.column and self.holds_spans(words):
            raise InputError(
                f"{self.name}: column {words} holds tags, where words were expected. Give the"
                " columns' numbers with --column and --label-column (in a config, data.column and"
                " data.label_column)."
            )
        if request.labelled and not (tags or request.predicates):
            between = range(words + 1, min(self.width, 20))
            if column := next(filter(self.holds_spans, between), None):
                raise InputError(
                    f"{self.name}: are the tags in column {column}, which holds spans, or in the"
                    f" last, {self.width}? Choose with --label-column (in a config,"
                    " data.label_column)."
                )


def _numbers_its_words(rows: Sequence[Row]) -> bool:
    first = 0 if rows[0].cells[0] == "0" else 1
    return all(row.cells[0] == str(position) for position, row in enumerate(rows, first))


def _without_header(rows: list[Row]) -> list[Row]:
    has_header = rows and _HEADER.fullmatch(" ".join(rows[0].cells))
    return rows[1:] if has_header else rows


def _sentences(file: TextFile, columns: _Columns, variant: str) -> Iterator[list[Row]]:
    """The rows of each sentence's words, without comments or a header."""
    is_first = True
    for block in blocks(file.lines(), file.name):
        lines = [(number, line) for number, line in block if not _METADATA.match(line)]
        maybe_comments = list(itertools.takewhile(lambda line: line[1].startswith("#"), lines))
        rows = split_lines(lines[len(maybe_comments) :])
        width = len(rows[0].cells) if rows else columns.width
        seen = columns.seen_tags
        seen.update(row.cells[-1] for row in rows if len(seen) < _MAX_SEEN_TAGS)
        words = [line for line in maybe_comments if not columns.is_comment(*line, width, variant)]
        rows = split_lines(words) + rows
        rows = _without_header(rows) if is_first else rows
        if rows:
            is_first = False
            _check_spaces(rows, dict(lines), columns)
            yield rows


def _check_spaces(rows: Sequence[Row], lines: dict[int, str], columns: _Columns) -> None:
    """Where spaces separate the cells, a word that holds one would lose its end."""
    # A file of semantic roles has a column for each predicate, and so a width for each sentence.
    is_fixed = len(rows) == 1 and columns.width in (1, 2, 3, 4)
    narrowest = min(len(row.cells) for row in rows)
    width = columns.width if is_fixed else max(narrowest, columns.width)
    for number, cells in rows:
        if len(cells) > width and "\t" not in lines[number]:
            raise InputError(
                f"{columns.name}, line {number}: {len(cells)} cells, where other lines have"
                f" {width}. If a word holds a space, separate the cells with tabs."
            )


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    """The words are the first column, after any that numbers them, and the tags are the last."""
    if declares_columns(file.sample):
        yield from read_conllu(file, request)
        return
    name = file.name
    columns = _Columns(file.sample, name)
    words = columns.word_column(request)
    tags = 3 if columns.ends_with_inner_spans() else None  # None is the last column
    if request.label_column:
        tags = column_number(request.label_column, name)
    columns.check_order(words, tags, request)
    for rows in _sentences(file, columns, request.variant):
        if columns.is_numbered and not request.column and not request.predicates:
            _check_numbers(rows, name)
        sentence = sentence_record(rows, words, request, name)
        if request.predicates:
            for roles in _span_roles(rows, name):
                yield sentence._replace(fields=sentence.fields | roles)
            continue
        if request.tags and request.labelled:
            last = max(len(row.cells) for row in rows)
            sentence.fields["tags"] = cells_of(rows, tags or max(last, words + 1), name)
        yield sentence


def _span_roles(rows: list[Row], name: str) -> Iterator[dict[str, object]]:
    """CoNLL-2012 brackets each argument, and the predicate as V, which is not scored."""
    for column in range(1, len(rows[0].cells) + 1):
        cells = cells_of(rows, column, name)
        predicate = next((index for index, cell in enumerate(cells) if "(V*" in cell), None)
        if predicate is None:
            continue
        tags, role = [], None
        for (number, _), cell in zip(rows, cells, strict=True):
            bracket = _ROLE_BRACKET.fullmatch(cell)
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
        yield {"tags": tags, "predicate": predicate}


def _check_numbers(rows: Sequence[Row], name: str) -> None:
    for number, cells in rows:
        if not cells[0].strip().isdecimal():
            raise InputError(
                f"{name}, line {number}: the first column numbers the words, but not here."
                " If it holds the words, use --column 1 (in a config, data.column=1)."
            )


CONLL = FileFormat(
    "conll",
    _read,
    (".conll", ".iob", ".bio", ".tsv"),
    _recognizes,
    is_table=False,
    variants=("comments", "no-comments"),
)
