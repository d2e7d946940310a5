"""Giving a vocabulary the words of a domain."""

import itertools
from collections.abc import Sequence

from jaxemb.errors import ConfigError
from jaxemb.formats.decoding import read_lines
from jaxemb.progress import say
from jaxemb.text.vocabularies.vocabulary import Vocabulary

_MAX_NEW_WORDS = 1_000_000


def with_added_words(vocabulary: Vocabulary, words: str | Sequence[str] | None) -> Vocabulary:
    """`words` is a list, or the name of a file that has one on each line."""
    if not words:
        return vocabulary
    lines = read_lines(words) if isinstance(words, str) else words
    listed = list(itertools.islice(filter(None, map(str.strip, lines)), _MAX_NEW_WORDS + 1))
    if not 0 < len(listed) <= _MAX_NEW_WORDS:
        raise ConfigError(f"vocabulary.add must have from 1 to {_MAX_NEW_WORDS:,} words.")
    # Two spellings that the tokenizer cannot tell apart, such as "COVID" and "covid", are one.
    distinct = list({vocabulary.normalize(word): word for word in listed}.values())
    new = [word for word in distinct if not vocabulary.has_word(word)]
    extended = vocabulary.with_words(new)
    if failed := [word for word in new if not extended.has_word(word)]:
        raise ConfigError(f"vocabulary.add: {failed[0]!r:.60} cannot be made one piece.")
    say(f"Added {len(new):,} word(s); {len(distinct) - len(new):,} had a piece already.")
    return extended
