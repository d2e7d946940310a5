"""What a masked model expects in the place of a mask."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxemb.analysis.language_models.likelihood import masked_word_layer
from jaxemb.analysis.language_models.output_layer import States, states_at
from jaxemb.analysis.shared_arguments import check_positive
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


class _Mask(NamedTuple):
    line: int
    parts: list[str]
    """Its text, cut at every mask."""
    number: int
    """Its index among the masks of its text."""


class _Masked(NamedTuple):
    """A text's tokens, the index among its masks of the one to fill, and any token to score."""

    ids: tuple[int, ...]
    number: int
    target: int | None


Predictions = list[tuple[str, float]]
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

    filler = _MaskFiller(as_model(model))
    rows = Table()
    for chunk in in_chunks(masks, lambda mask: sum(map(len, mask.parts)), _CHUNK_CHARACTERS):
        found = filler.of_targets(chunk, words) if words else filler.likeliest(chunk, top)
        for mask, predictions in zip(chunk, found, strict=True):
            where = {} if is_lone(text) else {"line": mask.line}
            rows += [
                {**where, "mask": mask.number, "word": word, "score": probability}
                for word, probability in sorted(predictions, key=lambda pair: -pair[1])
            ]
    return rows.with_index(index_of(text))


def _checked_targets(targets: Iterable[str]) -> list[str]:
    words = [targets] if isinstance(targets, str) else list(targets)
    if not words or not all(isinstance(word, str) and word.strip() for word in words):
        raise InputError(f"targets must be a list of words, not {targets!r:.80}.")
    return words


class _MaskFiller:
    def __init__(self, model: Model):
        self._model = model
        self._output = masked_word_layer(model)
        self._template = model.runner.preprocessor.template
        self._tokenizer = cast(Tokenizer, model.stored.vocabulary)
        self._special_ids = set(self._tokenizer.special_ids)
        self._max_length = model.config.traits().max_length
        # Some WordPiece tokenizers make one unknown piece of a rare letter and the word around it.
        (trial,) = self._tokenizer.tokenize([f"a{_STAND_IN}a"])
        self._stand_in = _STAND_IN if len(trial.ids) > 2 else f" {_STAND_IN} "

    def likeliest(self, masks: Sequence[_Mask], top: int) -> Iterator[Predictions]:
        tokenizer = self._tokenizer
        states, rows = self._states([self._encode(mask) for mask in masks])
        for probabilities in self._output.probabilities(states[rows]):
            of_pieces = probabilities[: len(tokenizer)]
            best = np.argpartition(-of_pieces, min(top, len(of_pieces)) - 1)[:top]
            yield [(tokenizer.spelling(piece), float(of_pieces[piece])) for piece in best.tolist()]

    def of_targets(self, masks: Sequence[_Mask], words: list[str]) -> Iterator[Predictions]:
        inputs = [self._encode(mask, word.strip()) for mask in masks for word in words]
        states, rows = self._states(inputs)
        bits = self._output.predict(states, rows, np.array([each.target for each in inputs])).bits
        for probabilities in np.exp2(-bits).reshape(len(masks), len(words)).tolist():
            yield list(zip(words, probabilities, strict=True))

    def _encode(self, mask: _Mask, word: str | None = None) -> _Masked:
        """Tokenize the text with `word` in this mask's place, and then put the masks back."""
        tokenizer = self._tokenizer
        string = mask.parts[0]
        spans = []
        for number, part in enumerate(mask.parts[1:]):
            filler = word if word and number == mask.number else self._stand_in
            spans.append((len(string), len(string) + len(filler)))
            string += filler + part
        (pieces,) = tokenizer.tokenize([string])
        ids = pieces.ids.tolist()
        ranges = overlapping(pieces.spans, spans)

        target = None
        if word:
            first, end = ranges[mask.number]
            # A piece that is only the space before the word is not masked.
            if end - first > 1 and not tokenizer.spelling(ids[first]):
                first = ranges[mask.number, 0] = first + 1
            is_one_piece = end - first == 1 and ids[first] not in self._special_ids
            if not is_one_piece or string[slice(*pieces.spans[first])].strip() not in word:
                raise InputError(
                    f"A mask stands for one piece, and in text {mask.line} this model reads"
                    f" '{word}' as {list(map(tokenizer.piece, ids[first:end]))}. Compare whole"
                    " texts with `score`."
                )
            target = ids[first]

        masked: list[int] = []
        position = 0
        for first, end in ranges.tolist():
            masked += [*ids[position:first], tokenizer.mask]
            position = end
        masked += ids[position:]
        length = len(masked) + self._template.count()
        if length > self._max_length:
            raise InputError(
                f"Text {mask.line} has {length:,} pieces, and this model reads"
                f" {self._max_length:,}. Shorten it. It begins {mask.parts[0]!r:.40}."
            )
        return _Masked(tuple(masked), mask.number, target)

    def _states(self, inputs: list[_Masked]) -> tuple[States, np.ndarray]:
        """The states at all masks, and each input's row of them. Equal texts are read once."""
        segments, is_mask = [], []
        first_rows = {}
        num_rows = 0
        for ids in dict.fromkeys(each.ids for each in inputs):
            segment = add_special_tokens(self._template, np.array(ids))
            positions = np.flatnonzero(segment.tokens == self._tokenizer.mask)
            kept = range(positions[0], positions[-1] + 1)
            segments.append(segment._replace(kept=kept))
            is_mask.append(segment.tokens[kept] == self._tokenizer.mask)
            first_rows[ids] = num_rows
            num_rows += len(positions)
        rows = np.array([first_rows[each.ids] + each.number for each in inputs])
        return states_at(self._model, segments)[np.concatenate(is_mask)], rows
