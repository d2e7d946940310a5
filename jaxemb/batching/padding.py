"""Texts as padded arrays, a text to a row, for a user's own code to give to a model's module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxemb.batching.packing import PackedRows, Shape, Slot, fill_rows
from jaxemb.batching.preprocessor import Preprocessor, SubwordPreprocessor, WordPreprocessor
from jaxemb.batching.special_tokens import Template, add_special_tokens
from jaxemb.batching.truncation import truncate_pair
from jaxemb.errors import InputError, warn, warn_of
from jaxemb.formats.texts import Input
from jaxemb.text.tokenizers import Pieces
from jaxemb.text.words import Text

NO_WORD = -1


@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    """A padded batch: `model.module.apply({"params": model.params}, **batch.arrays)` runs it."""

    arrays: dict[str, np.ndarray]
    """The keyword arguments of the module's call. The first is the tokens."""
    pieces: list[list[str]]
    """Of each text, with the special tokens and without the padding. ELMo's are its words."""
    words: list[list[str]]
    """Of each text, followed by those of its pair."""
    offsets: Int[np.ndarray, "texts length 2"]
    """Each piece's characters in its own text, or in its list of words joined by spaces."""
    word_numbers: Int[np.ndarray, "texts length"]
    """Each piece's index in `words`, or -1 for a special token or padding."""
    in_pair: Bool[np.ndarray, "texts length"]
    """Whether a piece is of the second text."""

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}{list(array.shape)}" for name, array in self.arrays.items())
        return f"Inputs({shapes})"


class _Row(NamedTuple):
    """A text or a pair, with the pieces that each of its texts keeps."""

    texts: list[Text]
    pieces: list[Pieces]


def padded_batch(
    preprocessor: Preprocessor, inputs: Sequence[Input], length: int | None, max_length: int
) -> Inputs:
    """Without a `length`, rows are as long as the longest text, which must fit `max_length`."""
    is_in_range = isinstance(length, int | np.integer) and 0 < length <= max_length
    if length is not None and not is_in_range:
        raise InputError(f"length must be a whole number from 1 to {max_length:,}, not {length!r}.")
    if not inputs:
        raise InputError("There are no texts.")
    texts = [[Text.of(text) for text in each if text is not None] for each in inputs]
    if isinstance(preprocessor, SubwordPreprocessor):
        return _of_pieces(preprocessor, texts, length, max_length)
    assert isinstance(preprocessor, WordPreprocessor)
    return _of_words(preprocessor, texts, length, max_length)


def _of_pieces(
    preprocessor: SubwordPreprocessor, texts: list[list[Text]], length: int | None, max_length: int
) -> Inputs:
    tokenizer, template = preprocessor.tokenizer, preprocessor.template
    in_order = iter(tokenizer.tokenize([text.string for own in texts for text in own]))
    rows = [_Row(own, [next(in_order) for _ in own]) for own in texts]
    sizes = [
        sum(len(pieces.ids) for pieces in row.pieces) + template.count(len(row.texts) == 2)
        for row in rows
    ]
    if length:
        rows = [_truncated(row, template, length) for row in rows]
    length = _row_length(sizes, length, max_length, "pieces")

    ids, segment_ids, type_ids = _padded(rows, template, length, tokenizer.padding)
    arrays = {"piece_ids": ids, "segment_ids": segment_ids, "type_ids": type_ids}
    labels = [
        [tokenizer.piece(index) for index in row[mask > 0]]
        for row, mask in zip(ids, segment_ids, strict=True)
    ]
    return _with_alignment(arrays, labels, rows, template, length)


def _of_words(
    preprocessor: WordPreprocessor, texts: list[list[Text]], length: int | None, max_length: int
) -> Inputs:
    """These have no special tokens, since such a module adds its own."""
    if any(len(own) > 1 for own in texts):
        raise InputError("This model reads one text at a time, and no pairs.")
    tokens, template = preprocessor.tokens, Template()
    length = _row_length([len(text.words) for (text,) in texts], length, max_length, "words")
    labels = [text.words[:length] for (text,) in texts]
    warn_of(tokens.caveats([word for words in labels for word in words]))

    rows = []
    for (text,), words in zip(texts, labels, strict=True):
        spans = np.array(text.spans[:length], int).reshape(-1, 2)
        rows.append(_Row([text], [Pieces(tokens.encode(words), spans)]))
    packed = _padded(rows, template, length)
    return _with_alignment({tokens.argument: packed.tokens}, labels, rows, template, length)


def _truncated(row: _Row, template: Template, length: int) -> _Row:
    is_pair = len(row.texts) == 2
    room = template.room(length, is_pair)
    if room <= 0:
        raise InputError(
            f"A length of {length} leaves no room beside {template.count(is_pair)} special tokens."
        )
    first, last = row.pieces[0].ids, row.pieces[-1].ids
    kept = truncate_pair(first, last, room) if is_pair else [first[:room]]
    pieces = [
        Pieces(ids, whole.spans[: len(ids)]) for ids, whole in zip(kept, row.pieces, strict=True)
    ]
    return _Row(row.texts, pieces)


def _row_length(sizes: list[int], length: int | None, max_length: int, unit: str) -> int:
    longest = max(sizes)
    if length is None and longest > max_length:
        raise InputError(
            f"Text {sizes.index(longest)} has {longest:,} {unit}, and the model reads"
            f" {max_length:,}. Split it, or give `inputs` a length to cut it to."
        )
    if length and longest > length:
        count = sum(size > length for size in sizes)
        warn(f"{count:,} text(s) were cut to {length:,} {unit}. The longest has {longest:,}.")
    return length or max(longest, 1)


def _padded(rows: list[_Row], template: Template, length: int, padding: int = 0) -> PackedRows:
    segments = [add_special_tokens(template, *(own.ids for own in row.pieces)) for row in rows]
    slots = [Slot(index, row=index, start=0) for index in range(len(rows))]
    return fill_rows(segments, slots, Shape(len(rows), length), padding)


def _with_alignment(
    arrays: dict[str, np.ndarray],
    labels: list[list[str]],
    rows: list[_Row],
    template: Template,
    length: int,
) -> Inputs:
    offsets = np.zeros((len(rows), length, 2), np.int32)
    word_numbers = np.full((len(rows), length), NO_WORD, np.int32)
    in_pair = np.zeros((len(rows), length), bool)
    for index, row in enumerate(rows):
        start = len(template.before)
        first_word = 0
        for text, pieces, is_second in zip(*row, (False, True), strict=False):
            positions = slice(start, start + len(pieces.ids))
            in_pair[index, positions] = is_second
            # Our string for a list of words begins with a space, which the user does not count.
            offsets[index, positions] = np.maximum(pieces.spans - text.from_words, 0)
            word_numbers[index, positions] = _word_numbers(text, pieces, first_word)
            start = positions.stop + len(template.between)
            first_word += len(text.words)
    words = [[word for text in row.texts for word in text.words] for row in rows]
    return Inputs(arrays, labels, words, offsets, word_numbers, in_pair)


def _word_numbers(text: Text, pieces: Pieces, first_word: int) -> Int[np.ndarray, "pieces"]:
    """A piece of white space lies in no word."""
    past_the_end = (len(text.string), len(text.string))
    word_starts, word_ends = np.array([*text.spans, past_the_end]).T
    piece_starts, piece_ends = pieces.spans.T
    word = np.searchsorted(word_ends[:-1], piece_starts, side="right")
    return np.where(word_starts[word] < piece_ends, first_word + word, NO_WORD)
