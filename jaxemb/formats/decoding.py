"""The one place where bytes become text. xopen decompresses, and Python's codecs decode."""

import codecs
import contextlib
import functools
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import webencodings
import xopen

from jaxemb.errors import InputError, JaxembError, first_line
from jaxemb.storage.paths import Name, open_binary, storage_failure

STDIN = "-"
MAX_LINE_CHARACTERS = 5_000_000  # longer than the longest novels
MAX_WHOLE_BYTES = 200_000_000  # of a file that is read whole
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_SAMPLE_ROWS = 1000
_SAMPLE_CHARACTERS = 2_000_000
_BLOCK_CHARACTERS = 1 << 20
# Python's "surrogateescape" keeps a bad byte as one of these, until its line number is known.
_BAD_BYTE = re.compile("[\udc80-\udcff]")

T = TypeVar("T")


def display_name(path: Name) -> str:
    return "standard input" if str(path) == STDIN else str(path)


@contextlib.contextmanager
def open_bytes(path: Name) -> Iterator[io.BufferedReader]:
    """Open a file and decompress it. Its first bytes say how it is compressed, not its name."""
    is_stdin = str(path) == STDIN
    with open(sys.stdin.fileno(), "rb", closefd=False) if is_stdin else open_binary(path) as file:
        raw: Any = file.raw
        raw.name = ""  # xopen would trust an extension, which a browser may have made untrue
        unpacked: Any = xopen.xopen(file, "rb", threads=0)
        with file if unpacked is file else io.BufferedReader(unpacked) as stream:
            yield stream


def text_stream(stream: io.BufferedReader, encoding: str | None, errors: str) -> io.TextIOWrapper:
    """A byte-order mark overrides `encoding`, since one setting may cover many files."""
    try:
        given = webencodings.Encoding(encoding, codecs.lookup(encoding or "utf-8"))
        "".encode(given.codec_info.name)  # some of Python's codecs are not for text
    except LookupError:
        raise InputError(f"'{encoding}' is not a text encoding. Try cp1252 or utf-16-le.") from None
    _, found = webencodings.decode(stream.peek(3)[:3], given)
    return io.TextIOWrapper(stream, found.codec_info.name, errors)


@contextlib.contextmanager
def read_errors(name: str) -> Iterator[None]:
    """Turn a failure to read or to decompress into one line that names the file."""
    try:
        yield
    except (JaxembError, MemoryError):
        raise
    except UnicodeError as error:
        raise InputError(
            f"{name} does not decode: {first_line(error)}. {_encoding_hint('utf-16-le')}"
        ) from None
    except Exception as error:  # each decompressor has error types of its own
        reason = storage_failure(error)
        if reason and type(error).__name__ != "BadGzipFile":
            raise InputError(f"Cannot read {name}: {reason}.") from None
        raise InputError(f"{name} is damaged or cut short: {first_line(error)}.") from None


@contextlib.contextmanager
def parser_errors(name: Name, kind: str, hint: str = "") -> Iterator[None]:
    """Turn any error of a library that parses this `kind` of file into one line."""
    try:
        yield
    except JaxembError:
        raise
    except Exception as error:  # damage also shows up as Python's own errors, such as in decoding
        raise InputError(f"Cannot read {name} as {kind}: {first_line(error)}.{hint}") from None


def _encoding_hint(likely: str) -> str:
    return f"Name the file's encoding, as in --encoding {likely} (in a config, data.encoding)."


OnBadRow = Callable[[InputError], None]
"""Called for a row that cannot be read. If it returns, the reader skips that row."""


def refuse(error: InputError) -> None:
    raise error


def take_until(items: Iterable[T], size: Callable[[T], int], limit: int) -> list[T]:
    """The next items, up to the one that brings their total size to `limit`."""
    taken, total = [], 0
    for item in items:
        taken.append(item)
        total += size(item)
        if total >= limit:
            break
    return taken


def take_sample(items: Iterator[T], size: Callable[[T], int]) -> list[T]:
    """The first items, from which a file's format is detected. Long ones make a shorter sample."""
    return take_until(itertools.islice(items, _SAMPLE_ROWS), size, _SAMPLE_CHARACTERS)


class TextFile(contextlib.ExitStack):
    """A file or a pipe, opened when first needed. Its start can be looked at before it is read.

    Only LF, CR and CR LF end a line.
    """

    def __init__(self, path: Name, encoding: str | None = None, limit: int = MAX_LINE_CHARACTERS):
        super().__init__()
        self.path = str(path)
        self.name = display_name(path)
        self._encoding = encoding
        self._limit = limit
        self._start: list[str] = []  # the lines that `sample` has read, with their ends

    @functools.cached_property
    def _text(self) -> io.TextIOWrapper:
        stream = self.enter_context(open_bytes(self.path))
        return self.enter_context(text_stream(stream, self._encoding, "surrogateescape"))

    def _rest(self) -> Iterator[str]:
        """Lines with their ends. One that is past the limit comes in several parts."""
        return iter(functools.partial(self._text.readline, self._limit + 1), "")

    @functools.cached_property
    def sample(self) -> list[str]:
        """The first lines, unchecked."""
        with read_errors(self.name):
            self._start = take_sample(self._rest(), len)
        return list(map(_bare, self._start))

    def lines(self, on_bad: OnBadRow = refuse, check_bytes: bool = True) -> Iterator[str]:
        """Every line, without its end. A bad line that `on_bad` lets pass is yielded as blank.

        Without `check_bytes`, the caller must call the method of that name itself.
        """
        with read_errors(self.name):
            parts = itertools.chain(self._start, self._rest())
            for number, part in enumerate(parts, 1):
                line = _bare(part)
                if len(part) > self._limit and not part.endswith("\n"):
                    is_binary = _has_bad_byte(line)
                    on_bad(self._bad_byte(line, number) if is_binary else self._too_long(number))
                    while part and not part.endswith("\n"):
                        part = next(parts, "")
                    line = ""
                elif check_bytes and _has_bad_byte(line):
                    on_bad(self._bad_byte(line, number))
                    line = ""
                yield line

    def blocks(self) -> Iterator[str]:
        """All of the text, in blocks of any size, for a format that is not read by lines."""
        first_number = 1
        with read_errors(self.name):
            rest = iter(functools.partial(self._text.read, _BLOCK_CHARACTERS), "")
            for index, block in enumerate(itertools.chain(self._start, rest)):
                if _has_bad_byte(block):
                    for number, line in enumerate(block.split("\n"), first_number):
                        self.check_bytes(line, number)
                first_number += block.count("\n")
                yield block if index else block.lstrip("\ufeff")

    def whole(self, hint: str = "") -> str:
        """All of the text. One that is past the limit is refused before it fills the memory."""
        content = bytearray()  # In a string, one emoji would make every character take 4 bytes.
        for block in self.blocks():
            content += block.encode()
            if len(content) > MAX_WHOLE_BYTES:
                raise InputError(
                    f"{self.name} is past the limit of {MAX_WHOLE_BYTES:,} bytes for a file"
                    f" that is read whole.{hint}"
                )
        return content.decode()

    def check_bytes(self, line: str, number: int) -> None:
        if _has_bad_byte(line):
            raise self._bad_byte(line, number)

    def _bad_byte(self, line: str, number: int) -> InputError:
        where = f"{self.name}, line {number}"
        encoding = self._text.encoding.upper()
        if "\0" in line:
            return InputError(
                f"{where}: a zero byte, so this is a binary file, or is not {encoding}."
                f" {_encoding_hint('utf-16-le')} For a workbook, use --format xlsx."
            )
        return InputError(f"{where}: not valid {encoding}. {_encoding_hint('cp1252')}")

    def _too_long(self, number: int) -> InputError:
        return InputError(
            f"{self.name}, line {number}: longer than the limit of {self._limit:,} characters."
            " Break it into paragraphs."
        )


def _has_bad_byte(text: str) -> bool:
    return "\0" in text or (not text.isascii() and bool(_BAD_BYTE.search(text)))


def _bare(line: str) -> str:
    """A byte-order mark may begin any line, since files with marks get joined with `cat`."""
    return line.removesuffix("\n").lstrip("\ufeff")


def read_lines(path: Name, encoding: str | None = None) -> Iterator[str]:
    with TextFile(path, encoding) as file:
        yield from file.lines()


def read_text(path: Name) -> str:
    """A whole settings or vocabulary file, with every line ended by LF."""
    with TextFile(path) as file:
        text = re.sub("(?m)^\ufeff+", "", file.whole())
    return text if not text or text.endswith("\n") else f"{text}\n"


def parse_json_object(text: str, source: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid JSON: {first_line(error)}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{source}: expected a JSON object, in braces.")
    return value


def read_json(path: Name) -> dict[str, Any]:
    return parse_json_object(read_text(path), str(path))
