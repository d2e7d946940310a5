"""The tokens of many texts in flat arrays, which is how a corpus is prepared."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

_CUT = "\0"
_CUT_AFTER_WHITE_SPACE = re.compile(r"\0(?<=\s\0)")


class Ragged(NamedTuple):
    """The tokens of many texts, end to end."""

    ids: Int[np.ndarray, "tokens"]
    begins_word: Bool[np.ndarray, "tokens"]
    sizes: Int[np.ndarray, "texts"]
    unknown_words: Sequence[str] = ()
    """The words that the ids past the vocabulary stand for, if it keeps their spellings."""
    ends: Int[np.ndarray, "tokens"] | None = None
    """For pieces, the character offset in its own text at which each ends."""


def by_distinct_strings(
    texts: Sequence[str], tokenize: Callable[[list[str]], Ragged], separators: str = " "
) -> Ragged:
    """What `tokenize` would give for the texts, if it starts afresh at each of the separators.

    Text repeats its words, so each distinct string between separators is tokenized only once.
    """
    distinct: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    numbers: list[int] = []
    text_bounds = [0]
    for text in texts:
        numbers += map(distinct.__getitem__, _strings(text, separators))
        text_bounds.append(len(numbers))
    found = tokenize(list(distinct))

    # Copy the tokens of each distinct string to every position where it stands.
    strings = np.array(numbers)
    sizes = found.sizes[strings]
    starts = np.cumulative_sum(sizes, include_initial=True)
    distinct_starts = np.cumsum(found.sizes) - found.sizes
    source = np.arange(starts[-1]) + np.repeat(distinct_starts[strings] - starts[:-1], sizes)
    copied = found._replace(
        ids=found.ids[source],
        begins_word=found.begins_word[source],
        sizes=np.diff(starts[text_bounds]),
    )
    if found.ends is None:
        return copied

    lengths = np.fromiter(map(len, distinct), np.int64)[strings]
    offsets = np.cumsum(lengths) - lengths
    offsets -= np.repeat(offsets[text_bounds[:-1]], np.diff(text_bounds))
    return copied._replace(ends=found.ends[source] + np.repeat(offsets, sizes))


def _strings(text: str, separators: str) -> list[str]:
    """Each word with all the white space before it, since a tokenizer may merge a run of that."""
    if _CUT in text:
        return [text]
    for separator in separators:
        text = text.replace(separator, _CUT + separator)
    return _CUT_AFTER_WHITE_SPACE.sub("", text).split(_CUT)
