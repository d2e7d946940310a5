"""JSON Lines, one JSON array, or a file in SQuAD's layout."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxemb.errors import InputError
from jaxemb.formats.decoding import (
    MAX_LINE_CHARACTERS,
    MAX_WHOLE_BYTES,
    TextFile,
    parse_json,
    parse_json_object,
    read_lines,
)
from jaxemb.formats.layouts.base import Layout, Request
from jaxemb.formats.tables import Record, each_row

_OBJECT_START = re.compile(r'\s*+(\[\s*+)?\{\s*+"(?:[^"\\\n]|\\.)*+"\s*+:')


def _claims(sample: Sequence[str], request: Request) -> bool:
    if not _OBJECT_START.match("\n".join(sample)):
        return False
    lines = [line.strip() for line in sample if line.strip()]
    objects = sum(line.startswith("{") and line.endswith("}") for line in lines)
    return request.needs_columns or 2 * objects > len(lines)


def _is_one_value(sample: Sequence[str]) -> bool:
    """It is, if its first line opens an array, or an object that goes on below or holds SQuAD."""
    first = next(filter(str.strip, sample), "[")
    if first.lstrip().startswith("["):
        return True
    if len(first) > MAX_LINE_CHARACTERS:
        return '"paragraphs"' in first
    return first.rstrip().endswith(("{", "[", ","))


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    if _is_one_value(file.sample):
        text = file.whole(" Save it as JSON Lines, an object a line.")
        if text and not text.isspace():
            yield from _records_of(parse_json(text, file.name), file.name, file.name)
        return

    def parse(entry: tuple[int, str]) -> Iterable[Record]:
        where = f"{file.name}, line {entry[0]}"
        return _records_of(parse_json_object(entry[1], where), where, file.name)

    lines = (entry for entry in enumerate(file.lines(request.on_bad), 1) if entry[1].strip())
    for records in each_row(parse, lines, request.on_bad):
        yield from records


def _records_of(value: Any, where: str, name: str) -> Iterable[Record]:
    if isinstance(value, list):
        return (
            Record(f"{name}, item {number}", item if isinstance(item, dict) else {"text": item})
            for number, item in enumerate(value, 1)
        )
    match value:
        case {"data": [{"paragraphs": _}, *_] as articles}:
            return _questions(articles, name)
        case dict():
            return [Record(where, value)]
    raise InputError(f"{name}: expected JSON Lines, an array of objects, or SQuAD's layout.")


def _questions(articles: list[Any], name: str) -> Iterator[Record]:
    try:
        for article in articles:
            for paragraph in article["paragraphs"]:
                shared = {"context": paragraph["context"], "title": article.get("title")}
                for asked in paragraph["qas"]:
                    yield Record(f"{name}, question {asked['id']}", {**asked, **shared})
    except (KeyError, TypeError):
        raise InputError(
            f"{name}: in SQuAD's layout, an article has 'paragraphs', a paragraph has 'context'"
            " and 'qas', and a question has an 'id'."
        ) from None


def _read_stored_table(file: TextFile, request: Request) -> Iterator[Record]:
    """Rows count from 0, as in the user's table. One may be long, since it may hold vectors."""
    for number, line in enumerate(read_lines(file.path, "utf-8", MAX_WHOLE_BYTES)):
        where = f"{file.name}, row {number}"
        yield Record(where, parse_json_object(line, where))


JSON = Layout("jsonl", _read, (".jsonl", ".ndjson", ".json"), _claims)
IN_MEMORY = Layout("memory", _read_stored_table)
"""The file in which `formats.memory` hands on a DataFrame or the like."""
