"""The one place where bytes become text."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from etils import epath

from jaxemb.errors import InputError, first_line

STDIN = "-"
MAX_LINE_CHARACTERS = 5_000_000  # longer than the longest novels
MAX_SETTINGS_CHARACTERS = 200_000_000  # for files that are read whole
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[Any], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
}
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
_NOT_TEXT = (b"PK\x03\x04", b"%PDF-", b"\x89PNG", b"\x89HDF", b"\xff\xd8\xff", b"\xd0\xcf\x11\xe0")

# No codec gives a lone surrogate, so one can mark a bad byte until its line number is known.
_BAD_BYTE = "\udcff"
codecs.register_error("jaxemb", lambda error: (_BAD_BYTE, error.end))


def display_name(path: epath.PathLike) -> str:
    return "standard input" if str(path) == STDIN else str(path)


@contextlib.contextmanager
def open_bytes(path: epath.PathLike) -> Iterator[io.BufferedReader]:
    """Open a file, and undo any compression. The content tells, not the name."""
    with contextlib.ExitStack() as stack:
        stream: Any
        if str(path) == STDIN:
            stream = stack.enter_context(open(sys.stdin.fileno(), "rb", closefd=False))
        elif "://" in str(path):
            stream = io.BufferedReader(stack.enter_context(epath.Path(path).open("rb")))
        else:
            stream = stack.enter_context(Path(path).expanduser().open("rb"))
        for magic, decompress in _DECOMPRESSORS.items():
            if stream.peek(16).startswith(magic):
                stream = io.BufferedReader(stack.enter_context(decompress(stream)))
        yield stream


def _choose_encoding(head: bytes, given: str | None) -> str:
    for marks, encoding in _MARKS.items():
        if head.startswith(marks):
            return encoding
    if given:
        return given
    # Without a mark, UTF-16 shows as zeros in every other byte of its ASCII characters.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _as_text(stream: io.BufferedReader, name: str, encoding: str | None) -> IO[str]:
    head = stream.peek(4096)[:4096]
    if head.startswith(_NOT_TEXT):
        raise InputError(f"{name} is a binary file, not text. Save it as plain text or CSV.")
    try:
        return io.TextIOWrapper(stream, _choose_encoding(head, encoding), errors="jaxemb")
    except LookupError:
        raise InputError(f"'{encoding}' is not a text encoding. Try cp1252 or utf-16.") from None


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Report a failure to read as the user's to mend."""
    try:
        yield
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, UnicodeError) as error:
        raise InputError(f"{name} is damaged or cut short: {first_line(error)}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or first_line(error)}.") from None


def read_lines(
    path: epath.PathLike, encoding: str | None = None, limit: int = MAX_LINE_CHARACTERS
) -> Iterator[str]:
    """The lines of a file, without their ends. Only LF, CR and CR LF end a line."""
    name = display_name(path)
    with reading(name), open_bytes(path) as stream, _as_text(stream, name, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            line = line.removesuffix("\n")
            if "\0" in line:
                raise InputError(f"{name}, line {number}: a zero byte. Is this a binary file?")
            if _BAD_BYTE in line:
                raise InputError(
                    f"{name}, line {number}: not valid {encoding or 'UTF-8'}. Name the file's"
                    " encoding, as in --encoding cp1252 (in a config, data.encoding)."
                )
            if len(line) > limit:
                raise InputError(
                    f"{name}, line {number}: longer than the limit of {limit:,} characters."
                    " Break it into paragraphs."
                )
            # On any line, since files with marks get joined with `cat`.
            yield line.lstrip("\ufeff")


def read_text(path: epath.PathLike) -> str:
    """A whole settings or vocabulary file, with every line ended by LF."""
    text = io.StringIO()
    for line in read_lines(path, limit=MAX_SETTINGS_CHARACTERS):
        text.write(f"{line}\n")
        if text.tell() > MAX_SETTINGS_CHARACTERS:
            raise InputError(f"{path} is past the limit of {MAX_SETTINGS_CHARACTERS:,} characters.")
    return text.getvalue()


def parse_json_object(text: str, source: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid JSON: {first_line(error)}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{source}: expected a JSON object, in braces.")
    return value


def read_json(path: epath.PathLike) -> dict[str, Any]:
    return parse_json_object(read_text(path), str(path))
