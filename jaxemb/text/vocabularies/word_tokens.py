"""The two ways in which a model of words is given them: spelled out, or by their ids."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Int

from jaxemb.errors import Caveats
from jaxemb.text import characters
from jaxemb.text.vocabularies.word_level import WordVocabulary


class WordTokens(Protocol):
    argument: str
    """What the module's call names them."""
    boundaries: Int[np.ndarray, "2 ..."]
    """The tokens that begin and end a sentence, for a model that wants them."""

    def encode(self, words: Sequence[str]) -> Int[np.ndarray, "words ..."]: ...

    def caveats(self, words: Sequence[str]) -> Caveats:
        """Of the words that their tokens do not tell in full."""


class Spellings:
    argument = "character_ids"

    def __init__(self, length: int):
        self._length, self.boundaries = length, characters.spell_boundaries(length)

    def encode(self, words: Sequence[str]) -> Int[np.ndarray, "words characters"]:
        return characters.spell(list(map(characters.utf8, words)), self._length)

    def caveats(self, words: Sequence[str]) -> Caveats:
        return characters.cut_words(map(characters.utf8, words), self._length)


class WordIds:
    """A word that the vocabulary lacks is tried in lower case."""

    argument = "word_ids"
    boundaries = np.array([WordVocabulary.BEGIN, WordVocabulary.END], np.int32)

    def __init__(self, vocabulary: WordVocabulary, reads_unknown: bool = False):
        """`reads_unknown` says that the model has learned a vector for the unknown word."""
        self._ids, self._reads_unknown = vocabulary.ids, reads_unknown

    def encode(self, words: Sequence[str]) -> Int[np.ndarray, "words"]:
        find, unknown = self._ids.get, WordVocabulary.UNKNOWN
        return np.array([find(word) or find(word.lower(), unknown) for word in words], np.int32)

    def caveats(self, words: Sequence[str]) -> Caveats:
        count = int((self.encode(words) == WordVocabulary.UNKNOWN).sum())
        fate = "They are read as <UNK>" if self._reads_unknown else "Their vectors are zeros"
        return Caveats({f"word(s) are not in the model's vocabulary. {fate}.": count})
