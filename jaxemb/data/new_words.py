"""Giving a vocabulary the words of a domain."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxemb.errors import ConfigError
from jaxemb.formats.decoding import read_lines
from jaxemb.progress import say
from jaxemb.text.subwords import Tokenizer
from jaxemb.text.vocabulary import Vocabulary

_MAX_NEW_WORDS = 1_000_000


def with_added_words(vocabulary: Vocabulary, words: str | Sequence[str] | None) -> Vocabulary:
    """`words` is a list, or the name of a file that has one on each line."""
    if not words:
        return vocabulary
    if not isinstance(vocabulary, Tokenizer):
        raise ConfigError("vocabulary.add is for encoders. ELMo takes new words from the corpus.")
    lines = read_lines(words) if isinstance(words, str) else words
    listed = list(itertools.islice(filter(None, map(str.strip, lines)), _MAX_NEW_WORDS + 1))
    if not 0 < len(listed) <= _MAX_NEW_WORDS:
        raise ConfigError(f"vocabulary.add must have from 1 to {_MAX_NEW_WORDS:,} words.")
    # Two spellings that the tokenizer cannot tell apart, such as "COVID" and "covid", are one.
    distinct = list({vocabulary.normalize(word): word for word in listed}.values())
    new = [word for word in distinct if not _is_one_piece(vocabulary, word)]
    extended = vocabulary.with_words(new)
    if failed := [word for word in new if not _is_one_piece(extended, word)]:
        raise ConfigError(f"vocabulary.add: {failed[0]!r:.60} cannot be made one piece.")
    say(f"Added {len(new):,} word(s); {len(distinct) - len(new):,} had a piece already.")
    return extended


def _pieces_of(tokenizer: Tokenizer, word: str) -> np.ndarray:
    """As in running text, after a space."""
    return tokenizer.tokenize([f" {word.strip()}"])[0].ids


def _is_one_piece(tokenizer: Tokenizer, word: str) -> bool:
    pieces = _pieces_of(tokenizer, word)
    return len(pieces) == 1 and pieces[0] not in tokenizer.control_ids
