"""CoNLL's columns: a word a line with its tags, and a blank line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from jaxemb.errors import InputError
from jaxemb.formats.decoding import TextFile
from jaxemb.formats.readers.conll.conllu import declares_columns, is_conllu, read_conllu
from jaxemb.formats.readers.conll.semantic_roles import span_roles, with_roles
from jaxemb.formats.readers.conll.sentences import (
    Line,
    blocks,
    cells_of,
    sentence_record,
    split_cells,
)
from jaxemb.formats.readers.file_format import FileFormat, Request, Row, format_flag
from jaxemb.formats.readers.tables.headers import count_names
from jaxemb.formats.records import Record, is_column_number

# The marks of documents, and comments in CoNLL-U's form. No word's line looks like one.
_MARK = re.compile(r"-DOCSTART-|# ?[\w.]++( \w++)? = |#(begin|end) document")
_HEADER = re.compile(
    r"(word|token|form)s?( \w+){0,20} (ner_)?(tag|label|ner|u?pos)s?", re.IGNORECASE
)
_SPAN_TAG = re.compile(r"O|[BIMESLU]-(.+)")
_WORDS_IN_CONLL_2012 = 4


def _recognizes(sample: Sequence[str], request: Request) -> bool:
    """Such files go by all sorts of names. Their lines have as many cells as their neighbours."""
    if declares_columns(sample):
        return not request.documents
    first = next(filter(str.strip, sample), "")
    if not request.tags or not all(map(is_column_number, request.named)) or is_conllu(sample):
        return False
    if first.startswith("-DOCSTART-") or not (request.labelled or request.predicates):
        return first.startswith("-DOCSTART-")
    lines = [line for line in sample if not line.startswith("#")]
    has_header = "\t" in first and count_names(first.split("\t"), request) > 1
    if has_header and not request.is_numbered and not any(map(_MARK.match, sample)):
        return False  # a table, which may have a word a row too
    if "\t" in first and all(re.fullmatch('".+"', cell) for cell in first.split("\t")):
        return False  # a table with every cell in quotes
    if any(sum(" " in cell.strip() for cell in line.split("\t")) > 1 for line in lines[:20]):
        return False  # each row holds a whole sentence
    rows = [split_cells(line) for line in lines]
    if 2 * sum(len(cells) == 1 for cells in rows) > sum(map(bool, rows)):
        return False
    alike = [len(one) == len(other) for one, other in itertools.pairwise(rows) if one and other]
    return 2 * sum(alike) >= len(alike)


class _Habits:
    """What the first lines show of a file: how wide it is, and what its columns hold."""

    def __init__(self, sample: Sequence[str], name: str):
        self.name, self.last_cells = name, {"#"}  # the Penn Treebank tags "#" as itself
        self.sentences: list[list[Row]] = []
        for block in blocks(sample, name):
            lines = itertools.dropwhile(lambda line: line[1].startswith("#"), block)
            rows = [Row(n, split_cells(line)) for n, line in lines if not _MARK.match(line)]
            rows = rows if self.sentences else _without_header(rows)
            if rows:
                self.sentences.append(rows)
        cells = [row.cells for rows in self.sentences for row in rows]
        self.last_cells.update(row[-1].strip() for row in cells)
        self.width = max(widths := Counter(map(len, cells)), key=widths.__getitem__, default=0)
        counted = sum(map(_counts_words, self.sentences))
        could_count = self.width > 2 or (self.width == 2 and len(cells) > len(self.sentences))
        self.is_numbered = could_count and 2 * counted > len(self.sentences)

    def is_comment(self, line: Line, width: int, variant: str) -> bool:
        """A line that begins a sentence with "#" is a word if it has the cells and tag of one."""
        cells = split_cells(line[1])
        if variant or self.is_numbered:
            return variant != "no-comments"
        if len(cells) == 1:
            return False
        tag, is_as_wide = cells[-1].strip(), len(cells) == (width or len(cells))
        if is_as_wide and (tag in self.last_cells or _SPAN_TAG.fullmatch(tag)):
            return False
        if not is_as_wide or "=" in tag:
            return True
        if cells[0] != "#":  # a hashtag
            return False
        raise InputError(
            f"{self.name}, line {line[0]}: is {line[1]!r:.60} a comment, or the word '#'? Choose"
            f" with --format conll:no-comments or {format_flag('conll:comments')}."
        )

    def word_column(self, request: Request) -> int:
        if request.column or request.predicates:
            return self.number_of(request.column or str(_WORDS_IN_CONLL_2012))
        if self.is_numbered and self.width > 4:
            raise InputError(
                f"{self.name}, line {self.sentences[0][0].number}: the first column numbers the"
                " words. Use --format conllu, or choose the words with --column."
            )
        return 2 if self.is_numbered else 1

    def tag_column(self, request: Request) -> int | None:
        """None for the last one."""
        if request.label_column:
            return self.number_of(request.label_column)
        return 3 if self.ends_with_inner_spans() else None

    def ends_with_inner_spans(self) -> bool:
        """GermEval numbers its words, and its last column has only the spans inside other spans."""
        if not self.is_numbered or self.width != 4:
            return False
        rows = [row.cells for rows in self.sentences for row in rows if len(row.cells) == 4]
        tags = [[_SPAN_TAG.fullmatch(cell.strip()) for cell in cells[2:]] for cells in rows]
        pairs = [(outer[1], inner[1]) for outer, inner in tags if outer and inner]
        outer_labels, inner_labels = ({pair[i] for pair in pairs} - {None} for i in (0, 1))
        is_nested = all(outer for outer, inner in pairs if inner)
        # Entities also lie inside the chunks of a column before them, but those are of other kinds.
        are_akin = not inner_labels or not outer_labels & {"NP", "VP", "PP"}
        return len(pairs) == len(rows) and is_nested and are_akin

    def holds_spans(self, column: int) -> bool:
        rows = (row.cells for rows in self.sentences for row in rows if len(row.cells) >= column)
        cells = {cells[column - 1].strip() for cells in rows}
        return cells > {"O"} and all(map(_SPAN_TAG.fullmatch, cells))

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
            for column in filter(self.holds_spans, range(words + 1, min(self.width, 20))):
                raise InputError(
                    f"{self.name}: are the tags in column {column}, which holds spans, or in the"
                    f" last, {self.width}? Choose with --label-column (in a config,"
                    " data.label_column)."
                )

    def number_of(self, column: str) -> int:
        if not is_column_number(column):
            raise InputError(f"{self.name}: CoNLL columns have no names. Give a number, from 1.")
        return int(column)


def _counts_words(rows: Sequence[Row]) -> bool:
    first = 0 if rows[0].cells[0] == "0" else 1
    return all(row.cells[0] == str(place) for place, row in enumerate(rows, first))


def _without_header(rows: list[Row]) -> list[Row]:
    has_header = rows and _HEADER.fullmatch(" ".join(rows[0].cells))
    return rows[1:] if has_header else rows


def _sentences(file: TextFile, habits: _Habits, variant: str) -> Iterator[list[Row]]:
    is_first = True
    for block in blocks(file.lines(), file.name):
        lines = [line for line in block if not _MARK.match(line[1])]
        hashes = len(list(itertools.takewhile(lambda line: line[1].startswith("#"), lines)))
        rows = [Row(number, split_cells(line)) for number, line in lines[hashes:]]
        width = len(rows[0].cells) if rows else habits.width
        habits.last_cells.update(row.cells[-1] for row in rows if len(habits.last_cells) < 10_000)
        words = [line for line in lines[:hashes] if not habits.is_comment(line, width, variant)]
        rows = [Row(number, split_cells(line)) for number, line in words] + rows
        rows = _without_header(rows) if is_first else rows
        if rows:
            is_first = False
            _check_spaces(rows, dict(lines), habits)
            yield rows


def _check_spaces(rows: Sequence[Row], lines: dict[int, str], habits: _Habits) -> None:
    """Where spaces part the cells, a word that holds one would lose its end."""
    # A file of semantic roles has a column for each predicate, and so a width for each sentence.
    is_fixed = len(rows) == 1 and habits.width in (1, 2, 3, 4)
    narrowest = min(len(row.cells) for row in rows)
    width = habits.width if is_fixed else max(narrowest, habits.width)
    for number, cells in rows:
        if len(cells) > width and "\t" not in lines[number]:
            raise InputError(
                f"{habits.name}, line {number}: {len(cells)} cells, where other lines have {width}."
                " If a word holds a space, part the cells with tabs."
            )


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    """The words are the first column, after any that numbers them, and the tags are the last."""
    if declares_columns(file.sample):
        yield from read_conllu(file, request)
        return
    name, habits = file.name, _Habits(file.sample, file.name)
    words, tags = habits.word_column(request), habits.tag_column(request)
    habits.check_order(words, tags, request)
    for rows in _sentences(file, habits, request.variant):
        if habits.is_numbered and not request.column and not request.predicates:
            _check_numbers(rows, name)
        sentence = sentence_record(rows, words, request, name)
        if request.predicates:
            yield from with_roles(sentence, span_roles(rows, name))
            continue
        last = max(len(row.cells) for row in rows)
        if request.tags and request.labelled:
            sentence.fields["tags"] = cells_of(rows, tags or max(last, words + 1), name)
        yield sentence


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
