"""The two ways in which a model of words is given them: spelled out, or by their ids."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Int

from jaxemb.errors import warn
from jaxemb.text import characters
from jaxemb.text.vocabularies.word_level import WordVocabulary


class WordTokens(Protocol):
    argument: str
    """What the module's call names them."""
    markers: Int[np.ndarray, "2 ..."]
    """The tokens that begin and end a sentence, for a model that wants them."""

    def encode(self, words: Sequence[str]) -> Int[np.ndarray, "words ..."]: ...

    def count_lost(self, words: Sequence[str]) -> int:
        """How many of the words their tokens do not tell in full."""

    def warn_of_lost(self, count: int) -> None: ...


class Spellings:
    argument = "character_ids"

    def __init__(self, length: int):
        self._length, self.markers = length, characters.spell_markers(length)

    def encode(self, words: Sequence[str]) -> Int[np.ndarray, "words characters"]:
        return characters.spell(list(map(characters.utf8, words)), self._length)

    def count_lost(self, words: Sequence[str]) -> int:
        return characters.count_cut(map(characters.utf8, words), self._length)

    def warn_of_lost(self, count: int) -> None:
        characters.warn_of_cut_words(count, self._length)


class WordIds:
    """A word that the vocabulary lacks is tried in lower case."""

    argument = "word_ids"
    markers = np.array([WordVocabulary.BEGIN, WordVocabulary.END], np.int32)

    def __init__(self, vocabulary: WordVocabulary, reads_unknown: bool = False):
        """`reads_unknown` says that the model has learned a vector for the unknown word."""
        self._ids, self._reads_unknown = vocabulary.ids, reads_unknown

    def encode(self, words: Sequence[str]) -> Int[np.ndarray, "words"]:
        find, unknown = self._ids.get, WordVocabulary.UNKNOWN
        return np.array([find(word) or find(word.lower(), unknown) for word in words], np.int32)

    def count_lost(self, words: Sequence[str]) -> int:
        return int((self.encode(words) == WordVocabulary.UNKNOWN).sum())

    def warn_of_lost(self, count: int) -> None:
        if count:
            fate = "They are read as <UNK>" if self._reads_unknown else "Their vectors are zeros"
            warn(f"{count:,} word(s) are not in the model's vocabulary. {fate}.")
