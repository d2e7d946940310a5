"""CoNLL-2012's documents, whose last column brackets the mentions of each entity: `(3|(7)`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jaxemb.errors import InputError
from jaxemb.formats.decoding import TextFile
from jaxemb.formats.readers.conll.sentences import (
    Line,
    cells_of,
    check_document_length,
    column_number,
    split_cells,
    split_lines,
)
from jaxemb.formats.readers.file_format import FileFormat, Request
from jaxemb.formats.records import Record

_BEGIN = re.compile(r"\s*+# ?begin document\b(.*)", re.IGNORECASE)
_END = re.compile(r"\s*+# ?end document\b", re.IGNORECASE)
_TITLE = re.compile(r"\((.*)\);?(?: ?part (\d++))?")
_BRACKET = re.compile(r"(\(?)(\d++)(\)?)")
_BRACKETS = re.compile(r"(?:(?:\(\d++\)?+|\d++\))\|?+)++")
_PART_OF_BRACKET = re.compile(r"\(\d|\d\)")
_NO_MENTION = ("", "-", "_")
_ESCAPES = {
    **{"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"},
    **{"/.": ".", "/?": "?", "/-": "-"},  # the ends of sentences in transcribed speech
}


def _recognizes(sample: Sequence[str], request: Request) -> bool:
    """It also takes a file that lacks its '#begin document' lines, so that the error can say so."""
    if not request.documents:
        return False
    lasts = (line.split()[-1] for line in sample if line.strip())
    has_mentions = request.labelled and any(map(_BRACKETS.fullmatch, lasts))
    return has_mentions or any(map(_BEGIN.match, sample))


def _documents(file: TextFile) -> Iterator[tuple[Line, list[list[Line]]]]:
    """Each document's heading with its line's number, and the lines of each of its sentences."""
    heading: Line | None = None
    for number, line in enumerate(file.lines(), 1):
        where = f"{file.name}, line {number}"
        if begin := _BEGIN.match(line):
            if heading:
                raise InputError(
                    f"{where}: a document begins inside that of line {heading[0]}."
                    " Put '#end document' before it."
                )
            heading = (number, begin[1].strip())
            opening = where
            words = characters = 0
            sentences: list[list[Line]] = [[]]
        elif not heading:
            if line.strip() and (_END.match(line) or not line.startswith("#")):
                raise InputError(
                    f"{where}: this line is in no document. Put '#begin document (NAME); part 0'"
                    " before each, and '#end document' after it."
                )
        elif _END.match(line):
            yield heading, list(filter(None, sentences))
            heading = None
        elif line.strip():
            sentences[-1].append((number, line))
            words += 1
            characters += len(line)
            check_document_length(words, opening, characters)
        elif sentences[-1]:
            sentences.append([])
    if heading:
        raise InputError(
            f"{file.name}, line {heading[0]}: the document that begins here has no"
            " '#end document'. Was the file cut short?"
        )


def _without_comments(sentence: Sequence[Line]) -> list[Line]:
    return [(number, line) for number, line in sentence if not line.startswith("#")]


def _word_column(lines: Sequence[Line], request: Request, name: str) -> int:
    """The fourth, after the document, the part and the word's number. Of two, the first."""
    if request.label_column:
        column_number(request.label_column, name)  # refuses a name
    if request.column:
        return column_number(request.column, name)
    number, line = (_without_comments(lines) or lines)[0]
    cells = split_cells(line)
    if len(cells) >= 4 and cells[2].strip().isdecimal():
        return 4
    if len(cells) <= 2:
        return 1
    raise InputError(
        f"{name}, line {number}: these are not CoNLL-2012's columns, in which the third numbers the"
        " words. Give the words' column with --column (in a config, data.column)."
    )


def _mention_cell(line: Line, words: int, request: Request, name: str) -> str:
    """The last cell, or "" if it marks no mention. LitBank's is then empty, after a tab."""
    number, text = line
    cells = split_cells(text)
    column = int(request.label_column or max(len(cells), words + 1))
    if column > len(cells) + 1 and request.label_column:
        raise InputError(f"{name}, line {number}: there is no column {column}.")
    cell = cells[column - 1].strip() if column <= len(cells) else ""
    if _BRACKETS.fullmatch(cell):
        return cell
    ends_empty = not request.label_column and text.endswith("\t")
    if _PART_OF_BRACKET.search(cell) or not (ends_empty or cell in _NO_MENTION):
        raise InputError(
            f"{name}, line {number}: expected mentions such as (3, 3), (3)|(7 or -, and found"
            f" {cell!r:.40}. If they are in another column, give its number with --label-column"
            " (in a config, data.label_column)."
        )
    return ""


def _clusters(cells: Sequence[Line], name: str) -> list[list[list[int]]]:
    """Each entity's mentions, as their first and last words in the document, from 0."""
    mentions: dict[str, list[list[int]]] = {}
    unclosed: dict[str, list[int]] = defaultdict(list)
    for word, (number, cell) in enumerate(cells):
        for opens, entity, closes in _BRACKET.findall(cell):
            if opens:
                mentions.setdefault(entity, [])
                unclosed[entity].append(word)
            if closes and not unclosed[entity]:
                raise InputError(
                    f"{name}, line {number}: '{entity:.20})' closes a mention that is not open."
                    f" Put '({entity:.20}' on its first word."
                )
            if closes:
                mentions[entity].append([unclosed[entity].pop(), word])
    still_open = [(words[0], entity) for entity, words in unclosed.items() if words]
    if still_open:
        word, entity = min(still_open)
        raise InputError(
            f"{name}, line {cells[word][0]}: '({entity:.20}' opens a mention that is never closed."
            f" Put '{entity:.20})' on its last word."
        )
    return list(mentions.values())


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    """A record for each document. A job that wants no documents gets one for each sentence."""
    name = file.name
    for (number, heading), sentences in _documents(file):
        column = _word_column(sentences[0], request, name) if sentences else 1
        if column > 1:  # In the first column, "#" could be a word.
            sentences = list(filter(None, map(_without_comments, sentences)))
        written = [cells_of(split_lines(sentence), column, name) for sentence in sentences]
        words = [[_ESCAPES.get(word, word) for word in sentence] for sentence in written]
        if not request.documents:
            for sentence, text in zip(sentences, words, strict=True):
                first_number, _ = sentence[0]
                yield Record(f"{name}, line {first_number}", {"text": text})
            continue
        found = _TITLE.match(heading)
        title, part = found.groups() if found else (heading, None)
        document_id = title if part is None else f"{title}_{int(part[:9])}"
        fields: dict[str, object] = {"id": document_id, "title": title, "sentences": words}
        if request.labelled:
            lines = (line for sentence in sentences for line in sentence)
            cells = [(line[0], _mention_cell(line, column, request, name)) for line in lines]
            fields["clusters"] = _clusters(cells, name)
        yield Record(f"{name}, line {number}", fields)


CONLL_2012 = FileFormat("conll2012", _read, (".conll",), _recognizes, is_table=False)
