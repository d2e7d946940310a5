"""GloVe and word2vec files: one vector for each word."""

import io
import itertools
import re
from collections.abc import Callable, Container, Iterator
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS, open_bytes, read_errors, text_stream
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import new_file

_HEADER = re.compile(r"\s*([0-9]{1,18})\s+([0-9]{1,18})\s*")
_NUMBERS = re.compile(rb"[-+.\deE \t\r]{3,}")
_SPARE_NUMBER = re.compile(r" (-?\d*\.\d{2,}|-\d+\.\d)([eE][-+]?\d+)?$")  # not "web 2.0"
_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1f\ufffd]")  # The bytes of floats soon include one.
_UP_TO_A_SPACE = re.compile(rb"[^\x00-\x20]*+ ")
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_SMALLEST, _LARGEST = 1e-15, 1e6  # The sizes that a real vector's numbers have, other than 0.
_MAX_DIM = 65_536
_MAX_WORD_BYTES = 10_000
_MAX_BLANK_LINES = 100_000
_BAD_BYTE = "\ufffd"

_Entry = tuple[str, str, np.ndarray]  # where it is in the file, the word, and its vector


class StaticVectors(NamedTuple):
    words: list[str]
    vectors: Float[np.ndarray, "words dim"]


def read_static_vectors(
    path: str,
    *,
    limit: int | None = None,
    only: Container[str] | None = None,
    form: Callable[[str], str] = str,
) -> StaticVectors:
    """GloVe's text, or word2vec's text or binary. The first vector of a repeated word counts.

    It stops after `limit` words, and keeps `only` those that are wanted. Of the words with one
    `form`, it keeps the first.
    """
    words: dict[str, str] = {}  # by their forms
    numbers = bytearray()  # which grows in place, so the vectors are never held twice
    repeated: list[str] = []
    broken: list[str] = []
    dim = 0
    with read_errors(path), open_bytes(path) as stream:
        for location, word, vector in _entries(stream, path):
            dim = len(vector)
            if only is not None and word not in only:
                continue
            if not np.isfinite(vector).all():
                raise InputError(f"{path}, {location}: the numbers are not finite.")
            if _BAD_BYTE in word:
                broken.append(f"{location}, {word!r:.60}")
            key = form(word)
            if words.get(key) == word:
                repeated.append(f"{location}, {word!r:.60}")
            if key in words:
                continue
            words[key] = word
            numbers += vector.tobytes()
            if len(words) == limit:
                break
    if not dim:
        raise InputError(f"{path} holds no vectors.")
    if broken:  # word2vec's own tool cuts long words by bytes, even inside a letter
        warn(
            f"{path}: {len(broken):,} word(s) are not valid UTF-8, and have {_BAD_BYTE} in place"
            f" of the bad bytes. The first: {broken[0]}. If there are many, save the file as"
            " UTF-8."
        )
    if repeated:  # as in the published glove.840B
        warn(
            f"{path}: {len(repeated):,} word(s) come again, and keep their earliest vector."
            f" The first: {repeated[0]}."
        )
    vectors = np.frombuffer(numbers, np.float32).reshape(-1, dim)
    return StaticVectors(list(words.values()), vectors)


def _entries(stream: io.BufferedReader, path: str) -> Iterator[_Entry]:
    head = stream.peek(4096)[:4096]
    if head.startswith(_FASTTEXT_MAGIC):
        raise InputError(
            f"{path} is a fastText model, which holds character n-grams and not a vector for each"
            " word. Give the .vec file that comes with it."
        )
    line, _, body = head.partition(b"\n")
    header = _HEADER.fullmatch(line.decode("latin-1"))
    # In text, numbers follow the first word, and they are written in few characters.
    after_word = re.sub(rb"^\s*\S*", b"", body).partition(b"\n")[0]
    is_binary = _NOT_TEXT.search(body.decode(errors="replace")[:-3])  # the end may cut a letter
    if header and is_binary and not _NUMBERS.fullmatch(after_word):
        stream.readline()
        yield from _binary_entries(stream, path, int(header[1]), int(header[2]))
    else:
        with text_stream(stream, "utf-8", "replace") as text:
            yield from _text_entries(text, path)


def _check_dim(dim: int, path: str) -> None:
    if not 0 < dim <= _MAX_DIM:
        raise InputError(f"{path} has {dim:,} numbers a word. There must be 1 to {_MAX_DIM:,}.")


def _binary_entries(stream: IO[bytes], path: str, count: int, dim: int) -> Iterator[_Entry]:
    _check_dim(dim, path)
    size = 4 * dim
    ahead = b""  # what has been read, and not yet used
    for number in range(1, count + 1):
        location = f"word {number:,}"
        ahead += stream.read(_MAX_WORD_BYTES + 1 + size - len(ahead))
        start = _start_of_vector(ahead, size)
        if not start and len(ahead) > _MAX_WORD_BYTES:
            raise InputError(
                f"{path}, {location}: longer than the limit of {_MAX_WORD_BYTES:,} bytes."
            )
        end = start + size
        if not start or len(ahead) < end:
            raise InputError(f"{path} is cut short: it has {number - 1:,} of its {count:,} words.")
        word = ahead[: start - 1].lstrip(b"\r\n").decode(errors="replace")
        if "\n" in word:
            raise InputError(
                f"{path}, {location}: {word!r:.60} is not a word. The vector before it is not"
                f" {dim:,} numbers of 32 bits, or its word holds a space. Save the vectors as text."
            )
        yield location, word, np.frombuffer(ahead[start:end], "<f4")
        ahead = ahead[end:]
    if (ahead + stream.read(4096)).strip():
        raise InputError(
            f"{path} holds more than the {count:,} words of {dim:,} numbers that its first line"
            " says. Correct that line."
        )


def _start_of_vector(entry: bytes, size: int) -> int:
    """Where the word and its space end, or 0 if they do not.

    The format ends a word at its first space, but people save phrases in it too. The rest of a
    phrase is text, and text that is read as floats gives numbers of absurd sizes.
    """
    starts = [entry.find(b" ", 0, _MAX_WORD_BYTES + 1) + 1]
    while more := _UP_TO_A_SPACE.match(entry, starts[-1], max(len(entry) - size, 0)):
        starts.append(more.end())
    if len(starts) > 1:
        for start in starts:
            sizes = np.abs(np.frombuffer(entry[start : start + size], "<f4"))
            if ((sizes == 0) | ((sizes > _SMALLEST) & (sizes < _LARGEST))).all():
                return start
    return starts[0]


def _non_blank_lines(text: IO[str], path: str) -> Iterator[tuple[int, str]]:
    blank = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if line.isspace():
            blank += 1
        if len(line) > MAX_LINE_CHARACTERS or blank > _MAX_BLANK_LINES:
            raise InputError(
                f"{path}, line {number}: past the limit of {MAX_LINE_CHARACTERS:,} characters a"
                f" line, or of {_MAX_BLANK_LINES:,} blank lines."
            )
        if not line.isspace():
            yield number, line.replace("\t", " ").lstrip("\ufeff").rstrip(" \n")


def _text_entries(text: IO[str], path: str) -> Iterator[_Entry]:
    lines = _non_blank_lines(text, path)
    first_number, first = next(lines, (0, ""))
    if not first_number:
        return
    if "\0" in first:
        raise InputError(
            f"{path} is neither UTF-8 text nor word2vec's binary format. If gensim saved it, write"
            " it again with save_word2vec_format."
        )
    header = _HEADER.fullmatch(first)
    dim = int(header[2]) if header else max(first.lstrip(" ").count(" "), 1)
    _check_dim(dim, path)
    if not header:
        lines = itertools.chain([(first_number, first)], lines)
    found = 0
    for number, line in lines:
        # A word may hold white space, so the numbers are counted from the right.
        word, *cells = line.rsplit(" ", dim)
        try:
            with np.errstate(over="ignore"):
                vector = np.array(cells, np.float32)
        except ValueError:
            vector = np.empty(0, np.float32)
        if len(vector) != dim or _SPARE_NUMBER.search(word):
            raise InputError(
                f"{path}, line {number}: expected a word and {dim:,} number(s), as line"
                f" {first_number} implies, with one space between each, not {line!r:.60}."
            )
        found += 1
        yield f"line {number}", word.strip(" ") or word, vector
    if header and found < int(header[1]):
        raise InputError(f"{path} is cut short: it has {found:,} of its {header[1]} words.")


def write_static_vectors(path: Name, table: StaticVectors) -> None:
    """In word2vec's format: binary for a name that ends in .bin, and otherwise text."""
    for word in table.words:
        if "\n" in word or "\r" in word:
            raise InputError(f"{path}: word2vec's format cannot hold the line end in {word!r:.60}.")
    with new_file(path) as temporary, temporary.open("wb") as file:
        is_binary = temporary.suffix.lower() == ".bin"
        file.write(b"%d %d\n" % table.vectors.shape)
        for word, vector in zip(table.words, table.vectors.astype("<f4", copy=False), strict=True):
            numbers = vector.tobytes() if is_binary else " ".join(map(str, vector)).encode()
            file.write(b"%s %s\n" % (word.encode(errors="backslashreplace"), numbers))
