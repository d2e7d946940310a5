"""What `embed_spans` makes of texts: a vector for one stretch of each."""

import dataclasses
import operator
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jaxemb.errors import InputError, suggestion, warn
from jaxemb.formats.vectors import Embedding
from jaxemb.inference.options import EmbedOptions
from jaxemb.inference.pipeline import Work
from jaxemb.inference.pooling import Pooler
from jaxemb.inference.reducing import Vectors
from jaxemb.inference.requests import Request, beside, joined
from jaxemb.inference.runners import Runner
from jaxemb.models.base import Traits
from jaxemb.text.alignment import overlapping
from jaxemb.text.phrases import find_phrase
from jaxemb.text.words import Span

Target = Span | str
"""Characters from start to end, or a word or phrase to find."""


class SpanVectors:
    """Finds every span at once. A text that has several is then read once for them all."""

    def __init__(self, runner: Runner, traits: Traits, options: EmbedOptions):
        self._runner, self._options = runner, options
        self.layers = options.layer_numbers(traits.depth + 1)
        self._spans: dict[Request, list[Span]] = {}
        self._rows: dict[Request, list[int]] = {}

    def find(
        self, requests: Iterable[Request], targets: Target | Iterable[Target], mask: bool
    ) -> list[Request]:
        """The distinct inputs that the model must read."""
        repeated, wholes = [], {}
        each = beside(map(_hashable, requests), _as_many(targets), "spans")
        for row, (request, target) in enumerate(each):
            if request not in wholes:
                parts = request.parts()
                wholes[request] = joined(parts).string, int(parts[0].from_words)
            string, lead = wholes[request]  # our string for a list of words begins with a space
            (start, end), *others = _locate(target, string[lead:], row)
            repeated += [row] * bool(others)
            span = start + lead, end + lead
            request = dataclasses.replace(request, masked=span) if mask else request
            self._spans.setdefault(request, []).append(span)
            self._rows.setdefault(request, []).append(row)
        if repeated:
            warn(
                f"{len(repeated):,} text(s) have their phrase more than once, and its first use was"
                f" taken. To choose another, give (start, end). The first is text {repeated[0]}."
            )
        return list(self._spans)

    def prepare(self, requests: Sequence[Request], first_line: int, notes: Counter[str]) -> Work:
        calls, tokenized = self._runner.prepare_words(requests, notes)
        ranges = []
        for request, tokens, origin in zip(requests, tokenized, calls.starts, strict=True):
            for row, span in zip(self._rows[request], self._spans[request], strict=True):
                first, end = overlapping(tokens.spans, span)
                if first == end:
                    shown = tokens.text.string[slice(*span)]
                    raise InputError(f"Text {row}: the tokenizer keeps nothing of {shown!r:.60}.")
                ranges.append(np.array([first, end]) + origin + tokens.markers)
        options = self._options
        combine = None if options.is_one_layer else options.combine

        def present(vectors: Vectors) -> list[Embedding]:
            ends = np.cumsum([len(self._rows[request]) for request in requests])
            return [Embedding([], None, own, 0) for own in np.split(vectors, ends[:-1], axis=1)]

        return Work(Pooler(calls, np.array(ranges), [options.pooling], combine), present)

    def gather(self, results: Iterable[Embedding], dim: int) -> np.ndarray:
        """From a result for each distinct input, a row for each of the user's texts."""
        options, depth = self._options, len(self.layers)
        if options.combine and not options.is_one_layer:
            depth, dim = 1, dim * (depth if options.combine == "concat" else 1)
        vectors = np.empty((depth, sum(map(len, self._rows.values())), dim), np.float32)
        for result, rows in zip(results, self._rows.values(), strict=True):
            vectors[:, rows] = result.vectors
        return vectors[0] if options.is_one_layer or options.combine else vectors

    def report(self, notes: Counter[str]) -> None:
        self._runner.report(notes)


def _hashable(request: Request) -> Request:
    texts = request.text, request.pair
    return Request(*(tuple(text) if isinstance(text, list) else text for text in texts))  # type: ignore[arg-type]


def _as_span(target: object) -> Span | None:
    try:
        start, end = map(operator.index, target)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        return None
    return start, end


def _as_many(targets: Target | Iterable[Target]) -> Iterable[object] | str:
    """A lone (start, end) is for a lone text."""
    is_lone = isinstance(targets, Sequence | np.ndarray) and _as_span(targets)
    return [targets] if is_lone else targets


def _locate(target: object, text: str, row: int) -> list[Span]:
    if isinstance(target, str):
        found = find_phrase(target, text, match_case=True) or find_phrase(target, text)
        if not found:
            raise InputError(
                f"Text {row} does not have {target!r:.60} as whole words."
                f"{suggestion(target, text.split())} For a part of a word, give (start, end)."
            )
        return found
    if not (span := _as_span(target)):
        raise InputError(f"Span {row} must be (start, end) or a phrase, not {target!r:.60}.")
    start, end = span
    if not 0 <= start < end <= len(text) or text[start:end].isspace():
        raise InputError(
            f"Span {row}, {span}, holds no word of its text, which has {len(text):,} characters."
            " A span counts characters, from its start up to but not including its end."
        )
    # A piece may own the space before it, so a space at either end would bring in a neighbour.
    held = text[start:end]
    return [(end - len(held.lstrip()), start + len(held.rstrip()))]
