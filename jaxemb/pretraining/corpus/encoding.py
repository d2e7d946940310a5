"""Text into a part of a prepared corpus."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from jaxemb.pretraining.corpus.raw_text import CorpusOptions, Line, Passage
from jaxemb.pretraining.corpus.token_shards import (
    BEGINS_DOCUMENT,
    BEGINS_SENTENCE,
    BEGINS_WORD,
    FLAG_BITS,
    INDEX_STRIDE,
    SPELLING,
    Part,
)
from jaxemb.text.characters import utf8
from jaxemb.text.ragged import Ragged
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.text.words import sentence_starts, split_sentences


def encode_documents(
    passages: Sequence[Passage], tokenizer: Vocabulary, options: CorpusOptions
) -> Part:
    """The pieces that the tokenizer gives each whole document, with sentences marked among them."""
    texts = [passage.before + passage.text + passage.after for passage in passages]
    found = tokenizer.encode(texts, options.pretokenized)
    assert found.ends is not None

    # Count characters through all the texts, end to end, and place each piece by its last one.
    lengths = np.array(list(map(len, texts)))
    origins = np.cumsum(lengths) - lengths
    last_characters = np.repeat(origins, found.sizes) + np.maximum(found.ends - 1, 0)
    starts = origins + [len(passage.before) for passage in passages]
    stops = starts + [len(passage.text) for passage in passages]

    # The pieces of a passage's context belong to its neighbours.
    is_own = last_characters >= np.repeat(starts, found.sizes)
    is_own &= last_characters < np.repeat(stops, found.sizes)
    tokens = _flagged(found.ids, found.begins_word)[is_own]
    last_characters = last_characters[is_own]

    def flag_pieces_at(characters: Sequence[int] | np.ndarray, flag: int) -> None:
        pieces = np.searchsorted(last_characters, characters)
        tokens[pieces[pieces < len(tokens)]] |= flag

    sentences = [
        start + offset
        for start, passage in zip(starts.tolist(), passages, strict=True)
        for offset in sentence_starts(passage.text, options.split_sentences)
    ]
    flag_pieces_at(sentences, BEGINS_SENTENCE)
    flag_pieces_at(starts[starts == origins], BEGINS_DOCUMENT)
    return Part(tokens, np.empty(0, SPELLING))


def _flagged(ids: np.ndarray, begins_word: np.ndarray) -> np.ndarray:
    return ids.astype(np.uint32) << FLAG_BITS | begins_word * np.uint32(BEGINS_WORD)


def encode_sentences(lines: Sequence[Line], vocabulary: Vocabulary, options: CorpusOptions) -> Part:
    """Each sentence alone, without the white space around it, as a word-level model reads it."""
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
    tokens = _flagged(ids, found.begins_word)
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
