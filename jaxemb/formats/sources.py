"""From what a user names (files, folders, globs, data sets) to the texts in it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import Any

from pydantic import field_validator

from jaxemb.config import Config
from jaxemb.errors import InputError, suggestion
from jaxemb.formats.decoding import STDIN, OnBadRow, TextFile, display_name, reading, refuse
from jaxemb.formats.fields import (
    USUAL_COLUMNS,
    Record,
    choose_column,
    each_row,
    find_column,
    text_of,
)
from jaxemb.formats.memory import MemorySource, check_still_there
from jaxemb.formats.readers import choose_layout, named_layout, tfds
from jaxemb.formats.readers.layout import Layout, Request
from jaxemb.formats.readers.tfds_building import INFO
from jaxemb.formats.values import Words
from jaxemb.storage.listing import Entry, list_folder, matching
from jaxemb.storage.paths import Name, absolute, filesystem, is_remote, locate

_DATA_SET = Layout("tfds", lambda file, request: tfds.tfds_records(file.path, request.choose))
_IN_MEMORY = Layout("memory", lambda file, request: iter(()))
_SECOND_TEXT = "text_pair"


class ReadOptions(Config):
    """How to read texts from files."""

    format: str | None = None
    """A layout's name. By default, each file's extension decides."""
    column: str | None = None
    encoding: str | None = None
    pretokenized: bool = False
    """Words are what white space separates."""

    @field_validator("format")
    @classmethod
    def _check_format(cls, name: str | None) -> str | None:
        if name is not None:
            named_layout(name)
        return name


def find_sources(names: Iterable[Name]) -> list[str]:
    """Expand folders and globs, in a fixed order. A name that leads to nothing is an error."""
    sources: list[str] = []
    for given in names:
        if isinstance(given, MemorySource):
            sources.append(given)
            continue
        name = os.path.expanduser(given)  # noqa: PTH111  (keeps gs://)
        check_still_there(name)
        sources += [name] if name == STDIN or name.startswith(tfds.PREFIX) else _expand(name)
    return sources


def _expand(name: str) -> list[str]:
    found: dict[PurePath, str] = {}  # by path, since a glob may match a file and also its folder
    with reading(name):
        for source in _sources_among(matching(name)):
            found.setdefault(PurePath(source), source)
    if not found:
        raise _nothing_at(name)
    return list(found.values())


def _sources_among(entries: Iterable[Entry]) -> Iterator[str]:
    """A folder stands for everything in it, unless it is a TensorFlow data set."""
    for name, is_folder in entries:
        inside = list_folder(name) if is_folder else []
        if not is_folder or any(PurePath(entry.name).name == INFO for entry in inside):
            yield name
        else:
            yield from _sources_among(entry for entry in inside if not _is_hidden(entry.name))


def _is_hidden(name: str) -> bool:
    """Dots and underscores start the files that other tools leave: .DS_Store, _SUCCESS."""
    return PurePath(name).name.startswith((".", "_"))


def _nothing_at(name: str) -> InputError:
    if len(name.split()) > 2 and not PurePath(name).suffix.removeprefix(".").isalnum():
        return InputError(
            f"No such file: {name!r:.80}. Here a string names a file. Give texts as a table,"
            " such as [{'text': ...}]."
        )
    path = locate(name)
    if name and path.is_dir():
        return InputError(f"The folder {name} has no files.")
    beside = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
    return InputError(f"No such file: {name}.{suggestion(name, beside)}")


def can_reread(source: str) -> bool:
    """False for standard input and other pipes."""
    if isinstance(source, MemorySource):
        return True
    return source != STDIN and not (Path(source).is_fifo() or Path(source).is_char_device())


def divide(source: str) -> list[str]:
    """Sources that hold the same texts, under names that work from any current folder."""
    # Asking about each file in a bucket is slow, so there only tfds:gs://... is divided.
    if is_remote(source) or isinstance(source, MemorySource):
        return [source]
    return tfds.divide(source) if _is_data_set(source) else [str(absolute(source))]


def describe(sources: Iterable[str]) -> list[list[Any]]:
    """Each one's name, size and time of last change: enough to notice a different file."""
    with ThreadPoolExecutor(32) as pool:  # in a bucket, each takes a few requests
        return list(pool.map(_describe, sources))


def _describe(source: str) -> list[Any]:
    if isinstance(source, MemorySource):
        return [f"{source.description}.jsonl", source.size, str(source)]
    name = PurePath(source).name
    with reading(source):
        if _is_data_set(source):
            return [name, None, None]
        if not is_remote(source):
            status = Path(source).stat()
            return [name, status.st_size, status.st_mtime_ns]
        store = filesystem(source)
        return [name, store.size(source), store.modified(source).isoformat()]


def _is_data_set(source: str) -> bool:
    """The only folders among sources are those of TensorFlow Datasets."""
    return source.startswith(tfds.PREFIX) or locate(source).is_dir()


@contextlib.contextmanager
def open_records(
    source: str, options: ReadOptions, request: Request
) -> Iterator[tuple[Layout, Iterator[Record]]]:
    """A source's layout, and its records. All reading of texts and examples goes through here."""
    if isinstance(source, MemorySource):
        yield _IN_MEMORY, source.records(request)
        return
    with TextFile(source, options.encoding) as file:
        if _is_data_set(source):
            layout = _DATA_SET
        elif options.format:
            layout, variant = named_layout(options.format)
            request = dataclasses.replace(request, variant=variant)
        else:
            layout = choose_layout(file, request)
        yield layout, layout.read(file, request)


def texts_in(source: str, options: ReadOptions) -> Iterator[str | Words]:
    """One text for each line, row or sentence of a source: a string, or a list of words."""
    with _open_texts(source, options, refuse) as (_, texts):
        for text in texts:
            if isinstance(text, list):
                yield Words(text)
            else:
                yield Words(text.split()) if options.pretokenized else text


def read_corpus_lines(
    source: str, options: ReadOptions, on_bad: OnBadRow = refuse
) -> Iterator[str]:
    """A source as lines of running text, with a blank one after each document.

    A row of a table is a document, and comes whole, with any line ends of its own. The sentences of
    a CoNLL file are lines of one document.
    """
    with _open_texts(source, options, on_bad) as (layout, texts):
        for text in texts:
            yield " ".join(text) if isinstance(text, list) else text
            if layout.is_table:
                yield ""
    yield ""


@contextlib.contextmanager
def _open_texts(
    source: str, options: ReadOptions, on_bad: OnBadRow
) -> Iterator[tuple[Layout, Iterator[str | list[str]]]]:
    column = options.column

    def text_column(names: list[str]) -> list[str]:
        if not column and find_column(names, [_SECOND_TEXT]):
            raise InputError(
                f"{display_name(source)} holds pairs, and one text is read from each row. Name its"
                " column with --column (in Python, jaxemb.read_texts(data, column=NAME))."
            )
        return [names[choose_column(names, column, display_name(source))]]

    def text(record: Record) -> str | list[str]:
        if _SECOND_TEXT in record.fields:
            text_column(list(record.fields))
        return text_of(record, column)

    known = [column] if column else USUAL_COLUMNS
    request = Request(
        column=column, known=known, needs_columns=bool(column), choose=text_column, on_bad=on_bad
    )
    with open_records(source, options, request) as (layout, records):
        if layout.is_table:
            yield layout, each_row(text, records, on_bad)
        else:
            yield layout, (record.fields["text"] for record in records)
