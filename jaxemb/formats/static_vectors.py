"""GloVe and word2vec files: one vector for each word."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS, open_bytes, reading
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import staged

_HEADER = re.compile(r"\s*([0-9]{1,18})\s+([0-9]{1,18})\s*")
_NUMBERS = re.compile(rb"[-+.\deE \t\r]{3,}")
_SPARE_NUMBER = re.compile(r" (-?\d*\.\d{2,}|-\d+\.\d)([eE][-+]?\d+)?$")  # not "web 2.0"
_MAX_DIM = 65_536
_MAX_WORD_BYTES = 10_000
_MAX_BLANK_LINES = 100_000
_BROKEN = "\ufffd"


class StaticVectors(NamedTuple):
    words: list[str]
    vectors: Float[np.ndarray, "words dim"]


class _Entry(NamedTuple):
    place: str
    word: str
    vector: Float[np.ndarray, " dim"]


def read_static_vectors(path: str) -> StaticVectors:
    """GloVe's text, or word2vec's text or binary. The first vector of a repeated word counts."""
    first: dict[str, np.ndarray] = {}
    broken, first_broken = 0, ""
    with reading(path), open_bytes(path) as stream:
        for place, word, vector in _entries(stream, path):
            if not np.isfinite(vector).all():
                raise InputError(f"{path}, {place}: the numbers are not finite.")
            first.setdefault(word, vector)
            if _BROKEN in word:
                broken, first_broken = broken + 1, first_broken or f"{place}, {word!r:.60}"
    if not first:
        raise InputError(f"{path} holds no vectors.")
    if broken:  # word2vec's own tool cuts long words by bytes, even inside a letter
        warn(
            f"{path}: {broken:,} word(s) are not valid UTF-8, and have {_BROKEN} in place of the"
            f" bad bytes. The first: {first_broken}. If there are many, save the file as UTF-8."
        )
    return StaticVectors(list(first), np.stack(list(first.values())))


def _entries(stream: io.BufferedReader, path: str) -> Iterator[_Entry]:
    head = stream.peek(4096)[:4096]
    line, _, body = head.partition(b"\n")
    header = _HEADER.fullmatch(line.decode("latin-1"))
    # In text, numbers follow the first word, and they are written in few characters.
    after_word = re.sub(rb"^\s*\S*", b"", body).partition(b"\n")[0]
    if header and not _NUMBERS.fullmatch(after_word) and _is_binary(body):
        stream.readline()
        yield from _binary_entries(stream, path, int(header[1]), int(header[2]))
    else:
        with io.TextIOWrapper(stream, json.detect_encoding(head), "replace") as text:
            yield from _text_entries(text, path)


def _is_binary(sample: bytes) -> bool:
    """Floats soon hold a control byte or a broken character."""
    return bool(re.search("[\x00-\x08\x0e-\x1f\ufffd]", sample.decode(errors="replace")[:-3]))


def _check_dim(dim: int, path: str) -> None:
    if not 0 < dim <= _MAX_DIM:
        raise InputError(f"{path} has {dim:,} numbers a word. There must be 1 to {_MAX_DIM:,}.")


def _binary_entries(stream: IO[bytes], path: str, count: int, dim: int) -> Iterator[_Entry]:
    _check_dim(dim, path)
    for number in range(1, count + 1):
        word = bytearray()
        while (letter := stream.read(1)) not in (b" ", b""):
            word += letter
            if len(word) > _MAX_WORD_BYTES:
                raise InputError(
                    f"{path}, word {number:,}: longer than the limit of {_MAX_WORD_BYTES:,} bytes."
                )
        numbers = stream.read(4 * dim)
        if len(numbers) < 4 * dim:
            raise InputError(f"{path} is cut short: it has {number - 1:,} of its {count:,} words.")
        text = word.lstrip(b"\n").decode(errors="replace")
        yield _Entry(f"word {number:,}", text, np.frombuffer(numbers, "<f4"))
    if stream.read(4096).strip():
        raise InputError(
            f"{path} holds more than the {count:,} words of {dim:,} numbers that its first line"
            " says. Correct that line."
        )


def _filled_lines(text: IO[str], path: str) -> Iterator[tuple[int, str]]:
    blank = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        blank += line.isspace()
        if len(line) > MAX_LINE_CHARACTERS or blank > _MAX_BLANK_LINES:
            raise InputError(
                f"{path}, line {number}: past the limit of {MAX_LINE_CHARACTERS:,} characters a"
                f" line, or of {_MAX_BLANK_LINES:,} blank lines."
            )
        if not line.isspace():
            yield number, line.replace("\t", " ").lstrip("\ufeff").rstrip(" \n")


def _text_entries(text: IO[str], path: str) -> Iterator[_Entry]:
    lines = _filled_lines(text, path)
    if not (first := next(lines, None)):
        return
    header, found = _HEADER.fullmatch(first[1]), 0
    dim = int(header[2]) if header else max(first[1].lstrip(" ").count(" "), 1)
    _check_dim(dim, path)
    for number, line in lines if header else itertools.chain([first], lines):
        # A word may hold white space, so the numbers are counted from the right.
        word, *cells = line.rsplit(" ", dim)
        try:
            with np.errstate(over="ignore"):
                vector = np.array(cells, np.float32)
        except ValueError:
            vector = np.empty(0, np.float32)
        if len(vector) != dim or _SPARE_NUMBER.search(word):
            raise InputError(
                f"{path}, line {number}: expected a word and {dim:,} number(s), as line {first[0]}"
                f" implies, with one space between each, not {line!r:.60}."
            )
        found += 1
        yield _Entry(f"line {number}", word.strip(" ") or word, vector)
    if header and found < int(header[1]):
        raise InputError(f"{path} is cut short: it has {found:,} of its {header[1]} words.")


def write_static_vectors(path: Name, table: StaticVectors) -> None:
    """In word2vec's format: binary for a name that ends in .bin, and otherwise text."""
    with staged(path) as temporary, temporary.open("wb") as file:
        file.write(b"%d %d\n" % table.vectors.shape)
        for word, vector in zip(table.words, table.vectors.astype("<f4"), strict=True):
            is_binary = temporary.suffix.lower() == ".bin"
            numbers = vector.tobytes() if is_binary else " ".join(map(str, vector)).encode()
            file.write(b"%s %s\n" % (word.encode(errors="backslashreplace"), numbers))
