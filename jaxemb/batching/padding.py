"""Texts as padded arrays, for a user's own code to give to a model's module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Int

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.errors import InputError, warn
from jaxemb.inference.requests import Request
from jaxemb.models.registry import architecture_of, word_tokens
from jaxemb.text.tokenizers import Pieces, Tokenizer
from jaxemb.text.words import Text

NO_WORD = -1


@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    """A padded batch: `model.module.apply({"params": model.params}, **batch.arrays)` runs it."""

    arrays: dict[str, np.ndarray]
    """The keyword arguments of the module's call."""
    pieces: list[list[str]]
    """Of each text, with the markers and without the padding. ELMo's are its words."""
    words: list[list[str]]
    """Of each text, followed by those of its pair."""
    offsets: Int[np.ndarray, "texts length 2"]
    """Each piece's characters in its own text, or in its list of words joined by spaces."""
    word_numbers: Int[np.ndarray, "texts length"]
    """Each piece's place in `words`, or -1 for a marker or padding."""
    in_pair: Bool[np.ndarray, "texts length"]
    """Whether a piece is of the second text."""

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}{list(array.shape)}" for name, array in self.arrays.items())
        return f"Inputs({shapes})"


def tokens_of(batch: Inputs) -> np.ndarray:
    """Under any name, they are the module's first argument."""
    return next(iter(batch.arrays.values()))


class _Row(NamedTuple):
    tokens: np.ndarray
    offsets: np.ndarray
    word_numbers: np.ndarray
    in_pair: np.ndarray


def make_inputs(model: StoredModel, requests: Sequence[Request], length: int | None) -> Inputs:
    most = model.config.traits().max_length
    if length is not None and not (isinstance(length, int | np.integer) and 0 < length <= most):
        raise InputError(f"length must be a whole number from 1 to {most:,}, not {length!r}.")
    if not requests:
        raise InputError("There are no texts.")
    parts = [request.parts() for request in requests]
    return _BY_UNIT[architecture_of(model.config).unit](model, parts, length)


def _piece_inputs(model: StoredModel, texts: list[list[Text]], length: int | None) -> Inputs:
    tokenizer, traits = cast(Tokenizer, model.vocabulary), model.config.traits()
    before, after = tokenizer.markers
    tokenized = iter(tokenizer.tokenize([part.string for parts in texts for part in parts]))
    rows, sizes, types = [], [], []
    for parts in texts:
        pieces = [next(tokenized) for _ in parts]
        markers = [before, *[tokenizer.between_texts] * (len(parts) - 1), after]
        counts, overhead = [len(own.ids) for own in pieces], sum(map(len, markers))
        sizes.append(sum(counts) + overhead)
        if length and length <= overhead:
            raise InputError(f"A length of {length} leaves no room beside {overhead} markers.")
        counts = _shares(counts, length - overhead) if length else counts
        stretches = [_markers(before)]
        for number, (part, own, count) in enumerate(zip(parts, pieces, counts, strict=True)):
            kept = Pieces(own.ids[:count], own.spans[:count])
            stretches += [_stretch(part, kept, len(parts[0].words) if number else None)]
            stretches += [_markers(markers[number + 1])]
        rows.append(_Row(*map(np.concatenate, zip(*stretches, strict=True))))
        last_types = tokenizer.last_types(traits.num_types, *counts[1:])
        types.append(np.array([0] * (len(rows[-1].tokens) - len(last_types)) + last_types))
    length = _settle_length(sizes, length, traits.max_length, "pieces")
    arrays = {
        "piece_ids": _padded([row.tokens for row in rows], length, tokenizer.padding),
        "segment_ids": _padded([np.ones(len(row.tokens), np.int32) for row in rows], length),
        "type_ids": _padded(types, length),
    }
    labels = [list(map(tokenizer.piece, row.tokens)) for row in rows]
    return _inputs(arrays, labels, texts, rows, length)


def _shares(counts: list[int], room: int) -> list[int]:
    """How many pieces each text keeps. The longer of a pair is cut first."""
    if len(counts) == 1:
        return [min(counts[0], room)]
    shorter = min(*counts, room // 2)
    longer = min(max(counts), room - shorter)
    return [longer, shorter] if counts[0] > counts[1] else [shorter, longer]


def _markers(ids: list[int]) -> _Row:
    count = len(ids)
    nowhere = np.zeros((count, 2), np.int32), np.full(count, NO_WORD), np.zeros(count, bool)
    return _Row(np.array(ids, np.int32), *nowhere)


def _stretch(text: Text, pieces: Pieces, words_before: int | None) -> _Row:
    """`words_before` is given for the second text of a pair."""
    starts, ends = np.array([*text.spans, (len(text.string),) * 2]).T
    word = np.searchsorted(ends[:-1], pieces.spans[:, 0], side="right")
    numbers = np.where(starts[word] < pieces.spans[:, 1], word + (words_before or 0), NO_WORD)
    offsets = np.maximum(pieces.spans - text.from_words, 0)  # less the space before a word list
    return _Row(pieces.ids, offsets, numbers, np.full(len(word), words_before is not None))


def _word_inputs(model: StoredModel, texts: list[list[Text]], length: int | None) -> Inputs:
    traits = model.config.traits()
    if any(len(parts) > 1 for parts in texts):
        raise InputError(f"This model ({traits.name}) reads one text at a time, and no pairs.")
    tokens = word_tokens(model.config, model.vocabulary)
    sizes = [len(text.words) for (text,) in texts]
    length = _settle_length(sizes, length, traits.max_length, "words")
    words = [text.words[:length] for (text,) in texts]
    rows = []
    tokens.warn_of_lost(sum(map(tokens.count_lost, words)))
    for (text,), own in zip(texts, words, strict=True):
        spans = np.array(text.spans[:length], int).reshape(-1, 2)
        rows.append(_stretch(text, Pieces(tokens.encode(own), spans), None))
    arrays = {tokens.argument: _padded([row.tokens for row in rows], length)}
    return _inputs(arrays, words, texts, rows, length)


def _settle_length(sizes: list[int], length: int | None, most: int, unit: str) -> int:
    longest = max(sizes)
    if length is None and longest > most:
        raise InputError(
            f"Text {sizes.index(longest)} has {longest:,} {unit}, and the model reads {most:,}."
            " Split it, or give `inputs` a length to cut it to."
        )
    if length and longest > length:
        cut = sum(size > length for size in sizes)
        warn(f"{cut:,} text(s) were cut to {length:,} {unit}. The longest has {longest:,}.")
    return length or max(longest, 1)


def _padded(rows: list[np.ndarray], length: int, padding: int = 0) -> np.ndarray:
    table = np.full((len(rows), length, *rows[0].shape[1:]), padding, np.int32)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return table


def _inputs(
    arrays: dict[str, np.ndarray],
    pieces: list[list[str]],
    texts: list[list[Text]],
    rows: list[_Row],
    length: int,
) -> Inputs:
    return Inputs(
        arrays,
        pieces,
        [[word for part in parts for word in part.words] for parts in texts],
        _padded([row.offsets for row in rows], length),
        _padded([row.word_numbers for row in rows], length, NO_WORD),
        _padded([row.in_pair for row in rows], length).astype(bool),
    )


_BY_UNIT: dict[str, Callable[[StoredModel, list[list[Text]], int | None], Inputs]] = {
    "pieces": _piece_inputs,
    "words": _word_inputs,
}
