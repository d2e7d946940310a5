"""JSON Lines, one JSON array, or a file in SQuAD's layout."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxemb.errors import InputError, first_line
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS, TextFile, parse_json_object, take_until
from jaxemb.formats.readers.file_format import FileFormat, Request
from jaxemb.formats.records import USUAL_COLUMNS, Record

_OBJECT_START = re.compile(r'\s*+(\[\s*+)?\{\s*+"(?:[^"\\\n]|\\.)*+"\s*+:')
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


def _recognizes(sample: Sequence[str], request: Request) -> bool:
    if not _OBJECT_START.match("\n".join(sample)):
        return False
    lines = [line.strip() for line in sample if line.strip()]
    objects = sum(line.startswith("{") and line.endswith("}") for line in lines)
    return request.needs_columns or 2 * objects > len(lines)


def _is_one_object(first: str) -> bool:
    """Whether a file with this first line is one object: SQuAD, or one that spans lines."""
    if len(first) > MAX_LINE_CHARACTERS:
        return '"paragraphs"' in first
    return first.rstrip().endswith(("{", "[", ","))


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    first = next(filter(str.strip, file.sample), "")
    if first.lstrip().startswith("["):
        yield from _read_array(file)
    elif _is_one_object(first):
        text = file.whole(" Save it as JSON Lines, an object a line.")
        value = parse_json_object(text, file.name)
        _check_not_columns(value, request, file.name)
        yield from _records_of(value, file.name, file.name)
    else:
        yield from _read_lines(file, request)


def _read_lines(file: TextFile, request: Request) -> Iterator[Record]:
    has_one_line = len(list(filter(str.strip, file.sample))) == 1
    for number, line in enumerate(file.lines(request.on_bad), 1):
        if not line.strip():
            continue
        where = f"{file.name}, line {number}"
        try:
            value = parse_json_object(line, where)
            if has_one_line and number <= len(file.sample):
                _check_not_columns(value, request, where)
        except InputError as error:
            request.on_bad(error)
        else:
            yield from _records_of(value, where, file.name)


def _check_not_columns(value: dict[str, Any], request: Request, where: str) -> None:
    """A file of one object may be a dict of columns, whose texts would be taken for words."""
    for name in [request.column] if request.column else USUAL_COLUMNS:
        items = value[name] if isinstance(value.get(name), list) else []
        phrases = sum(isinstance(item, str) and " " in item.strip() for item in items)
        if 2 * phrases > len(items):
            raise InputError(
                f"{where}: is {name!r:.40} a column of texts, or the words of one? Write an object"
                " for each text, or for one list of words put this object in an array."
            )


class _Window:
    """The next characters of a file: enough to hold the longest item of an array."""

    def __init__(self, file: TextFile):
        self._blocks = file.blocks()
        self._text = ""
        self._position = 0
        self._decoder = json.JSONDecoder()
        self.holds_the_end = False

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end of the file."""
        while True:
            token = _NOT_SPACE.search(self._text, self._position)
            self._position = token.start() if token else len(self._text)
            if self.holds_the_end or len(self._text) - self._position > MAX_LINE_CHARACTERS:
                return token[0] if token else ""
            size = MAX_LINE_CHARACTERS * 6 // 5  # with room to spare, so that refills are few
            rest = itertools.chain([self._text[self._position :]], self._blocks)
            self._text = "".join(take_until(rest, len, size))
            self._position = 0
            self.holds_the_end = len(self._text) < size

    def skip(self, mark: str) -> bool:
        """Move past the next character, if it is `mark`."""
        is_next = self.peek() == mark
        if is_next:
            self._position += 1
        return is_next

    def value(self) -> Any:
        self.peek()
        value, self._position = self._decoder.raw_decode(self._text, self._position)
        return value


def _read_array(file: TextFile) -> Iterator[Record]:
    """A record for each item, without holding the whole array in memory.

    ijson will not do: it turns half of an emoji into "?", and refuses the NaN that pandas writes.
    """
    window = _Window(file)
    window.skip("[")
    number = 0
    while not window.skip("]"):
        number += 1
        where = f"{file.name}, item {number}"
        if number > 1 and not window.skip(","):
            raise InputError(f"{where}: not valid JSON: expected ',' or ']'. Is it cut short?")
        try:
            item = window.value()
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
            limit = f", or longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
            raise InputError(
                f"{where}: not valid JSON ({reason}){'' if window.holds_the_end else limit}."
            ) from None
        yield Record(where, item if isinstance(item, dict) else {"text": item})
    if window.peek():
        raise InputError(
            f"{file.name}: more follows the array that it begins with. In JSON Lines each line is"
            ' an object, such as {"text": ...}.'
        )


def _records_of(value: dict[str, Any], where: str, name: str) -> Iterable[Record]:
    match value:
        case {"data": [{"paragraphs": _}, *_] as articles}:
            return _questions(articles, name)
    return [Record(where, value)]


def _questions(articles: list[Any], name: str) -> Iterator[Record]:
    try:
        for article in articles:
            for paragraph in article["paragraphs"]:
                shared = {"context": paragraph["context"], "title": article.get("title")}
                for question in paragraph["qas"]:
                    yield Record(f"{name}, question {question['id']}", {**question, **shared})
    except (KeyError, TypeError):
        raise InputError(
            f"{name}: in SQuAD's layout, an article has 'paragraphs', a paragraph has 'context'"
            " and 'qas', and a question has an 'id'."
        ) from None


JSON = FileFormat("jsonl", _read, (".jsonl", ".ndjson", ".json"), _recognizes)
