"""From what a user names (files, folders, globs, data sets) to the texts in it."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Literal

from etils import epath

from jaxemb.config import Config
from jaxemb.errors import InputError, suggestion
from jaxemb.formats import conll, tables, tfds
from jaxemb.formats.decoding import COMPRESSED_SUFFIXES, STDIN, display_name, read_lines
from jaxemb.formats.storage import is_remote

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


def find_sources(names: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Expand folders and globs, in a fixed order. A name that leads to nothing is an error."""
    sources = []
    for name in (os.path.expanduser(name) for name in names):  # noqa: PTH111  (keeps gs://)
        found = _expand(name)
        if not found:
            raise _nothing_at(name)
        sources += found
    return sources


def _expand(name: str) -> list[str]:
    if name == STDIN or name.startswith(tfds.PREFIX):
        return [name]
    path = epath.Path(name)
    if not name or not path.exists():
        if is_remote(name):
            return sorted(map(str, path.parent.glob(path.name)))
        matches = sorted(glob.glob(name, recursive=True))  # noqa: PTH207  (patterns may be absolute)
        return list(dict.fromkeys(source for match in matches for source in _expand(match)))
    if not path.is_dir() or tfds.is_tfds(name):
        return [name]
    # Dots and underscores start the files that other tools leave: .DS_Store, _SUCCESS.
    visible = (child for child in path.iterdir() if not child.name.startswith((".", "_")))
    return [source for child in sorted(map(str, visible)) for source in _expand(child)]


def _nothing_at(name: str) -> InputError:
    path = Path(name)
    if name and path.is_dir():
        return InputError(f"The folder {name} has no files.")
    beside = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
    return InputError(f"No such file: {name}.{suggestion(name, beside)}")


def can_reread(source: str) -> bool:
    """False for standard input and other pipes."""
    return source != STDIN and not (Path(source).is_fifo() or Path(source).is_char_device())


def size_of(source: str) -> int | None:
    return None if tfds.is_tfds(source) else epath.Path(source).stat().length


def format_of(source: str, options: ReadOptions) -> str:
    if source.startswith(tfds.PREFIX) or epath.Path(source).is_dir():
        return "tfds"
    path = PurePath(source.lower())
    path = path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path
    # Excel's "Unicode text" is a table in a .txt file.
    return options.format or _SUFFIXES.get(path.suffix, "tsv" if options.column else "text")


def read_texts(source: str, options: ReadOptions) -> Iterator[str | list[str]]:
    """One text for each line, row or sentence of a source: a string, or a list of words."""
    for text in _records(source, options):
        yield text.split() if options.pretokenized and isinstance(text, str) else text


def read_corpus_lines(source: str, options: ReadOptions) -> Iterator[str]:
    """A source as lines of running text, with a blank one after each document.

    A row of a table is a document. The sentences of a CoNLL file are lines of one.
    """
    rows_are_documents = format_of(source, options) not in ("text", "conll", "conllu")
    for text in _records(source, options):
        if isinstance(text, list):
            yield " ".join(text)
        elif rows_are_documents:
            yield from filter(str.strip, text.replace("\r", "\n").split("\n"))
        else:
            yield text
        if rows_are_documents:
            yield ""
    yield ""


def _records(source: str, options: ReadOptions) -> Iterator[str | list[str]]:
    name, column = display_name(source), options.column
    lines = read_lines(source, options.encoding)  # lazy: opens nothing until it is read
    match format_of(source, options):
        case "tfds":
            records = tfds.tfds_records(source)
        case "parquet":
            records = tables.parquet_records(
                source, lambda names: [names[tables.choose_column(names, column, source)]]
            )
        case "jsonl":
            records = tables.json_records(lines, name)
        case "csv":
            return tables.read_delimited(lines, name, column, ",")
        case "tsv":
            return tables.read_delimited(lines, name, column, "\t")
        case "conll":
            return (conll.words_of(rows, column, name) for rows in conll.conll_sentences(lines))
        case "conllu":
            return ([row[1] for _, row in rows] for rows in conll.conllu_sentences(lines, name))
        case _:
            return lines
    return (tables.text_of(record, column) for record in records)
