"""A prepared corpus: one long stream of tokens, in shards that are read only where needed.

corpus.json   the format version, each shard's counts, and what the corpus was made from
part-*.bin    four little-endian arrays, one after another:
                uint32 for each token: its id, shifted left past three flags
                uint32 for each sentence: the token of this shard that it begins at
                uint32 for each document: the same
                48 bytes for each of ELMo's unknown words, which the ids past the vocabulary count
index.bin     int64: where each shard's every 1,024th sentence begins in the whole stream, and
              then the same for documents

In a corpus of sentence pairs, a document is a source and its translation. The translation's ids
are those of target_vocab.txt.

A document's pieces are those that its tokenizer gives the whole document. Format 2 has the same
layout, but each sentence was stripped of white space and tokenized alone.

Format 1 also has each array whole, in files of its own: tokens-NNNNN.bin, sentences.bin and
documents.bin as int64, and spellings.bin, which begins with the vocabulary's own words.
"""

import functools
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
from etils import epath
from jaxtyping import Int

from jaxemb.errors import InputError
from jaxemb.formats.decoding import read_errors
from jaxemb.formats.manifests import manifest, read_files, read_manifest
from jaxemb.pretraining.corpus.paged import FileSpan, PagedArray
from jaxemb.storage.paths import Name, filesystem, locate
from jaxemb.storage.resumable import check_finished
from jaxemb.storage.writing import staged, write_files
from jaxemb.text.characters import WORD_LENGTH, utf8
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.vocabulary import UNITS, VOCABULARY_FILES, Vocabulary

FORMAT_VERSION = 3
WHOLE_DOCUMENTS_SINCE = 3
MANIFEST = "corpus.json"
_INDEX = "index.bin"

FLAG_BITS = 3
BEGINS_WORD, BEGINS_SENTENCE, BEGINS_DOCUMENT = 1, 2, 4
SPELLING = f"S{WORD_LENGTH - 2}"
INDEX_STRIDE = 1024  # `PagedArray.search` needs this to be at most the length of a page.

BLOCK_TOKENS = 1 << 14
MOST_UNBLOCKED_TOKENS = 1 << 22  # So few stay in memory, and can be shuffled freely.
_ITEM_BYTES = {"tokens": 4, "sentences": 4, "documents": 4, "spellings": WORD_LENGTH - 2}
_FLAGS = {"sentences": BEGINS_SENTENCE, "documents": BEGINS_DOCUMENT}


def write_shard(tokens: np.ndarray, spellings: np.ndarray, path: Path) -> dict[str, Any]:
    """Returns what `write_description` needs to know of it."""
    starts = {name: np.flatnonzero(tokens & flag).astype("<u4") for name, flag in _FLAGS.items()}
    arrays = {"tokens": tokens.astype("<u4"), **starts, "spellings": spellings.astype(SPELLING)}
    path.write_bytes(b"".join(array.tobytes() for array in arrays.values()))
    index = {name: array[::INDEX_STRIDE].tolist() for name, array in starts.items()}
    return {name: len(array) for name, array in arrays.items()} | {"index": index}


def write_description(
    folder: epath.Path,
    version: int,
    shards: Sequence[Mapping[str, Any]],
    vocabulary: Vocabulary,
    **facts: object,
) -> None:
    origins = np.cumsum([0, *(shard["tokens"] for shard in shards)])
    index = [
        np.array(shard["index"][name], "<i8") + origin
        for name in _FLAGS
        for shard, origin in zip(shards, origins, strict=False)
    ]
    with staged(folder / _INDEX) as temporary:
        temporary.write_bytes(np.concatenate(index).tobytes())
    description = manifest(
        version,
        unit=vocabulary.unit,
        **{name: sum(shard[name] for shard in shards) for name in _ITEM_BYTES},
        block_tokens=BLOCK_TOKENS if origins[-1] > MOST_UNBLOCKED_TOKENS else None,
        **facts,
        parts=[{key: shard[key] for key in ("file", *_ITEM_BYTES)} for shard in shards],
    )
    write_files(folder, vocabulary.files() | {MANIFEST: description})


def _indexed_numbers(shard_starts: np.ndarray) -> np.ndarray:
    """Which boundaries are in the index: each shard's first, and every INDEX_STRIDE-th after it."""
    return np.concatenate([np.arange(*ends, INDEX_STRIDE) for ends in pairwise(shard_starts)])


class Boundaries:
    """Where the sentences begin, or the documents. Only a sparse index of them is in memory."""

    def __init__(self, starts: PagedArray, numbers: np.ndarray, positions: np.ndarray, end: int):
        self._starts = starts
        self._end = end
        self.indexed_numbers = np.append(numbers, len(starts))
        self.indexed_positions = np.append(positions, end)

    def __len__(self) -> int:
        return len(self._starts)

    def between(self, first: int, last: int) -> np.ndarray:
        """The starts of those from `first` up to `last`, and the end of them all."""
        starts = self._starts.read(first, last + 1)
        return np.append(starts, self._end) if last == len(self) else starts

    def start_of(self, positions: np.ndarray) -> np.ndarray:
        """The last boundary at or before each position."""
        return self._around(positions)[0]

    def next(self, positions: np.ndarray) -> np.ndarray:
        """The first boundary at or after each position, or else the end of the stream."""
        after = self._around(np.clip(positions - 1, 0, self._end - 1))[1]
        return np.where(positions > 0, after, 0)

    def token_at_slot(self, slots: np.ndarray, gap: int) -> np.ndarray:
        """The first token at or after each slot, if `gap` empty slots stand at each boundary.

        Slot 0 is the first token's. A slot past the last token gives the end of the stream.
        """
        indexed_slots = self.indexed_positions + gap * self.indexed_numbers
        entry = np.searchsorted(indexed_slots[:-1], slots, side="right") - 1
        number = self.indexed_numbers[entry]
        last = self.indexed_numbers[entry + 1] - 1
        while (number < last).any():
            middle = (number + last + 1) // 2
            has_begun = self._starts.take(middle) + gap * middle <= slots
            number, last = np.where(has_begun, (middle, last), (number, middle - 1))
        following = np.where(number + 1 < len(self), self._starts.take(number + 1), self._end)
        return np.minimum(slots - gap * number, following)

    def _around(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The boundaries on each side: found roughly in the index, then within its stride."""
        entry = np.searchsorted(self.indexed_positions, positions, side="right") - 1
        number = self.indexed_numbers[entry]
        last = self.indexed_numbers[entry + 1] - 1
        number = self._starts.search(number, last, positions)
        before, after = self._starts.take(np.stack([number, np.minimum(number + 1, last)]))
        return before, np.where(number < last, after, self.indexed_positions[entry + 1])


class Corpus:
    def __init__(self, name: Name):
        self.folder = folder = locate(name)
        check_finished(folder)
        content = read_manifest(folder / MANIFEST, FORMAT_VERSION, "unit", "origin", *_ITEM_BYTES)
        self.version: int = content["format_version"]
        self.origin: dict[str, Any] = content["origin"]
        self.size: int = content["tokens"]
        self.block_tokens: int | None = content.get("block_tokens")
        """If set, training reads blocks of this size, so that it reads few pages at a time."""
        files = read_files(folder, VOCABULARY_FILES)
        with read_errors(str(folder)):
            listing = filesystem(folder).ls(str(folder), detail=True)
        self._sizes = {Path(entry["name"]).name: entry["size"] for entry in listing}
        try:
            self.vocabulary = UNITS[content["unit"]].from_files(files, str(folder))
            if self.version == 1:
                self._open_format_1(content)
            else:
                self._open_shards(content)
        except (KeyError, TypeError):
            raise InputError(f"{folder / MANIFEST} is damaged.") from None

    def _file(self, name: str, size: int) -> str:
        path = f"{self.folder}/{name}"
        if self._sizes.get(name) != size:
            raise InputError(f"{path} is missing or has the wrong size. Prepare the corpus again.")
        return path

    def _open_shards(self, content: dict[str, Any]) -> None:
        spans: dict[str, list[FileSpan]] = {name: [] for name in _ITEM_BYTES}
        origin = 0
        for shard in content["parts"]:
            sizes = [shard[name] * size for name, size in _ITEM_BYTES.items()]
            path = self._file(shard["file"], sum(sizes))
            for number, name in enumerate(_ITEM_BYTES):
                shift = origin if name in _FLAGS else 0
                spans[name].append(FileSpan(path, sum(sizes[:number]), shard[name], shift))
            origin += shard["tokens"]
        starts = {
            name: np.cumsum([0, *(span.length for span in found)]) for name, found in spans.items()
        }
        self._shard_starts = starts["tokens"]
        self._shard_spellings = starts["spellings"]
        self._tokens = PagedArray(spans["tokens"], "<u4", "u4", BLOCK_TOKENS)
        self._spellings = PagedArray(spans["spellings"], SPELLING, SPELLING)
        boundaries = {name: PagedArray(spans[name], "<u4", "i8") for name in _FLAGS}
        sentences, documents = (_indexed_numbers(starts[name]) for name in _FLAGS)
        count = len(sentences) + len(documents)
        index = PagedArray([FileSpan(self._file(_INDEX, 8 * count), 0, count)], "<i8", "i8")
        positions = np.split(index.read(0, count), [len(sentences)])
        self.sentences = Boundaries(boundaries["sentences"], sentences, positions[0], self.size)
        self.documents = Boundaries(boundaries["documents"], documents, positions[1], self.size)

    def _open_format_1(self, content: dict[str, Any]) -> None:
        shard_size = content["shard_tokens"]
        lengths = [min(shard_size, self.size - start) for start in range(0, self.size, shard_size)]
        shards = [
            FileSpan(self._file(f"tokens-{shard:05}.bin", 4 * length), 0, length)
            for shard, length in enumerate(lengths)
        ]
        self._tokens = PagedArray(shards, "<u4", "u4")
        self.sentences, self.documents = (self._index(name, content[name]) for name in _FLAGS)
        if rows := content["spellings"]:
            known = len(self.vocabulary)
            size = _ITEM_BYTES["spellings"]
            unknown = FileSpan(self._file("spellings.bin", size * rows), size * known, rows - known)
            self._spellings = PagedArray([unknown], SPELLING, SPELLING)
            self._shard_starts = self._shard_spellings = np.zeros(1, int)

    def _index(self, name: str, count: int) -> Boundaries:
        """Format 1 has no index, so one is made by reading the boundaries through."""
        path = self._file(f"{name}.bin", 8 * (count + 1))
        starts = PagedArray([FileSpan(path, 0, count)], "<i8", "i8")
        step = INDEX_STRIDE << 10
        found = [starts.read(at, at + step)[::INDEX_STRIDE].copy() for at in range(0, count, step)]
        numbers = np.arange(0, count, INDEX_STRIDE)
        return Boundaries(starts, numbers, np.concatenate(found), self.size)

    @property
    def tokenizer(self) -> Tokenizer:
        """The vocabulary of a corpus of pieces."""
        return cast(Tokenizer, self.vocabulary)

    def tokens(self, positions: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Flagged tokens. A position outside the stream gives the nearest one inside."""
        return self._tokens.take(positions)

    def breaks(self, positions: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """How good each position is to cut at: best before a sentence, then before a word."""
        return self.tokens(positions) & (BEGINS_SENTENCE | BEGINS_WORD)

    def rows_per_block(self, length: int) -> int | None:
        return self.block_tokens and max(self.block_tokens // length, 1)

    def words(self, start: int, stop: int) -> tuple[Int[np.ndarray, "words"], np.ndarray]:
        """ELMo's words in a range within one shard, and the spellings of the unknown ones.

        Ids past the vocabulary count into those spellings.
        """
        ids = (self._tokens.read(start, stop) >> FLAG_BITS).astype(int)
        known = len(self.vocabulary)
        unknown = ids[ids >= known] - known
        if not len(unknown):
            return ids, np.empty(0, SPELLING)
        shard = np.searchsorted(self._shard_starts, start, side="right") - 1
        first = self._shard_spellings[shard]
        spellings = self._spellings.read(first + unknown.min(), first + unknown.max() + 1)
        return np.where(ids >= known, ids - unknown.min(), ids), spellings

    @functools.cached_property
    def known_spellings(self) -> np.ndarray:
        return np.array(list(map(utf8, self.vocabulary.entries)), SPELLING)
