"""What a masked model expects in the place of a mask."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxemb.analysis.language_models.likelihood import masked_word_layer
from jaxemb.analysis.language_models.output_layer import States, states_at
from jaxemb.analysis.senses.uses import check_positive
from jaxemb.batching.packing import in_chunks
from jaxemb.batching.special_tokens import add_special_tokens
from jaxemb.errors import InputError
from jaxemb.formats.inputs import Texts, each_text, index_of, is_lone
from jaxemb.formats.results import Table
from jaxemb.inference.model import Model, ModelSource, as_model
from jaxemb.text.alignment import overlapping
from jaxemb.text.detokenizing import as_written
from jaxemb.text.tokenizers import Tokenizer

_MASK = re.compile(r"\[MASK\]|<mask>")
_CHUNK_CHARACTERS = 1 << 17
# While a text is tokenized, this stands for each unknown word, so that the text around it gets the
# pieces that it would have beside a word. It is a letter too rare to merge with its neighbours.
_STAND_IN = "\u9f98"

Ids = tuple[int, ...]


class _Mask(NamedTuple):
    line: int
    parts: list[str]
    """Its text, cut at every mask."""
    number: int
    """Among the masks of its text."""


Guesses = list[tuple[str, float]]
"""Words, each with its probability."""


def fill_mask(
    text: Texts, model: ModelSource, *, top: int = 5, targets: Iterable[str] | None = None
) -> Table:
    """The likeliest pieces for each [MASK] or <mask> in a text, or in each of many.

    With `targets`, the rows are for those words instead, likeliest first. Each must be one piece
    when it is put in the mask's place.
    """
    check_positive(top=top)
    words = None if targets is None else _checked_targets(targets)
    masks = []
    for line, each in enumerate(each_text(text)):
        parts = _MASK.split(as_written(each).string)
        if len(parts) == 1:
            which = "the text" if is_lone(text) else f"text {line}"
            raise InputError(f"Write [MASK] in {which}, in the place of the word to guess.")
        masks += [_Mask(line, parts, number) for number in range(len(parts) - 1)]

    guesser, rows = _Guesser(as_model(model)), Table()
    for chunk in in_chunks(masks, lambda mask: sum(map(len, mask.parts)), _CHUNK_CHARACTERS):
        found = guesser.of_targets(chunk, words) if words else guesser.likeliest(chunk, top)
        for mask, guesses in zip(chunk, found, strict=True):
            where = {} if is_lone(text) else {"line": mask.line}
            rows += [
                {**where, "mask": mask.number, "word": word, "score": probability}
                for word, probability in sorted(guesses, key=lambda guess: -guess[1])
            ]
    return rows.with_index(index_of(text))


def _checked_targets(targets: Iterable[str]) -> list[str]:
    words = [targets] if isinstance(targets, str) else list(targets)
    if not words or not all(isinstance(word, str) and word.strip() for word in words):
        raise InputError(f"targets must be a list of words, not {targets!r:.80}.")
    return words


class _Guesser:
    def __init__(self, model: Model):
        self._model, self._output = model, masked_word_layer(model)
        self._tokenizer = cast(Tokenizer, model.stored.vocabulary)
        self._special_ids = set(self._tokenizer.special_ids)
        self._max_length = model.config.traits().max_length
        # Some WordPiece tokenizers make one unknown piece of a rare letter and the word around it.
        (trial,) = self._tokenizer.tokenize([f"a{_STAND_IN}a"])
        self._stand_in = _STAND_IN if len(trial.ids) > 2 else f" {_STAND_IN} "

    def likeliest(self, masks: Sequence[_Mask], top: int) -> Iterator[Guesses]:
        tokenizer, batch = self._tokenizer, _Batch(self._model, self._tokenizer)
        rows = [batch.add(self._encode(mask)[0], mask.number) for mask in masks]
        for probabilities in self._output.probabilities(batch.states()[rows]):
            of_pieces = probabilities[: len(tokenizer)]
            best = np.argpartition(-of_pieces, min(top, len(of_pieces)) - 1)[:top]
            yield [(tokenizer.spelling(piece), float(of_pieces[piece])) for piece in best.tolist()]

    def of_targets(self, masks: Sequence[_Mask], words: list[str]) -> Iterator[Guesses]:
        batch, rows, pieces = _Batch(self._model, self._tokenizer), [], []
        for mask, word in itertools.product(masks, words):
            ids, (piece,) = self._encode(mask, word.strip())
            rows.append(batch.add(ids, mask.number))
            pieces.append(piece)
        bits = self._output.bits(batch.states(), np.array(rows), np.array(pieces))
        for probabilities in np.exp2(-bits).reshape(len(masks), len(words)).tolist():
            yield list(zip(words, probabilities, strict=True))

    def _encode(self, mask: _Mask, word: str | None = None) -> tuple[Ids, list[int]]:
        """The text's ids with its masks, and the pieces that `word` has in this mask's place."""
        tokenizer, string, spans = self._tokenizer, mask.parts[0], []
        for number, part in enumerate(mask.parts[1:]):
            filler = word if word and number == mask.number else self._stand_in
            spans.append((len(string), len(string) + len(filler)))
            string += filler + part
        (pieces,) = tokenizer.tokenize([string])
        ids, ranges = pieces.ids.tolist(), overlapping(pieces.spans, spans)

        first, end = ranges[mask.number]
        if word:
            # A piece that is only the space before the word stays in the model's sight.
            if end - first > 1 and not tokenizer.spelling(ids[first]):
                first = ranges[mask.number, 0] = first + 1
            is_one_piece = end - first == 1 and ids[first] not in self._special_ids
            if not is_one_piece or string[slice(*pieces.spans[first])].strip() not in word:
                raise self._not_one_piece(mask, word, ids[first:end])
        hidden = ids[first:end]

        masked: list[int] = []
        position = 0
        for first, end in ranges.tolist():
            masked += [*ids[position:first], tokenizer.mask]
            position = end
        masked += ids[position:]
        length = len(masked) + self._model.runner.preprocessor.template.count()
        if length > self._max_length:
            raise InputError(
                f"Text {mask.line} has {length:,} pieces, and this model reads"
                f" {self._max_length:,}. Shorten it. It begins {mask.parts[0]!r:.40}."
            )
        return tuple(masked), hidden

    def _not_one_piece(self, mask: _Mask, word: str, ids: list[int]) -> InputError:
        return InputError(
            f"A mask stands for one piece, and in text {mask.line} this model reads"
            f" '{word}' as {list(map(self._tokenizer.piece, ids))}. Compare whole texts"
            " with `score`."
        )


class _Batch:
    """Inputs that have masks. The model reads each distinct one once."""

    def __init__(self, model: Model, tokenizer: Tokenizer):
        self._model, self._mask = model, tokenizer.mask
        self._first_rows: dict[Ids, int] = {}
        self._rows = 0

    def add(self, ids: Ids, number: int) -> int:
        """The row of `states` that the input's mask of this number will have."""
        if ids not in self._first_rows:
            self._first_rows[ids] = self._rows
            self._rows += ids.count(self._mask)
        return self._first_rows[ids] + number

    def states(self) -> States:
        segments, is_mask = [], []
        for ids in self._first_rows:
            segment = add_special_tokens(self._model.runner.preprocessor.template, np.array(ids))
            tokens = segment.tokens
            positions = np.flatnonzero(tokens == self._mask)
            kept = range(positions[0], positions[-1] + 1)
            segments.append(segment._replace(kept=kept))
            is_mask.append(tokens[kept] == self._mask)
        return states_at(self._model, segments)[np.concatenate(is_mask)]
