"""A prepared corpus: one long stream of tokens, in memory-mapped shards.

The folder holds little-endian arrays with no headers:

    corpus.json        the format version, the counts and what the corpus was made from
    tokens-NNNNN.bin   uint32: a token's id, shifted left past three flags
    sentences.bin      int64: where each sentence begins, then the number of tokens
    documents.bin      int64: the same for documents
    spellings.bin      for ELMo, 48 bytes for each id. Ids past the vocabulary are unknown words
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.errors import InputError
from jaxemb.formats.storage import manifest, read_files, read_manifest, write_files
from jaxemb.text.characters import WORD_LENGTH, utf8
from jaxemb.text.subwords import TOKENIZER_FILES, Tokenizer
from jaxemb.text.vocabulary import Vocabulary, WordVocabulary

FORMAT_VERSION = 1
MANIFEST = "corpus.json"
SHARD_TOKENS = 1 << 28

FLAG_BITS = 3
BEGINS_WORD, BEGINS_SENTENCE, BEGINS_DOCUMENT = 1, 2, 4
SPELLING = f"S{WORD_LENGTH - 2}"


class Chunk(NamedTuple):
    """A stretch of the stream. Ids past the vocabulary count into its own `unknown_words`."""

    tokens: Int[np.ndarray, "tokens"]
    unknown_words: list[bytes]


def is_prepared(path: str) -> bool:
    return Path(path, MANIFEST).is_file()


class CorpusWriter:
    def __init__(self, folder: Path, vocabulary: Vocabulary, shard_tokens: int = SHARD_TOKENS):
        self._folder, self._vocabulary, self._shard_tokens = folder, vocabulary, shard_tokens
        self.counts = {"tokens": 0, "sentences": 0, "documents": 0, "spellings": 0}
        if isinstance(vocabulary, WordVocabulary):
            self._add_rows("spellings", np.array(list(map(utf8, vocabulary.words)), SPELLING))

    def add(self, chunk: Chunk) -> None:
        tokens, known = chunk.tokens, len(self._vocabulary)
        if chunk.unknown_words:
            shift = (self.counts["spellings"] - known) << FLAG_BITS
            tokens = np.where(tokens >> FLAG_BITS >= known, tokens + shift, tokens)
            self._add_rows("spellings", np.array(chunk.unknown_words, SPELLING))
            if self.counts["spellings"] >= 1 << (32 - FLAG_BITS):
                raise InputError("The corpus has too many unknown words: raise vocabulary.size.")
        for name, flag in (("sentences", BEGINS_SENTENCE), ("documents", BEGINS_DOCUMENT)):
            starts = np.flatnonzero(tokens & flag) + self.counts["tokens"]
            self._add_rows(name, starts.astype("<i8"))
        while len(tokens):
            shard, used = divmod(self.counts["tokens"], self._shard_tokens)
            part, tokens = np.split(tokens, [self._shard_tokens - used])
            self._append(f"tokens-{shard:05}", part.astype("<u4"))
            self.counts["tokens"] += len(part)

    def finish(self, origin: dict[str, Any]) -> None:
        for name in ("sentences", "documents"):
            self._append(name, np.array([self.counts["tokens"]], "<i8"))
        unit = "words" if isinstance(self._vocabulary, WordVocabulary) else "pieces"
        description = manifest(
            FORMAT_VERSION, unit=unit, shard_tokens=self._shard_tokens, origin=origin, **self.counts
        )
        write_files(self._folder, self._vocabulary.files() | {MANIFEST: description})

    def _add_rows(self, name: str, rows: np.ndarray) -> None:
        self._append(name, rows)
        self.counts[name] += len(rows)

    def _append(self, name: str, array: np.ndarray) -> None:
        with (self._folder / f"{name}.bin").open("ab") as file:
            file.write(array.tobytes())


class Corpus:
    def __init__(self, folder: Path):
        self.folder = folder
        keys = ("unit", "shard_tokens", "origin", "tokens", "sentences", "documents", "spellings")
        content = read_manifest(folder / MANIFEST, FORMAT_VERSION, *keys)
        self.origin: dict[str, Any] = content["origin"]
        self.size: int = content["tokens"]
        self._shard_tokens: int = content["shard_tokens"]
        self._shards = [
            self._map(f"tokens-{shard:05}", "<u4", min(self._shard_tokens, self.size - start))
            for shard, start in enumerate(range(0, self.size, self._shard_tokens))
        ]
        self.sentences = self._map("sentences", "<i8", content["sentences"] + 1)
        self.documents = self._map("documents", "<i8", content["documents"] + 1)
        files = read_files(folder, TOKENIZER_FILES)
        self.vocabulary: Vocabulary
        if content["unit"] == "words":
            self.vocabulary = WordVocabulary.from_files(files, str(folder))
            self.spellings = self._map("spellings", SPELLING, content["spellings"])
        else:
            self.vocabulary = Tokenizer.from_files(files, str(folder))

    def _map(self, name: str, dtype: str, length: int) -> np.ndarray:
        path = self.folder / f"{name}.bin"
        if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
            raise InputError(f"{path} is missing or has the wrong size. Prepare the corpus again.")
        return np.asarray(np.memmap(path, dtype, "r"))

    def tokens(self, positions: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Flagged tokens. A position outside the stream gives the nearest one inside."""
        if len(self._shards) == 1:
            return self._shards[0].take(positions, mode="clip")
        shards, offsets = np.divmod(np.clip(positions, 0, self.size - 1), self._shard_tokens)
        tokens = np.empty(positions.shape, np.uint32)
        for shard in np.flatnonzero(np.bincount(shards.ravel())):
            within = shards == shard
            tokens[within] = self._shards[shard][offsets[within]]
        return tokens


def start_of(boundaries: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The last boundary at or before each position."""
    return boundaries[np.searchsorted(boundaries, positions, side="right") - 1]


def next_boundary(boundaries: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The first boundary at or after each position, or else the end of the stream."""
    return boundaries.take(np.searchsorted(boundaries, positions), mode="clip")
