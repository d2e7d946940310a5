"""Running a subword model over many texts: pieces, pairs, masks and windows."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

import flax.linen as nn
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from jaxemb.batching.windows import Window, make_windows
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.errors import ConfigError, InputError, warn
from jaxemb.inference.options import Input
from jaxemb.inference.pooling import Calls
from jaxemb.inference.requests import Request, joined
from jaxemb.inference.runner import Packer, Segment
from jaxemb.inference.tokens import Tokens
from jaxemb.text.alignment import Alignment, align
from jaxemb.text.tokenizers import Pieces, Tokenizer
from jaxemb.text.words import Text


class Encoded(NamedTuple):
    """A text or a pair as pieces, without the special tokens at its ends."""

    text: Text
    pieces: Pieces
    ranges: Int[np.ndarray, "words 2"]
    """Each word's first piece, and one past its last."""
    second: int | None
    """For a pair, how many of the pieces are those of its second text."""


class PackedRunner:
    """For any model that reads pieces."""

    def __init__(self, module: nn.Module, model: StoredModel, mesh: Mesh, warm_up: Sequence[str]):
        if warm_up:
            raise ConfigError("A warm-up is for ELMo alone. Leave it out for this model.")
        self._traits, self.packer = model.config.traits(), Packer(module, model, mesh)
        self._tokenizer = tokenizer = cast(Tokenizer, model.vocabulary)
        self._before, self._after = tokenizer.markers
        self._last_types = tokenizer.last_types(self._traits.num_types)

    def _room(self, max_length: int) -> int:
        return max(max_length - len(self._before) - len(self._after), 0)

    def prepare_words(
        self, requests: Sequence[Request], notes: Counter[str]
    ) -> tuple[Calls, list[Tokens]]:
        encoded = self.encode(requests, notes)
        calls = self.packer.lay_out(list(map(self._windows_over, encoded)))
        tokens = []
        for text, pieces, ranges, _ in encoded:
            labels = functools.partial(self._label, pieces.ids)
            tokens.append(Tokens(text, len(self._before), ranges, pieces.spans, labels))
        return calls, tokens

    def encode(self, requests: Sequence[Request], notes: Counter[str]) -> list[Encoded]:
        tokenizer, parts = self._tokenizer, [request.parts() for request in requests]
        texts = list(itertools.chain.from_iterable(parts))
        tokenized = tokenizer.tokenize([text.string for text in texts])
        aligned = align([text.spans for text in texts], tokenized, tokenizer.unknown)
        notes["unknown"] += sum(alignment.unknown_words for alignment in aligned)
        in_turn, encoded = iter(aligned), []
        for own in parts:
            text, first = joined(own), next(in_turn)
            if len(own) == 1:
                encoded.append(Encoded(text, first.pieces, first.ranges, None))
            else:
                second = next(in_turn)
                pieces, ranges = self._join(first, second, len(text.string) - len(own[1].string))
                encoded.append(Encoded(text, pieces, ranges, len(second.pieces.ids)))
        return encoded

    def _windows_over(self, encoded: Encoded) -> list[Segment]:
        text, pieces, ranges, second = encoded
        if not len(ranges):
            return []
        count, room = len(pieces.ids), self._room(self._traits.max_length)
        windows = make_windows(count, room, ranges[:, 0], self._traits.causal)
        segments = self._segments(pieces.ids, windows)
        if second is None:
            return segments
        self._check_pair_fits(text, count)
        types = self._tokenizer.last_types(self._traits.num_types, second)
        return [segment._replace(last_types=types) for segment in segments]

    def window_with_mask(self, encoded: Encoded, first: int, end: int) -> Segment:
        """The window around one mask, in the place of the pieces from `first` up to `end`."""
        ids, second = encoded.pieces.ids, encoded.second
        following = len(ids) - end
        if second is not None:
            self._check_pair_fits(encoded.text, first + 1 + following)
            if following < second:  # the mask takes the place of pieces of the second text
                second = following + 1 + max(first - (len(ids) - second), 0)
        room = self._room(self._traits.max_length) - 1
        wanted_before = room if self._traits.causal else max(room // 2, room - following)
        left = ids[max(first - wanted_before, 0) : first].tolist()
        right = ids[end : end + room - len(left)].tolist()
        tokens = [*self._before, *left, self._tokenizer.mask, *right, *self._after]
        position = len(self._before) + len(left)
        types = self._tokenizer.last_types(self._traits.num_types, second)
        return Segment(np.array(tokens, np.int32), range(position, position + 1), types)

    def _check_pair_fits(self, text: Text, count: int) -> None:
        room = self._room(self._traits.max_length)
        if count > room:
            raise InputError(
                f"A pair has {count:,} pieces, and this model reads {room:,} at once. Shorten"
                f" one of its texts. It begins {text.string.strip()!r:.60}."
            )

    def _join(self, first: Alignment, second: Alignment, shift: int) -> tuple[Pieces, np.ndarray]:
        """`shift` is where the second text's characters begin. A marker has none of its own."""
        between = np.array(self._tokenizer.between_texts, np.int32)
        ids = np.concatenate([first.pieces.ids, between, second.pieces.ids])
        nowhere = np.full((len(between), 2), first.pieces.spans.max(initial=0))
        spans = np.concatenate([first.pieces.spans, nowhere, second.pieces.spans + shift])
        ranges = np.concatenate([first.ranges, second.ranges + len(ids) - len(second.pieces.ids)])
        return Pieces(ids, spans), ranges

    def _label(self, ids: np.ndarray) -> list[str]:
        return list(map(self._tokenizer.piece, ids))

    def prepare_sentences(
        self, texts: Sequence[Input], prompt: str, max_length: int, notes: Counter[str]
    ) -> tuple[Calls, int]:
        strings = [prompt + (text if isinstance(text, str) else " ".join(text)) for text in texts]
        of_prompt, *whole = (pieces.ids for pieces in self._tokenizer.tokenize([prompt, *strings]))
        room, has_markers = self._room(max_length), bool(self._before or self._after)
        notes["too long"] += sum(len(ids) > room for ids in whole)
        segments = [
            self._segments(
                ids, [Window(*[slice(0, len(ids))] * 2)] if len(ids) or has_markers else []
            )
            for ids in (ids[:room] for ids in whole)
        ]
        prompt_size = self._prompt_size(of_prompt[:room]) if prompt else 0
        return self.packer.lay_out(segments), prompt_size

    def _prompt_size(self, ids: np.ndarray) -> int:
        """As sentence-transformers counts it, which its models were trained with.

        It takes only one special token off the end. XLNet has two there, so the first piece of the
        text counts as the prompt's.
        """
        tokens = [*self._before, *ids.tolist(), *self._after]
        ends_in_special = bool(tokens) and tokens[-1] in self._tokenizer.control_ids
        return len(tokens) - ends_in_special

    def _segments(self, ids: np.ndarray, windows: list[Window]) -> list[Segment]:
        """Each window between markers. The outer windows keep the outer markers' vectors."""
        before, after, segments = len(self._before), len(self._after), []
        for seen, kept in windows:
            tokens = np.array([*self._before, *ids[seen].tolist(), *self._after], np.int32)
            low = 0 if seen.start == 0 else kept.start - seen.start + before
            high = kept.stop - seen.start + before + after * (seen.stop == len(ids))
            segments.append(Segment(tokens, range(low, high), self._last_types))
        return segments

    def report(self, notes: Counter[str]) -> None:
        if notes["unknown"]:
            warn(
                f"{notes['unknown']:,} word(s) have no character that the tokenizer keeps,"
                " and were embedded as its unknown piece."
            )
