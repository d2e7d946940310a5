"""Lines of text into a part of a prepared corpus.

Text repeats its words, so each distinct string between spaces is tokenized only once.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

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
from jaxemb.text.subwords import Ragged, Tokenizer
from jaxemb.text.vocabulary import Vocabulary, WordVocabulary
from jaxemb.text.words import split_sentences, split_words


def encode(lines: Sequence[Line], vocabulary: Vocabulary, options: CorpusOptions) -> Part:
    sentences, begins_document = [], []
    for text, begins in lines:
        found = split_sentences(text) if options.split_sentences else [text]
        sentences += found
        begins_document += [begins, *[False] * (len(found) - 1)]
    if isinstance(vocabulary, WordVocabulary):
        (ids, begins_word, sizes), unknown = _words(sentences, vocabulary, options.pretokenized)
    else:
        (ids, begins_word, sizes), unknown = _pieces(sentences, vocabulary), np.empty(0, SPELLING)
    tokens = ids.astype(np.uint32) << FLAG_BITS | begins_word * np.uint32(BEGINS_WORD)
    flags = BEGINS_SENTENCE | BEGINS_DOCUMENT * np.array(begins_document, np.uint32)
    tokens[np.cumsum(sizes) - sizes] |= flags
    return Part(tokens, unknown)


def _strings(sentence: str) -> list[str]:
    """Each word with the space before it. Any other white space keeps the sentence whole."""
    if sentence.isprintable() and "  " not in sentence:
        return sentence.replace(" ", "\0 ").split("\0")
    return [sentence]


def _by_string(sentences: list[str], tokenize: Callable[[list[str]], Ragged]) -> Ragged:
    """What `tokenize` would give for the sentences, from its results for their distinct strings."""
    distinct: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    numbers: list[int] = []
    ends = [0]
    for sentence in sentences:
        numbers += map(distinct.__getitem__, _strings(sentence))
        ends.append(len(numbers))
    ids, begins_word, sizes = tokenize(list(distinct))
    strings = np.array(numbers)
    starts = np.cumulative_sum(sizes[strings], include_initial=True)
    jumps = (np.cumsum(sizes) - sizes)[strings] - starts[:-1]
    source = np.arange(starts[-1]) + np.repeat(jumps, sizes[strings])
    return Ragged(ids[source], begins_word[source], np.diff(starts[ends]))


def _pieces(sentences: list[str], tokenizer: Tokenizer) -> Ragged:
    tokenize = tokenizer.tokenize_for_training
    found = _by_string(sentences, tokenize) if tokenizer.restarts_at_spaces else tokenize(sentences)
    if found.sizes.all():
        return found
    # A sentence of nothing but control characters gives no piece.
    empty = np.cumsum(found.sizes)[found.sizes == 0]
    ids = np.insert(found.ids, empty, tokenizer.unknown)
    return Ragged(ids, np.insert(found.begins_word, empty, True), np.maximum(found.sizes, 1))


def _words(
    sentences: list[str], vocabulary: WordVocabulary, pretokenized: bool
) -> tuple[Ragged, np.ndarray]:
    """Also gives the spellings that the ids past the vocabulary stand for."""
    known = len(vocabulary)
    unknown: defaultdict[str, int] = defaultdict(itertools.count(known).__next__)

    def tokenize(strings: list[str]) -> Ragged:
        rows = [split_words(string, pretokenized) for string in strings]
        ids = np.array([vocabulary.ids.get(word) or unknown[word] for row in rows for word in row])
        return Ragged(ids, np.ones(len(ids), bool), np.array(list(map(len, rows))))

    found = _by_string(sentences, tokenize)
    # Training reads an index's stride of sentences at a time. Each stride gets spellings of its
    # own, so that they can be fetched as one short range.
    is_unknown = found.ids >= known
    strides = np.repeat(np.arange(len(sentences)) // INDEX_STRIDE, found.sizes)[is_unknown]
    keys = strides * len(unknown) + found.ids[is_unknown] - known
    distinct, rows = np.unique(keys, return_inverse=True)
    found.ids[is_unknown] = known + rows
    return found, np.array(list(map(utf8, unknown)), SPELLING)[distinct % max(len(unknown), 1)]
