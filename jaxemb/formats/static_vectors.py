"""GloVe and word2vec files: one vector for each word."""

import itertools
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemb.errors import InputError
from jaxemb.formats.decoding import open_bytes, read_lines, reading
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import staged

_HEADER = re.compile(r"\s*(\d+)\s+(\d+)\s*")
_NUMBERS = re.compile(rb"[-+.\deE \t\r]{3,}")
_MAX_DIM = 65_536


class StaticVectors(NamedTuple):
    words: list[str]
    vectors: Float[np.ndarray, "words dim"]


def read_static_vectors(path: str) -> StaticVectors:
    """GloVe's text, or word2vec's text or binary. The first vector of a repeated word counts."""
    with reading(path), open_bytes(path) as stream:
        header = _HEADER.fullmatch(stream.readline(64).decode("latin-1"))
        # In text, numbers follow the first word, and they are written in few characters.
        after_word = stream.peek(4096).lstrip().partition(b" ")[2].partition(b"\n")[0]
        if header and not _NUMBERS.fullmatch(after_word) and _is_binary(stream.peek(4096)):
            entries = list(_binary_entries(stream, path, int(header[1]), int(header[2])))
        else:
            entries = list(_text_entries(path))
    if not entries:
        raise InputError(f"{path} holds no vectors.")
    first: dict[str, np.ndarray] = {}
    for word, vector in entries:
        first.setdefault(word, vector)
    vectors = np.stack(list(first.values()))
    if not np.isfinite(vectors).all():
        raise InputError(f"{path} holds numbers that are not finite.")
    return StaticVectors(list(first), vectors)


def _is_binary(sample: bytes) -> bool:
    """Floats soon hold a control byte or a broken character."""
    return bool(re.search("[\x00-\x08\x0e-\x1f\ufffd]", sample.decode(errors="replace")[:-3]))


def _binary_entries(
    stream: IO[bytes], path: str, count: int, dim: int
) -> Iterator[tuple[str, np.ndarray]]:
    if dim > _MAX_DIM:
        raise InputError(f"{path} claims {dim:,} numbers a word. The limit is {_MAX_DIM:,}.")
    for number in range(count):
        word = bytearray()
        while (letter := stream.read(1)) not in (b" ", b""):
            word += letter
        numbers = stream.read(4 * dim)
        if len(numbers) < 4 * dim:
            raise InputError(f"{path} is cut short: it has {number:,} of its {count:,} words.")
        yield word.lstrip(b"\n").decode(errors="replace"), np.frombuffer(numbers, "<f4")


def _text_entries(path: str) -> Iterator[tuple[str, np.ndarray]]:
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    first = next(lines, None)
    if not first:
        return
    header, found = _HEADER.fullmatch(first[1]), 0
    dim = int(header[2]) if header else len(first[1].split()) - 1
    for number, line in lines if header else itertools.chain([first], lines):
        # A word may hold white space, so the numbers are counted from the right.
        cells = line.replace("\t", " ").rstrip(" ").rsplit(" ", dim)
        try:
            vector = np.array(cells[1:], np.float32)
        except ValueError:
            vector = np.empty(0, np.float32)
        if not dim or len(vector) != dim:
            raise InputError(f"{path}, line {number}: expected a word and {dim or 'its'} numbers.")
        found += 1
        yield cells[0], vector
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
