"""The one place where bytes become text."""

import codecs
import contextlib
import io
import json
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

import filetype
import xopen

from jaxemb.errors import InputError, JaxembError, first_line
from jaxemb.storage.paths import Name, open_binary, storage_failure

STDIN = "-"
MAX_LINE_CHARACTERS = 5_000_000  # longer than the longest novels
MAX_SETTINGS_CHARACTERS = 200_000_000  # for files that are read whole
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_MAX_COMPRESSIONS = 3  # of one file, as when a server gzips a .bz2

# No codec gives a lone surrogate, so one can mark a bad byte until its line number is known.
_BAD_BYTE = "\udcff"
codecs.register_error("jaxemb", lambda error: (_BAD_BYTE, error.end))


def display_name(path: Name) -> str:
    return "standard input" if str(path) == STDIN else str(path)


@contextlib.contextmanager
def open_bytes(path: Name) -> Iterator[io.BufferedReader]:
    """Open a file, and undo any compression. The content tells, not the name."""
    with contextlib.ExitStack() as stack:
        stream: Any = stack.enter_context(
            open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
            if str(path) == STDIN
            else open_binary(path)
        )
        for _ in range(_MAX_COMPRESSIONS):
            head = stream.peek(32)[:32]
            kind = filetype.guess_extension(head)
            # A text may begin with "BZh" too. In bzip2, a block's mark or the file's end follows.
            is_text = kind == "bz2" and head[4:10] not in (b"1AY&SY", b"\x17rE8P\x90")
            if is_text or f".{kind}" not in COMPRESSED_SUFFIXES:
                break
            unpacked: Any = xopen.xopen(stream, "rb", threads=0, format=kind)
            stream = stack.enter_context(io.BufferedReader(unpacked))
        yield stream


def _choose_encoding(head: bytes, given: str | None) -> str:
    """A byte-order mark outranks the encoding given, since one setting may cover many files."""
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    if given:
        return given
    # Without a mark, UTF-16 shows as zeros in every other byte of its ASCII characters. The json
    # module would go by the first character alone, and so garble a text that begins with another.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _as_text(stream: io.BufferedReader, name: str, encoding: str | None) -> IO[str]:
    head = stream.peek(4096)[:4096]
    # Some signatures are also how a text may begin ("BMW"), but a text has no zero bytes.
    if (kind := filetype.guess_extension(head)) and (b"\0" in head or kind == "pdf"):
        raise InputError(f"{name} is a binary file ({kind}), not text. Give it as text or CSV.")
    try:
        return io.TextIOWrapper(stream, _choose_encoding(head, encoding), errors="jaxemb")
    except LookupError:
        raise InputError(f"'{encoding}' is not a text encoding. Try cp1252 or utf-16.") from None


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a failure to read or to decompress into one line that names the file."""
    try:
        yield
    except (JaxembError, MemoryError):
        raise
    except Exception as error:  # each decompressor has error types of its own
        reason = storage_failure(error)
        if reason and type(error).__name__ != "BadGzipFile":
            raise InputError(f"Cannot read {name}: {reason}.") from None
        raise InputError(f"{name} is damaged or cut short: {first_line(error)}.") from None


OnBadRow = Callable[[InputError], None]
"""Is told of a row that cannot be read. If it returns, the reader goes on with the next."""


def refuse(error: InputError) -> None:
    raise error


def read_lines(
    path: Name,
    encoding: str | None = None,
    limit: int = MAX_LINE_CHARACTERS,
    on_bad: OnBadRow = refuse,
) -> Iterator[str]:
    """The lines of a file, without their ends. Only LF, CR and CR LF end a line.

    A bad line that `on_bad` lets pass comes as a blank one.
    """
    name = display_name(path)
    with reading(name), open_bytes(path) as stream, _as_text(stream, name, encoding) as text:
        for number, whole in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            line = whole.removesuffix("\n")
            if "\0" in line or _BAD_BYTE in line or len(line) > limit:
                on_bad(InputError(f"{name}, line {number}: {_fault(line, encoding, limit)}"))
                while whole and not whole.endswith("\n"):
                    whole = text.readline(limit)
                line = ""
            # On any line, since files with marks get joined with `cat`.
            yield line.lstrip("\ufeff")


def _fault(line: str, encoding: str | None, limit: int) -> str:
    if "\0" in line:
        return "a zero byte. Is this a binary file?"
    if _BAD_BYTE in line:
        return (
            f"not valid {encoding or 'UTF-8'}. Name the file's encoding, as in --encoding cp1252"
            " (in a config, data.encoding)."
        )
    return f"longer than the limit of {limit:,} characters. Break it into paragraphs."


def read_text(path: Name) -> str:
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


def read_json(path: Name) -> dict[str, Any]:
    return parse_json_object(read_text(path), str(path))
