"""A vocabulary of whole words, such as those that ELMo predicts."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NoReturn

import numpy as np

from jaxemb.errors import ConfigError, ModelError
from jaxemb.text.ragged import Ragged, by_distinct_strings
from jaxemb.text.words import Text, split_words

TARGET_FILE = "target_vocab.txt"


class WordVocabulary:
    """Three special tokens, and then the words by falling frequency.

    The special tokens are found by position, so a text's own "<S>" is an ordinary word.
    For translation, `target` is the vocabulary of the target language.
    """

    unit: ClassVar[str] = "words"
    SPECIAL_TOKENS = ("<S>", "</S>", "<UNK>")
    BEGIN, END, UNKNOWN = range(3)
    unknown = UNKNOWN

    def __init__(self, words: Iterable[str], target: "WordVocabulary | None" = None):
        self.target = target
        self.words = [*self.SPECIAL_TOKENS, *words]
        self.ids = {word: index for index, word in enumerate(self.words) if index > self.UNKNOWN}

    @classmethod
    def by_frequency(cls, words: Iterable[str], counts: Mapping[str, int]) -> "WordVocabulary":
        """Sampled softmax takes a word's rank for its frequency, so the order matters."""
        # A NUL character would make vocab.txt unreadable as text.
        distinct = {word for word in words if "\0" not in word} - {"", *cls.SPECIAL_TOKENS}
        return cls(sorted(distinct, key=lambda word: (-counts.get(word, 0), word)))

    @classmethod
    def most_frequent(cls, counts: Mapping[str, int], size: int) -> "WordVocabulary":
        return cls(cls.by_frequency(counts, counts).words[len(cls.SPECIAL_TOKENS) : size])

    @classmethod
    def recognizes(cls, vocab_txt: str) -> bool:
        return vocab_txt.startswith("".join(f"{token}\n" for token in cls.SPECIAL_TOKENS))

    @classmethod
    def from_files(cls, files: Mapping[str, str], source: str) -> "WordVocabulary":
        if "vocab.txt" not in files:
            raise ModelError(f"{source} has lost its vocab.txt.")

        def words(name: str) -> list[str]:
            return files[name].split("\n")[len(cls.SPECIAL_TOKENS) : -1]

        return cls(words("vocab.txt"), cls(words(TARGET_FILE)) if TARGET_FILE in files else None)

    def files(self) -> dict[str, str]:
        target = {TARGET_FILE: self.target.files()["vocab.txt"]} if self.target else {}
        return {"vocab.txt": "".join(f"{word}\n" for word in self.words), **target}

    def __len__(self) -> int:
        return len(self.words)

    @property
    def entries(self) -> list[str]:
        return self.words

    def normalize(self, text: str) -> str:
        return text

    def split(self, texts: Sequence[Text]) -> list[list[str]]:
        unknown = self.words[self.UNKNOWN]
        return [[word if word in self.ids else unknown for word in text.words] for text in texts]

    def encode(self, texts: Sequence[str], pretokenized: bool) -> Ragged:
        """An unknown word gets an id past the vocabulary, since ELMo reads its spelling."""
        unknown: defaultdict[str, int] = defaultdict(itertools.count(len(self)).__next__)

        def look_up(strings: list[str]) -> Ragged:
            rows = [split_words(string, pretokenized) for string in strings]
            ids = np.array([self.ids.get(word) or unknown[word] for row in rows for word in row])
            sizes = np.array(list(map(len, rows)))
            return Ragged(ids, np.ones(len(ids), bool), sizes, list(unknown))

        return by_distinct_strings(texts, look_up)

    def has_word(self, word: str) -> bool:
        return word in self.ids

    def with_words(self, words: Sequence[str]) -> NoReturn:
        raise ConfigError(
            "vocabulary.add is for pieces. This model takes its words from the corpus."
        )
