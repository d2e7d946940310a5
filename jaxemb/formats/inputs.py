"""From whatever a user gives to texts or pairs. `read_inputs` is the one function that does it.

It works in two steps. `find_inputs` turns the argument into sources: names of files, or a
`MemorySource` for a list or a table. Then each source is read. A command is given only names of
files, so some commands begin at `find_sources`.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from jaxemb.errors import InputError
from jaxemb.formats.memory import HASHED, MemorySource, is_a, is_table
from jaxemb.formats.reading import ReadOptions, texts_in
from jaxemb.formats.sources import find_sources
from jaxemb.formats.texts import Input, Words, as_input

Texts = str | os.PathLike[str] | Iterable[Any]
"""A string; a list of strings, word lists or pairs; a table; or files, each as a `Path`."""
Data = Texts
"""The same, for a call that reads a string as the name of a file."""

Strings = Literal["texts", "files"]

T = TypeVar("T")

_MISSING: Any = object()
_LIKE_A_FILE_NAME = re.compile(r".{0,4096}\w(\.\w+|/)")


@dataclass(frozen=True)
class FileName(os.PathLike[str]):
    """For a call that takes a string as a text. A `Path` would spoil a bucket's name."""

    name: str

    def __fspath__(self) -> str:
        return self.name


def read_inputs(
    given: Texts,
    options: ReadOptions = ReadOptions(),
    strings: Strings = "texts",
    pairs: bool | None = None,
) -> Iterator[Input]:
    """Each text or pair. The argument is checked at once, and each of its texts as it is read.

    `strings` says what a string in the argument is. With `pairs=False`, a pair is refused.
    """
    items: Any = [given] if isinstance(given, str) else given
    are_strings = type(items) is list and all(type(item) is str for item in items)
    if are_strings and strings == "texts" and not options.pretokenized:
        _check_not_file_names(items)
        return map(Input, items)  # The usual case needs no reader.
    sources = find_inputs(given, strings)
    return (each for source in sources for each in _inputs_in(source, options, pairs))


def _inputs_in(source: str, options: ReadOptions, pairs: bool | None) -> Iterator[Input]:
    if not isinstance(source, MemorySource) or source.is_table:
        yield from map(Input, texts_in(source, options))
        return
    previous = _MISSING
    for number, item in enumerate(source.content):
        # `embed_spans` is given one long list of words again for each span, so check it once.
        if item is not previous or not isinstance(source.content, list):
            found = as_input(item, source.where(number), pairs)
            if options.pretokenized and isinstance(found.text, str):
                found = found._replace(text=Words(found.text.split()))
        previous = item
        yield found


def each_text(
    given: Texts, options: ReadOptions = ReadOptions(), strings: Strings = "texts"
) -> Iterator[str | Words]:
    """As `read_inputs`, for a call that cannot read pairs."""
    return (each.text for each in read_inputs(given, options, strings, pairs=False))


def find_inputs(given: Texts, strings: Strings) -> list[str]:
    """The sources that a user's argument stands for."""
    return find_sources(name_inputs(given, strings))


def name_inputs(given: object, strings: Strings) -> list[str]:
    """As `find_inputs`, but files, folders and globs keep their names, and need not exist yet."""
    items = [given] if is_lone(given) or _is_source(given, strings) else given
    if isinstance(items, bytes | Mapping | Set) or not isinstance(items, Iterable):
        raise _not_an_input(given)
    is_column = index_of(items) is not None  # a Series holds texts, wherever it is given
    if strings == "files" and not is_column:
        items = list(items)
    if not isinstance(items, Sized):
        return _from_iterator(iter(items))
    are_sources = not is_column and all(_is_source(item, strings) for item in items)
    if are_sources and (len(items) or strings == "files"):
        return [_source(item) for item in items]
    _check_not_file_names(items)
    return [MemorySource(items)]


def names_to_store(given: object, role: str) -> list[str]:
    """As `name_inputs`, for a config. `role`, such as "data.eval", tells its tables apart."""
    names = name_inputs(given, "files")
    return [name.with_hash(role) if isinstance(name, MemorySource) else name for name in names]


def _from_iterator(items: Iterator[object]) -> list[str]:
    """Paths, as from `Path.glob`, or else texts, which are left to be read as they come."""
    first = list(itertools.islice(items, 1))
    if first and isinstance(first[0], os.PathLike):
        return name_inputs([*first, *items], "texts")
    return [MemorySource(itertools.chain(first, items))]


def _is_source(item: object, strings: Strings) -> bool:
    if isinstance(item, os.PathLike | MemorySource) or is_table(item):
        return True
    return strings == "files" and isinstance(item, str | int)  # a folder may be called 2024


def _source(item: Any) -> str:
    if is_table(item):
        return MemorySource(item)
    name = str(item) if isinstance(item, int) else os.fspath(item)
    return HASHED.get(name, name)


def _check_not_file_names(items: Iterable[object]) -> None:
    first = next(iter(items), None)
    if _names_a_file(first) and all(map(_names_a_file, items)):
        raise InputError(
            f"Is {first!r:.80} a text, or the file of that name? Give a file as"
            f" pathlib.Path({first!r:.80}), and such a text as a row: [{{'text': ...}}]."
        )


def _names_a_file(item: object) -> bool:
    """With neither an extension nor a last slash, a word such as "data" is only a word."""
    if not isinstance(item, str) or not _LIKE_A_FILE_NAME.fullmatch(item):
        return False
    return os.path.exists(os.path.expanduser(item))  # noqa: PTH110, PTH111  (these never raise)


def _not_an_input(given: object) -> InputError:
    hint = ""
    if isinstance(given, Mapping):
        hint = " If it holds splits, choose one. If it holds columns, make it a DataFrame."
    elif isinstance(given, Set):
        hint = " A set has no order that the results could follow: make it a list."
    return InputError(
        f"Expected a string, a list of texts, a table or a file, not {type(given).__name__}.{hint}"
    )


def read_with_pairs(texts: Texts, pairs: Texts | None) -> Iterator[Input]:
    """For a call with a `pairs` argument. If that is one text, it is paired with every text."""
    if pairs is None:
        return read_inputs(texts)
    if is_lone(pairs):
        (pair,) = each_text(pairs)
        return (Input(text, pair) for text in each_text(texts))
    return itertools.starmap(Input, zip_with_texts(each_text(texts), each_text(pairs), "pairs"))


def zip_with_texts(
    texts: Iterable[T], others: Iterable[Any] | str, name: str
) -> Iterator[tuple[T, Any]]:
    """Each text with its own one of `others`. One string goes with every text."""
    if isinstance(others, str):
        yield from zip(texts, itertools.repeat(others))
        return
    if not isinstance(others, Iterable):
        raise InputError(f"Expected a list of {name}, one for each text, not {others!r:.80}.")
    pairs = itertools.zip_longest(texts, others, fillvalue=_MISSING)
    for count, (text, other) in enumerate(pairs):
        if other is _MISSING:
            raise InputError(f"There are more texts than the {count:,} {name}.")
        if text is _MISSING:
            raise InputError(f"There are more {name} than the {count:,} text(s).")
        yield text, other


def count_characters(given: Input) -> int:
    """The length of a text or a pair. Each word of a list counts with one space."""
    count = 0
    for text in filter(None, given):
        count += len(text) if isinstance(text, str) else len("".join(text)) + len(text)
    return count


def read_texts(data: Data, **reading: Any) -> list[str | Words]:
    """The texts of files or of a table, for any call that takes texts.

    `reading` is `format`, `column`, `encoding` and `pretokenized`.
    """
    return list(each_text(data, ReadOptions.parse(reading, "read_texts"), "files"))


def is_lone(given: object) -> bool:
    """Whether it is one text, and so gets one result where a list of texts gets a list."""
    return isinstance(given, str | Words)


def index_of(given: Any) -> Any:
    """The index of a pandas DataFrame or Series. None for anything else."""
    is_pandas = not isinstance(given, list) and is_a(given, "pandas", "DataFrame", "Series")
    return given.index if is_pandas else None


def count_of(given: object) -> int | None:
    """How many texts there are, if that is known without reading them."""
    if is_lone(given) or not isinstance(given, Sized):
        return None
    if isinstance(given, list | tuple) and given and _is_source(given[0], "texts"):
        return None
    return len(given)
