"""The one place where bytes become text."""

import codecs
import contextlib
import functools
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import filetype
import xopen

from jaxemb.cache import table_name
from jaxemb.errors import InputError, JaxembError, first_line
from jaxemb.storage.paths import Name, open_binary, storage_failure

STDIN = "-"
MAX_LINE_CHARACTERS = 5_000_000  # longer than the longest novels
MAX_WHOLE_BYTES = 200_000_000  # of a file that is read whole
SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 2_000_000
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_MAX_COMPRESSIONS = 3  # of one file, as when a server gzips a .bz2

# No codec gives a lone surrogate, so one can mark a bad byte until its line number is known.
_BAD_BYTE = "\udcff"
codecs.register_error("jaxemb", lambda error: (_BAD_BYTE, error.end))
_FLAWS = ("\0", _BAD_BYTE)

T = TypeVar("T")


def display_name(path: Name) -> str:
    return "standard input" if str(path) == STDIN else table_name(str(path)) or str(path)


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
        raise InputError(
            f"{name} is a binary file ({kind}), not text. Give it as text or CSV, or name its"
            " format, as in --format xlsx."
        )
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


def take_sample(items: Iterator[T], size: Callable[[T], int]) -> list[T]:
    """The first items, from which a file's layout is judged. Long ones make a shorter sample."""
    sample, characters = [], 0
    for item in itertools.islice(items, SAMPLE_ROWS):
        sample.append(item)
        if (characters := characters + size(item)) >= _SAMPLE_CHARACTERS:
            break
    return sample


class TextFile(contextlib.ExitStack):
    """A file or a pipe, opened when first needed. Its start can be looked at before it is read.

    Only LF, CR and CR LF end a line.
    """

    def __init__(self, path: Name, encoding: str | None = None, limit: int = MAX_LINE_CHARACTERS):
        super().__init__()
        self.path, self.name = str(path), display_name(path)
        self._encoding, self._limit = encoding, limit
        self._start: list[str] = []  # what `sample` has taken, as it was in the file

    @functools.cached_property
    def _text(self) -> IO[str]:
        stream = self.enter_context(open_bytes(self.path))
        return self.enter_context(_as_text(stream, self.name, self._encoding))

    def _rest(self) -> Iterator[str]:
        """Lines with their ends. One that is past the limit comes in several parts."""
        return iter(functools.partial(self._text.readline, self._limit + 1), "")

    @functools.cached_property
    def sample(self) -> list[str]:
        """The first lines, unchecked."""
        with reading(self.name):
            self._start = take_sample(self._rest(), len)
        return list(map(_bare, self._start))

    def lines(self, on_bad: OnBadRow = refuse, keep_flawed: bool = False) -> Iterator[str]:
        """Every line, without its end. A bad one that `on_bad` lets pass comes as a blank one.

        With `keep_flawed`, the caller looks for bad bytes itself, with `flaw`.
        """
        with reading(self.name):
            parts = itertools.chain(self._start, self._rest())
            for number, part in enumerate(parts, 1):
                line = _bare(part)
                if len(part) > self._limit and not part.endswith("\n"):
                    on_bad(self.flaw(line, number) or self._too_long(number))
                    line = next(("" for part in parts if part.endswith("\n")), "")
                elif not keep_flawed and (flaw := self.flaw(line, number)):
                    on_bad(flaw)
                    line = ""
                yield line

    def whole(self, cure: str = "") -> str:
        """All of the text. One that is past the limit is refused before it fills the memory."""
        with reading(self.name):
            parts, size = [], 0
            for part in itertools.chain(self._start, iter(lambda: self._text.read(1 << 20), "")):
                parts.append(part.encode(errors="surrogatepass"))  # an emoji widens a whole string
                if (size := size + len(parts[-1])) > MAX_WHOLE_BYTES:
                    raise InputError(
                        f"{self.name} is past the limit of {MAX_WHOLE_BYTES:,} bytes for a file"
                        f" that is read whole.{cure}"
                    )
        text = b"".join(parts).decode(errors="surrogatepass")
        if places := [place for place in map(text.find, _FLAWS) if place >= 0]:
            raise self._flaw(text[min(places)], text.count("\n", 0, min(places)) + 1)
        return text

    def flaw(self, line: str, number: int) -> InputError | None:
        """The error for a line with a byte that is not text."""
        return self._flaw(line, number) if "\0" in line or _BAD_BYTE in line else None

    def _flaw(self, text: str, number: int) -> InputError:
        if "\0" in text:
            return InputError(f"{self.name}, line {number}: a zero byte. Is this a binary file?")
        return InputError(
            f"{self.name}, line {number}: not valid {self._encoding or 'UTF-8'}. Name the file's"
            " encoding, as in --encoding cp1252 (in a config, data.encoding)."
        )

    def _too_long(self, number: int) -> InputError:
        return InputError(
            f"{self.name}, line {number}: longer than the limit of {self._limit:,} characters."
            " Break it into paragraphs."
        )


def _bare(line: str) -> str:
    """A byte-order mark may begin any line, since files with marks get joined with `cat`."""
    return line.removesuffix("\n").lstrip("\ufeff")


def read_lines(
    path: Name, encoding: str | None = None, limit: int = MAX_LINE_CHARACTERS
) -> Iterator[str]:
    with TextFile(path, encoding, limit) as file:
        yield from file.lines()


def read_text(path: Name) -> str:
    """A whole settings or vocabulary file, with every line ended by LF."""
    with TextFile(path) as file:
        text = re.sub("(?m)^\ufeff+", "", file.whole())
    return text if not text or text.endswith("\n") else f"{text}\n"


def parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid JSON: {first_line(error)}.") from None


def parse_json_object(text: str, source: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text, source), dict):
        raise InputError(f"{source}: expected a JSON object, in braces.")
    return value


def read_json(path: Name) -> dict[str, Any]:
    return parse_json_object(read_text(path), str(path))
