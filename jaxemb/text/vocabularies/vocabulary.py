"""The interface of word-level and subword vocabularies, and their fingerprints."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

from jaxemb.text.ragged import Ragged
from jaxemb.text.tokenizers import TOKENIZER_FILES, Tokenizer
from jaxemb.text.vocabularies.word_level import TARGET_FILE, WordVocabulary
from jaxemb.text.words import Text

VOCABULARY_FILES = (*TOKENIZER_FILES, TARGET_FILE)
"""All that a vocabulary of any kind may be stored in."""


class Vocabulary(Protocol):
    unit: ClassVar[str]
    """What its entries are. A prepared corpus stores this, and an architecture asks for it."""

    @classmethod
    def from_files(cls, files: Mapping[str, str], source: str) -> "Vocabulary":
        """The reverse of `files`. `source` names the folder in an error."""

    def files(self) -> dict[str, str]:
        """The name and content of each file that stores it."""

    def __len__(self) -> int: ...

    @property
    def entries(self) -> Sequence[str]:
        """The word or piece of each id."""

    @property
    def target(self) -> "Vocabulary | None":
        """For translation, the vocabulary of the target language."""

    @property
    def unknown(self) -> int:
        """The id for text that has no other."""

    def normalize(self, text: str) -> str:
        """The text as the vocabulary sees it: lower-cased, for example."""

    def split(self, texts: Sequence[Text]) -> list[list[str]]:
        """The entries that each text is read as."""

    def encode(self, texts: Sequence[str], pretokenized: bool) -> Ragged:
        """The ids of texts from a corpus, without special tokens."""

    def has_word(self, word: str) -> bool:
        """Whether a word in running text is read as one entry of its own."""

    def with_words(self, words: Sequence[str]) -> "Vocabulary":
        """A copy in which each of `words` is an entry, numbered after the old ones."""


UNITS: dict[str, type[Vocabulary]] = {kind.unit: kind for kind in (Tokenizer, WordVocabulary)}
"""Each kind of vocabulary, by its unit."""


def with_summary(vocabulary: Vocabulary, last: bool) -> Vocabulary:
    """With its class token where a model expects it. A word-level vocabulary has none."""
    return vocabulary.with_summary(last) if isinstance(vocabulary, Tokenizer) else vocabulary


def fingerprint(vocabulary: Vocabulary) -> str:
    """Equal for vocabularies that give the same ids the same meanings."""
    target = [list(vocabulary.target.entries)] if vocabulary.target else []
    return hash_json([*vocabulary.entries, *target])


def encoding_fingerprint(vocabulary: Vocabulary) -> str:
    """Equal for vocabularies that also give every text the same ids, and so can share a corpus."""
    rules = vocabulary.rules_hash if isinstance(vocabulary, Tokenizer) else None
    return hash_json([fingerprint(vocabulary), rules])


def tokenizer_fingerprint(vocabulary: Vocabulary) -> str:
    """Equal for vocabularies that also add the same special tokens and token types to a text."""
    layout = vocabulary.layout() if isinstance(vocabulary, Tokenizer) else None
    return hash_json([encoding_fingerprint(vocabulary), layout])


def hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
