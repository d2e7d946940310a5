"""Vocabularies made from word counts: WordPiece and BPE, and whole words for ELMo's softmax."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Mapping

from jaxemb.errors import ConfigError, ModelError
from jaxemb.text.merges import CONTINUES, letters, merge_pairs
from jaxemb.text.subwords import CONTROL_PIECES, Tokenizer, building

_MAX_DISTINCT_WORDS = 1_000_000  # rarer words than these sway no merge
_MAX_WORD = 100  # characters. WordPiece reads a longer word as unknown


class WordVocabulary:
    """The words that ELMo predicts: three markers, then the rest by falling frequency.

    The markers are found by position, so a text's own "<S>" is an ordinary word.
    """

    unit = "words"
    MARKERS = ("<S>", "</S>", "<UNK>")
    BEGIN, END, UNKNOWN = range(3)

    def __init__(self, words: Iterable[str]):
        self.words = [*self.MARKERS, *words]
        self.ids = dict(itertools.islice(zip(self.words, itertools.count()), 3, None))

    @classmethod
    def by_frequency(cls, words: Iterable[str], counts: Mapping[str, int]) -> "WordVocabulary":
        """Sampled softmax takes a word's rank for its frequency, so the order matters."""
        distinct = set(words) - {"", *cls.MARKERS}
        return cls(sorted(distinct, key=lambda word: (-counts.get(word, 0), word)))

    @classmethod
    def most_frequent(cls, counts: Mapping[str, int], size: int) -> "WordVocabulary":
        return cls(cls.by_frequency(counts, counts).words[len(cls.MARKERS) : size])

    @classmethod
    def from_files(cls, files: Mapping[str, str], source: str) -> "WordVocabulary":
        if "vocab.txt" not in files:
            raise ModelError(f"{source} has lost its vocab.txt.")
        return cls(files["vocab.txt"].split("\n")[len(cls.MARKERS) : -1])

    def files(self) -> dict[str, str]:
        return {"vocab.txt": "".join(f"{word}\n" for word in self.words)}

    def __len__(self) -> int:
        return len(self.words)


Vocabulary = Tokenizer | WordVocabulary
UNITS: dict[str, type[Vocabulary]] = {kind.unit: kind for kind in (Tokenizer, WordVocabulary)}
"""Each kind of vocabulary, by what its entries are."""


def fingerprint(vocabulary: Vocabulary) -> str:
    """Equal for vocabularies that give the same ids the same meanings."""
    if isinstance(vocabulary, WordVocabulary):
        entries = vocabulary.words
    else:
        entries = [vocabulary.piece(index) for index in range(len(vocabulary))]
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


def too_small(size: int, least: int) -> ConfigError:
    return ConfigError(
        f"A vocabulary of {size:,} cannot hold this corpus's characters:"
        f" the least size is {least:,}."
    )


def train_by_merging(
    counts: Mapping[str, int], size: int, is_wordpiece: bool, lowercase: bool, strip_accents: bool
) -> Tokenizer:
    """A tokenizer of at most `size` pieces, from counts of the strings between white space."""
    splitter = Tokenizer.wordpiece([], lowercase, strip_accents)
    words: Counter[str] = Counter()
    for string, count in counts.items():
        for word in splitter.normalized_words(string):
            words[word[:_MAX_WORD]] += count
    mark = CONTINUES if is_wordpiece else ""
    alphabet = sorted({letter for word in words for letter in letters(word, mark)})
    pieces = dict.fromkeys([*CONTROL_PIECES, *alphabet])
    if size < len(pieces):
        raise too_small(size, len(pieces))
    best = merge_pairs(dict(words.most_common(_MAX_DISTINCT_WORDS)), mark, is_wordpiece)
    merges = []
    while len(pieces) < size and (merged := next(best, None)):
        pieces[merged.piece] = None
        merges.append((merged.left, merged.right))
    if is_wordpiece:
        return Tokenizer.wordpiece(list(pieces), lowercase, strip_accents)
    return Tokenizer(building.bpe(list(pieces), merges, lowercase, strip_accents))
