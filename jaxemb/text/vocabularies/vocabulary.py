"""The two kinds of vocabulary, subword and word-level, and their fingerprints."""

from jaxemb.storage.cache import hash_json
from jaxemb.text.tokenizers import TOKENIZER_FILES, Tokenizer
from jaxemb.text.vocabularies.word_level import TARGET_FILE, WordVocabulary

VOCABULARY_FILES = (*TOKENIZER_FILES, TARGET_FILE)
"""All that a vocabulary of any kind may be stored in."""
Vocabulary = Tokenizer | WordVocabulary
"""Code that takes either uses only what both have, such as `entries`, `encode` and `files`."""
UNITS: dict[str, type[Vocabulary]] = {kind.unit: kind for kind in (Tokenizer, WordVocabulary)}
"""By what the entries are, which a prepared corpus stores and an architecture asks for."""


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
