"""Running a subword model over many texts: pieces, pairs, masks and windows."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import cast

import flax.linen as nn
import numpy as np
from jax.sharding import Mesh

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.errors import ConfigError, InputError, warn
from jaxemb.inference.options import Input
from jaxemb.inference.packer import Packer, Segment
from jaxemb.inference.pooling import Calls
from jaxemb.inference.requests import Request, joined
from jaxemb.inference.tokens import Tokens
from jaxemb.inference.windows import Window, make_windows
from jaxemb.text.alignment import Alignment, align, overlapping
from jaxemb.text.subwords import Pieces, Tokenizer
from jaxemb.text.words import Span, Text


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
        tokenizer, parts = self._tokenizer, [request.parts() for request in requests]
        texts = list(itertools.chain.from_iterable(parts))
        tokenized = tokenizer.tokenize([text.string for text in texts])
        aligned = align([text.spans for text in texts], tokenized, tokenizer.unknown)
        notes["unknown"] += sum(alignment.unknown_words for alignment in aligned)
        in_turn = iter(aligned)
        prepared = [
            self._prepare(own, [next(in_turn) for _ in own], request.masked)
            for own, request in zip(parts, requests, strict=True)
        ]
        calls = self.packer.lay_out([segments for segments, _ in prepared])
        return calls, [tokens for _, tokens in prepared]

    def _prepare(
        self, parts: list[Text], aligned: list[Alignment], masked: Span | None
    ) -> tuple[list[Segment], Tokens]:
        text, room = joined(parts), self._room(self._traits.max_length)
        (pieces, ranges, _), *pair = aligned
        if pair:
            shift = len(text.string) - len(parts[1].string)
            pieces, ranges = self._join(aligned[0], aligned[1], shift)
        if masked:
            pieces, ranges = _replace(pieces, ranges, masked, self._tokenizer.mask)
        count = len(pieces.ids)
        windows = make_windows(count, room, ranges[:, 0], self._traits.causal)
        segments = self._segments(pieces.ids, windows) if len(ranges) else []
        if pair and count > room:
            raise InputError(
                f"A pair has {count:,} pieces, and this model reads {room:,} at once. Shorten"
                f" one of its texts. It begins {text.string.strip()!r:.60}."
            )
        if pair:
            second = int((pieces.spans[:, 1] > len(parts[0].string)).sum())
            types = self._tokenizer.last_types(self._traits.num_types, second)
            segments = [segment._replace(last_types=types) for segment in segments]
        labels = functools.partial(self._label, pieces.ids)
        return segments, Tokens(text, len(self._before), ranges, pieces.spans, labels)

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
        prompt_size = len(self._before) + len(of_prompt[:room]) if prompt else 0
        return self.packer.lay_out(segments), prompt_size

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


def _replace(
    pieces: Pieces, ranges: np.ndarray, span: Span, piece: int
) -> tuple[Pieces, np.ndarray]:
    """One piece in the place of all that overlap a span. The words among them now share it."""
    ((first, end),) = overlapping(pieces.spans, [span])
    if end <= first:
        return pieces, ranges
    ids = np.concatenate([pieces.ids[:first], [piece], pieces.ids[end:]])
    spans = np.concatenate([pieces.spans[:first], [span], pieces.spans[end:]])
    places = np.arange(len(pieces.ids))
    moved = np.minimum(places, first) + np.maximum(places - end + 1, 0)
    return Pieces(ids, spans), np.stack([moved[ranges[:, 0]], moved[ranges[:, 1] - 1] + 1], axis=1)
