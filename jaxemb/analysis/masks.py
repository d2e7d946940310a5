"""What a masked model expects in the place of a mask."""

import re
from collections.abc import Iterable
from typing import cast

import numpy as np

from jaxemb.analysis.language_models import masked_word_layer
from jaxemb.analysis.predictions import states_at
from jaxemb.analysis.uses import check_positive
from jaxemb.errors import InputError
from jaxemb.formats.results import Table
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.inference.packer import Segment
from jaxemb.inference.packing import in_chunks
from jaxemb.inference.requests import Texts, as_written, each_text
from jaxemb.text.subwords import Tokenizer

_MASK = re.compile(r"\[MASK\]|<mask>")
_CHUNK_PIECES = 1 << 15


def fill_mask(
    text: Texts, model: ModelSource, *, top: int = 5, targets: Iterable[str] | None = None
) -> Table:
    """The likeliest pieces for each [MASK] or <mask> in a text, or in each of many.

    With `targets`, the rows are for those words instead, likeliest first. Each must be one piece.
    """
    check_positive(top=top)
    texts = [_MASK.split(as_written(each).string) for each in each_text(text)]
    for line, parts in enumerate(texts):
        if len(parts) == 1:
            which = "the text" if isinstance(text, str) else f"text {line}"
            raise InputError(f"Write [MASK] in {which}, in the place of the word to guess.")
    loaded = as_model(model)
    output, tokenizer = masked_word_layer(loaded), cast(Tokenizer, loaded._stored.vocabulary)
    choices = None if targets is None else _Targets(tokenizer, targets)
    rows = Table()
    encoded = (_encode(tokenizer, parts, loaded.config.traits().max_length) for parts in texts)
    for chunk in in_chunks(enumerate(encoded), lambda item: item[1][0].tokens, _CHUNK_PIECES):
        segments = [segment for _, (segment, _) in chunk]
        is_mask = np.concatenate([is_mask[own.kept] for _, (own, is_mask) in chunk])
        chances = output.probabilities(states_at(loaded, segments)[is_mask])
        for line, _ in chunk:
            where = {} if isinstance(text, str) else {"line": line}
            for number, before in enumerate(texts[line][:-1]):
                row = next(chances)[: len(tokenizer)]
                found = choices.after(before) if choices else _likeliest(tokenizer, row, top)
                rows += [
                    {**where, "mask": number, "word": word, "score": float(row[index])}
                    for word, index in sorted(found, key=lambda choice: -row[choice[1]])
                ]
    return rows


def _encode(tokenizer: Tokenizer, parts: list[str], max_length: int) -> tuple[Segment, np.ndarray]:
    """The text with a mask between its parts, and which of its tokens are those masks."""
    ids, places = [tokenizer.start], []
    # The piece that fills a mask brings its own space.
    for pieces in tokenizer.tokenize([*map(str.rstrip, parts[:-1]), parts[-1]]):
        ids += [*pieces.ids, tokenizer.mask]
        places.append(len(ids) - 1)
    ids[places.pop()] = tokenizer.end
    if len(ids) > max_length:
        raise InputError(f"The text {parts[0]!r:.40} has {len(ids):,} pieces, past {max_length}.")
    segment = Segment(np.array(ids, np.int32), range(places[0], places[-1] + 1))
    return segment, np.isin(np.arange(len(ids)), places)


def _likeliest(tokenizer: Tokenizer, chances: np.ndarray, top: int) -> list[tuple[str, int]]:
    best = np.argpartition(-chances, min(top, len(chances)) - 1)[:top]
    return [(tokenizer.spelling(index), index) for index in best.tolist()]


class _Targets:
    """Many tokenizers have one piece for a word after a space, and another for it elsewhere."""

    def __init__(self, tokenizer: Tokenizer, words: Iterable[str]):
        given = [words] if isinstance(words, str) else list(words)
        if not given or not all(isinstance(word, str) for word in given):
            raise InputError(f"targets must be a list of words, not {words!r:.80}.")
        self._tokenizer, self._words = tokenizer, given
        self._found: dict[str, list[tuple[str, int]]] = {}

    def after(self, before: str) -> list[tuple[str, int]]:
        """Each word with its piece, for a mask that follows this text."""
        space = " " * before[-1:].isspace()
        if space not in self._found:
            self._found[space] = [(word, self._piece(space + word.strip())) for word in self._words]
        return self._found[space]

    def _piece(self, word: str) -> int:
        ids = self._tokenizer.tokenize([word])[0].ids.tolist()
        if len(ids) != 1 or ids[0] in self._tokenizer.control_ids:
            raise InputError(
                f"A mask stands for one piece, and this model reads '{word.strip()}' as"
                f" {list(map(self._tokenizer.piece, ids))}. Compare whole texts with `score`."
            )
        return ids[0]
