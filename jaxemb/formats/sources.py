"""From what a user names (files, folders, globs, data sets) to the texts in it."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import Any, Literal

from jaxemb.config import Config
from jaxemb.errors import InputError, suggestion
from jaxemb.formats import conll, tables, tfds
from jaxemb.formats.decoding import (
    COMPRESSED_SUFFIXES,
    STDIN,
    OnBadRow,
    display_name,
    read_lines,
    reading,
    refuse,
)
from jaxemb.formats.tfds_building import INFO
from jaxemb.storage.listing import Entry, list_folder, matching
from jaxemb.storage.paths import Name, absolute, filesystem, is_remote, locate

Format = Literal["text", "csv", "tsv", "jsonl", "parquet", "conll", "conllu"]

_SUFFIXES: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".conll": "conll",
    ".iob": "conll",
    ".bio": "conll",
    ".conllu": "conllu",
}


class ReadOptions(Config):
    """How to read texts from files."""

    format: Format | None = None
    """By default, each file's extension decides."""
    column: str | None = None
    encoding: str | None = None
    pretokenized: bool = False
    """Words are what white space separates."""


def find_sources(names: Iterable[Name]) -> list[str]:
    """Expand folders and globs, in a fixed order. A name that leads to nothing is an error."""
    sources: list[str] = []
    for name in (os.path.expanduser(name) for name in names):  # noqa: PTH111  (keeps gs://)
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
    path = locate(name)
    if name and path.is_dir():
        return InputError(f"The folder {name} has no files.")
    beside = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
    return InputError(f"No such file: {name}.{suggestion(name, beside)}")


def can_reread(source: str) -> bool:
    """False for standard input and other pipes."""
    return source != STDIN and not (Path(source).is_fifo() or Path(source).is_char_device())


def divide(source: str) -> list[str]:
    """Sources that hold the same texts, under names that work from any current folder."""
    if is_remote(source):  # asking about each file is slow, so only tfds:gs://... is divided
        return [source]
    return tfds.divide(source) if _is_data_set(source) else [str(absolute(source))]


def describe(sources: Iterable[str]) -> list[list[Any]]:
    """Each one's name, size and time of last change: enough to notice a different file."""
    with ThreadPoolExecutor(32) as pool:  # in a bucket, each takes a few requests
        return list(pool.map(_describe, sources))


def _describe(source: str) -> list[Any]:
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


def format_of(source: str, options: ReadOptions) -> str:
    if _is_data_set(source):
        return "tfds"
    path = PurePath(source.lower())
    path = path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path
    # Excel's "Unicode text" is a table in a .txt file.
    return options.format or _SUFFIXES.get(path.suffix, "tsv" if options.column else "text")


def read_texts(source: str, options: ReadOptions) -> Iterator[str | list[str]]:
    """One text for each line, row or sentence of a source: a string, or a list of words."""
    for text in _records(source, options):
        yield text.split() if options.pretokenized and isinstance(text, str) else text


def read_corpus_lines(
    source: str, options: ReadOptions, on_bad: OnBadRow = refuse
) -> Iterator[str]:
    """A source as lines of running text, with a blank one after each document.

    A row of a table is a document. The sentences of a CoNLL file are lines of one.
    """
    rows_are_documents = format_of(source, options) not in ("text", "conll", "conllu")
    for text in _records(source, options, on_bad):
        if isinstance(text, list):
            yield " ".join(text)
        elif rows_are_documents:
            yield from filter(str.strip, text.replace("\r", "\n").split("\n"))
        else:
            yield text
        if rows_are_documents:
            yield ""
    yield ""


def _records(
    source: str, options: ReadOptions, on_bad: OnBadRow = refuse
) -> Iterator[str | list[str]]:
    name, column = display_name(source), options.column
    # Both are lazy, and only one is read. A line can be passed over only where it is a whole row.
    lines = read_lines(source, options.encoding)
    whole_rows = read_lines(source, options.encoding, on_bad=on_bad)

    def text_column(names: list[str]) -> list[str]:
        return [names[tables.choose_column(names, column, source)]]

    match format_of(source, options):
        case "tfds":
            records = tfds.tfds_records(source, text_column)
        case "parquet":
            records = tables.parquet_records(source, text_column)
        case "jsonl":
            records = tables.json_records(whole_rows, name, on_bad)
        case "csv":
            return tables.read_delimited(lines, name, column, ",", on_bad)
        case "tsv":
            return tables.read_delimited(lines, name, column, "\t", on_bad)
        case "conll":
            return (conll.words_of(rows, column, name) for rows in conll.conll_sentences(lines))
        case "conllu":
            return ([row[1] for _, row in rows] for rows in conll.conllu_sentences(lines, name))
        case _:
            return whole_rows
    return tables.each_row(lambda record: tables.text_of(record, column), records, on_bad)
