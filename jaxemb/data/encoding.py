"""Lines of text into a part of a prepared corpus."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from jaxemb.data.corpus import (
    BEGINS_DOCUMENT,
    BEGINS_SENTENCE,
    BEGINS_WORD,
    FLAG_BITS,
    INDEX_STRIDE,
    SPELLING,
    Part,
)
from jaxemb.data.lines import CorpusOptions, Line
from jaxemb.text.characters import utf8
from jaxemb.text.ragged import Ragged
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.text.word_vocabulary import WordVocabulary
from jaxemb.text.words import split_sentences


def encode(lines: Sequence[Line], vocabulary: Vocabulary, options: CorpusOptions) -> Part:
    sentences, begins_document = [], []
    for text, begins in lines:
        parts = split_sentences(text) if options.split_sentences else [text]
        sentences += parts
        begins_document += [begins, *[False] * (len(parts) - 1)]
    found = vocabulary.encode(sentences, options.pretokenized)
    if not found.sizes.all():
        found = _fill_empty_sentences(found, vocabulary.unknown)
    if target := vocabulary.target:
        as_targets = target.encode(sentences, options.pretokenized).ids
        as_targets[as_targets >= len(target)] = target.unknown
        is_source = np.repeat(begins_document, found.sizes)
        ids = np.where(is_source, _with_lower_case_tried(found, vocabulary), as_targets)
        found = found._replace(ids=ids, unknown_words=())
    ids, spellings = _with_spellings(found, len(vocabulary))
    tokens = ids.astype(np.uint32) << FLAG_BITS | found.begins_word * np.uint32(BEGINS_WORD)
    flags = BEGINS_SENTENCE | BEGINS_DOCUMENT * np.array(begins_document, np.uint32)
    tokens[np.cumsum(found.sizes) - found.sizes] |= flags
    return Part(tokens, spellings)


def _with_lower_case_tried(found: Ragged, vocabulary: Vocabulary) -> np.ndarray:
    """The ids that a model without spellings reads, in training as when it embeds."""
    find = cast(WordVocabulary, vocabulary).ids.get
    lowered = [find(word.lower(), vocabulary.unknown) for word in found.unknown_words]
    return np.array([*range(len(vocabulary)), *lowered])[found.ids]


def _fill_empty_sentences(found: Ragged, unknown: int) -> Ragged:
    """A sentence of nothing but control characters has no token, so it gets the unknown one."""
    empty = np.cumsum(found.sizes)[found.sizes == 0]
    return found._replace(
        ids=np.insert(found.ids, empty, unknown),
        begins_word=np.insert(found.begins_word, empty, True),
        sizes=np.maximum(found.sizes, 1),
    )


def _with_spellings(found: Ragged, known: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids as they are stored, and the spellings that those past the vocabulary stand for.

    Training reads `INDEX_STRIDE` sentences at a time. Each such group gets spellings of its own,
    so that they can be fetched as one short range.
    """
    if not (count := len(found.unknown_words)):
        return found.ids, np.empty(0, SPELLING)
    ids, is_unknown = found.ids.copy(), found.ids >= known
    groups = np.repeat(np.arange(len(found.sizes)) // INDEX_STRIDE, found.sizes)[is_unknown]
    distinct, rows = np.unique(groups * count + ids[is_unknown] - known, return_inverse=True)
    ids[is_unknown] = known + rows
    return ids, np.array(list(map(utf8, found.unknown_words)), SPELLING)[distinct % count]
