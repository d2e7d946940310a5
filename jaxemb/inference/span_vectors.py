"""What `embed_spans` makes of texts: a vector for one span of each."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Int

from jaxemb.batching.packing import in_chunks
from jaxemb.errors import InputError, warn
from jaxemb.formats.embeddings import Embedding
from jaxemb.formats.inputs import Texts
from jaxemb.inference.device_pooling import Vectors
from jaxemb.inference.options import EmbedOptions
from jaxemb.inference.packed_runner import PackedRunner
from jaxemb.inference.pipeline import Work
from jaxemb.inference.pooling import Pooler
from jaxemb.inference.requests import Request, beside, requests_of
from jaxemb.inference.runner import Segment
from jaxemb.inference.runners import Runner
from jaxemb.models.architecture import Traits
from jaxemb.text.alignment import overlapping
from jaxemb.text.span_finding import SpanFinder, one_for_each
from jaxemb.text.span_finding import Target as Target
from jaxemb.text.words import Span

_CHUNK_CHARACTERS = 1 << 16
_CHARACTERS_PER_PIECE = 4


class _Wanted(NamedTuple):
    """Some rows of the result, and the span of each."""

    rows: list[int]
    spans: list[Span]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _MaskedRequest(Request):
    """Of its text, the model reads only the window around one mask."""

    window: Segment

    def __len__(self) -> int:
        return _CHARACTERS_PER_PIECE * len(self.window.tokens)


class SpanVectors:
    """Finds every span at once. A text that has several is then tokenized once for them all."""

    def __init__(self, runner: Runner, traits: Traits, options: EmbedOptions):
        self._runner, self._options = runner, options
        self.layers = options.layer_numbers(traits.depth + 1)
        self._wanted: list[_Wanted] = []
        """For each input that `find` gave."""
        self._notes = Counter[str]()

    def find(
        self, texts: Texts, pairs: Texts | None, targets: Target | Iterable[Target], mask: bool
    ) -> Sequence[Request]:
        """The distinct inputs that the model must read."""
        requests, numbers = _distinct(requests_of(texts, pairs))
        targets_by_text: list[dict[int, object]] = [{} for _ in requests]
        each = beside(numbers, one_for_each(targets, len(numbers)), "spans")
        for row, (number, target) in enumerate(each):
            targets_by_text[number][row] = target

        wanted, repeated = [], []
        for request, own_targets in zip(requests, targets_by_text, strict=True):
            finder = SpanFinder(request)
            uses = {row: finder.find(target, row) for row, target in own_targets.items()}
            wanted.append(_Wanted(list(uses), [spans[0] for spans in uses.values()]))
            repeated += [row for row, spans in uses.items() if len(spans) > 1]
        if repeated:
            warn(
                f"{len(repeated):,} text(s) have their phrase more than once, and its first use was"
                " taken. To choose another, give its word's number, or (start, end). The first is"
                f" text {min(repeated)}."
            )
        if not mask:
            self._wanted = wanted
            return requests
        masked = list(self._with_masks(requests, wanted))
        self._wanted = [own for _, own in masked]
        return [request for request, _ in masked]

    def _with_masks(
        self, requests: list[Request], wanted: list[_Wanted]
    ) -> Iterator[tuple[Request, _Wanted]]:
        runner = self._runner
        if not isinstance(runner, PackedRunner):
            raise InputError("This model reads whole words, and has neither pairs nor a mask.")
        chunks = in_chunks(requests, lambda request: request, _CHUNK_CHARACTERS)
        all_encoded = (each for chunk in chunks for each in runner.encode(chunk, self._notes))
        for request, encoded, own in zip(requests, all_encoded, wanted, strict=True):
            ranges = _pieces_of(own, encoded.pieces.spans, encoded.text.string)
            by_range: dict[tuple[int, int], _Wanted] = {}
            for row, span, (first, end) in zip(own.rows, own.spans, ranges.tolist(), strict=True):
                sharing = by_range.setdefault((first, end), _Wanted([], []))
                sharing.rows.append(row)
                sharing.spans.append(span)
            for (first, end), sharing in by_range.items():
                window = runner.window_with_mask(encoded, first, end)
                yield _MaskedRequest(request.text, request.pair, window=window), sharing

    def prepare(self, requests: Sequence[Request], first_line: int, notes: Counter[str]) -> Work:
        wanted = self._wanted[first_line : first_line + len(requests)]
        counts = [len(own.rows) for own in wanted]
        if isinstance(requests[0], _MaskedRequest):
            windows = [[request.window] for request in cast(list[_MaskedRequest], requests)]
            calls = self._runner.packer.lay_out(windows)
            ranges = np.repeat(calls.starts, counts)[:, None] + np.arange(2)
        else:
            calls, tokenized = self._runner.prepare_words(requests, notes)
            by_text = [
                _pieces_of(own, tokens.spans, tokens.text.string) + start + tokens.markers
                for own, tokens, start in zip(wanted, tokenized, calls.starts, strict=True)
            ]
            ranges = np.concatenate(by_text)
        options = self._options
        combine = None if options.is_one_layer else options.combine

        def present(vectors: Vectors) -> list[Embedding]:
            by_request = np.split(vectors, np.cumsum(counts)[:-1], axis=1)
            return [Embedding([], None, own, 0) for own in by_request]

        return Work(Pooler(calls, ranges, [options.pooling], combine), present)

    def gather(self, results: Iterable[Embedding], dim: int) -> np.ndarray:
        """From a result for each distinct input, a row for each of the user's texts."""
        options, depth = self._options, len(self.layers)
        if options.combine and not options.is_one_layer:
            depth, dim = 1, dim * (depth if options.combine == "concat" else 1)
        vectors = np.empty((depth, sum(len(own.rows) for own in self._wanted), dim), np.float32)
        for result, own in zip(results, self._wanted, strict=True):
            vectors[:, own.rows] = result.vectors
        return vectors[0] if options.is_one_layer or options.combine else vectors

    def report(self, notes: Counter[str]) -> None:
        self._runner.report(notes + self._notes)


def _distinct(requests: Iterable[Request]) -> tuple[list[Request], list[int]]:
    """The distinct requests, and for each of those given, its number among them."""
    distinct: list[Request] = []
    known: dict[Hashable, int] = {}
    numbers, previous = [], None
    for request in requests:
        # A long list of words that follows itself is not looked at again.
        if not (previous and request.text is previous[0] and request.pair is previous[1]):
            previous = request.text, request.pair
            key = tuple(tuple(part) if isinstance(part, list) else part for part in previous)
            number = known.setdefault(key, len(distinct))
            if number == len(distinct):
                distinct.append(request)
        numbers.append(number)
    return distinct, numbers


def _pieces_of(
    wanted: _Wanted, pieces: Int[np.ndarray, "pieces 2"], string: str
) -> Int[np.ndarray, "spans 2"]:
    """For each span, its first piece and one past its last."""
    ranges = overlapping(pieces, wanted.spans)
    for row, (start, end), (first, last) in zip(*wanted, ranges.tolist(), strict=True):
        if last <= first:
            raise InputError(
                f"Text {row}: the tokenizer keeps nothing of {string[start:end]!r:.60}."
            )
    return ranges
