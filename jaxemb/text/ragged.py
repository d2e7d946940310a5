"""The tokens of many texts in flat arrays, which is how a corpus is prepared."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int


class Ragged(NamedTuple):
    """The tokens of many texts, end to end."""

    ids: Int[np.ndarray, "tokens"]
    begins_word: Bool[np.ndarray, "tokens"]
    sizes: Int[np.ndarray, "texts"]
    unknown_words: Sequence[str] = ()
    """The words that the ids past the vocabulary stand for, if it keeps their spellings."""


def by_distinct_strings(
    sentences: Sequence[str], tokenize: Callable[[list[str]], Ragged]
) -> Ragged:
    """What `tokenize` would give for the sentences, if it starts afresh at each space.

    Text repeats its words, so each distinct string between spaces is tokenized only once.
    """
    distinct: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    numbers: list[int] = []
    ends = [0]
    for sentence in sentences:
        numbers += map(distinct.__getitem__, _strings(sentence))
        ends.append(len(numbers))
    ids, begins_word, sizes, unknown_words = tokenize(list(distinct))
    strings = np.array(numbers)
    starts = np.cumulative_sum(sizes[strings], include_initial=True)
    jumps = (np.cumsum(sizes) - sizes)[strings] - starts[:-1]
    source = np.arange(starts[-1]) + np.repeat(jumps, sizes[strings])
    return Ragged(ids[source], begins_word[source], np.diff(starts[ends]), unknown_words)


def _strings(sentence: str) -> list[str]:
    """Each word with the space before it. Any other white space keeps the sentence whole."""
    if sentence.isprintable() and "  " not in sentence:
        return sentence.replace(" ", "\0 ").split("\0")
    return [sentence]
