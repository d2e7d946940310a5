"""The two kinds of input of a word-level model: its words' characters, or their ids.

Each has the name of the module's `argument` for it, the `boundaries` that begin and end a sentence,
and `caveats` about the words that it truncates or does not know.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jaxemb.errors import Caveats
from jaxemb.text import characters
from jaxemb.text.vocabularies.word_level import WordVocabulary


class Spellings:
    argument = "character_ids"

    def __init__(self, length: int):
        self._length = length
        self.boundaries = characters.spell_boundaries(length)

    def encode(self, words: Sequence[str]) -> Int[np.ndarray, "words characters"]:
        # Spelling is slow beside an accelerator, so each distinct word is spelled once.
        rows = {word: row for row, word in enumerate(dict.fromkeys(words))}
        spellings = characters.spell(list(map(characters.utf8, rows)), self._length)
        return spellings[[rows[word] for word in words]]

    def caveats(self, words: Sequence[str]) -> Caveats:
        return characters.cut_words(words, self._length)


class WordIds:
    """A word that the vocabulary lacks is tried in lower case."""

    argument = "word_ids"
    boundaries = np.array([WordVocabulary.BEGIN, WordVocabulary.END], np.int32)

    def __init__(self, vocabulary: WordVocabulary, reads_unknown: bool = False):
        """`reads_unknown` says that the model has learned a vector for the unknown word."""
        self._ids = vocabulary.ids
        self._reads_unknown = reads_unknown

    def encode(self, words: Sequence[str]) -> Int[np.ndarray, "words"]:
        find = self._ids.get
        ids = [find(word) or find(word.lower(), WordVocabulary.UNKNOWN) for word in words]
        return np.array(ids, np.int32)

    def caveats(self, words: Sequence[str]) -> Caveats:
        count = int((self.encode(words) == WordVocabulary.UNKNOWN).sum())
        fate = "They are read as <UNK>" if self._reads_unknown else "Their vectors are zeros"
        return Caveats({f"word(s) are not in the model's vocabulary. {fate}.": count})


WordTokens = Spellings | WordIds
