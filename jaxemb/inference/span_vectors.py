"""What `embed_spans` makes of texts: a vector for one stretch of each."""

import dataclasses
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from jaxemb.errors import InputError, suggestion, warn
from jaxemb.formats.vectors import Embedding
from jaxemb.inference.options import EmbedOptions
from jaxemb.inference.pipeline import Work
from jaxemb.inference.pooling import Pooler
from jaxemb.inference.reducing import Vectors
from jaxemb.inference.requests import Request, Texts, beside, joined, requests_of
from jaxemb.inference.runners import Runner
from jaxemb.models.base import Traits
from jaxemb.text.alignment import overlapping
from jaxemb.text.phrases import find_phrase
from jaxemb.text.words import Span

Target = Span | str
"""Characters from start to end, or a word or phrase to find."""


class _Text:
    """One distinct input. It is hashed by identity, however long it is."""

    def __init__(self, request: Request):
        parts = request.parts()
        self.request = request
        self.lead = int(parts[0].from_words)  # our string for a list of words begins with a space
        self.written = joined(parts).string[self.lead :]


class SpanVectors:
    """Finds every span at once. A text that has several is then read once for them all."""

    def __init__(self, runner: Runner, traits: Traits, options: EmbedOptions):
        self._runner, self._options = runner, options
        self.layers = options.layer_numbers(traits.depth + 1)
        self._wanted: dict[tuple[_Text, Span | None], list[tuple[int, Span]]] = {}
        """By a text and what is masked in it, the rows of the result and their spans."""

    def find(
        self, texts: Texts, pairs: Texts | None, targets: Target | Iterable[Target], mask: bool
    ) -> list[Request]:
        """The distinct inputs that the model must read."""
        repeated = []
        for row, (text, target) in enumerate(
            beside(_texts(texts, pairs), _as_many(targets), "spans")
        ):
            (start, end), *others = _locate(target, text.written, row)
            repeated += [row] * bool(others)
            span = start + text.lead, end + text.lead
            self._wanted.setdefault((text, span if mask else None), []).append((row, span))
        if repeated:
            warn(
                f"{len(repeated):,} text(s) have their phrase more than once, and its first use was"
                f" taken. To choose another, give (start, end). The first is text {repeated[0]}."
            )
        return [dataclasses.replace(text.request, masked=span) for text, span in self._wanted]

    @functools.cached_property
    def _in_order(self) -> list[list[tuple[int, Span]]]:
        return list(self._wanted.values())

    def prepare(self, requests: Sequence[Request], first_line: int, notes: Counter[str]) -> Work:
        calls, tokenized = self._runner.prepare_words(requests, notes)
        wanted, ranges = self._in_order[first_line : first_line + len(requests)], []
        for own, tokens, origin in zip(wanted, tokenized, calls.starts, strict=True):
            found = overlapping(tokens.spans, [span for _, span in own])
            for row, span in itertools.compress(own, found[:, 1] <= found[:, 0]):
                shown = tokens.text.string[slice(*span)]
                raise InputError(f"Text {row}: the tokenizer keeps nothing of {shown!r:.60}.")
            ranges.append(found + origin + tokens.markers)
        options = self._options
        combine = None if options.is_one_layer else options.combine

        def present(vectors: Vectors) -> list[Embedding]:
            ends = np.cumsum(list(map(len, wanted)))
            return [Embedding([], None, own, 0) for own in np.split(vectors, ends[:-1], axis=1)]

        return Work(Pooler(calls, np.concatenate(ranges), [options.pooling], combine), present)

    def gather(self, results: Iterable[Embedding], dim: int) -> np.ndarray:
        """From a result for each distinct input, a row for each of the user's texts."""
        options, depth = self._options, len(self.layers)
        if options.combine and not options.is_one_layer:
            depth, dim = 1, dim * (depth if options.combine == "concat" else 1)
        vectors = np.empty((depth, sum(map(len, self._in_order)), dim), np.float32)
        for result, own in zip(results, self._in_order, strict=True):
            vectors[:, [row for row, _ in own]] = result.vectors
        return vectors[0] if options.is_one_layer or options.combine else vectors

    def report(self, notes: Counter[str]) -> None:
        self._runner.report(notes)


def _texts(texts: Texts, pairs: Texts | None) -> Iterator[_Text]:
    """Equal inputs give one object. An input that follows itself is not even looked at again."""
    known: dict[Hashable, _Text] = {}
    previous = None
    for request in requests_of(texts, pairs):
        if not (previous and request.text is previous[0] and request.pair is previous[1]):
            previous = request.text, request.pair
            key = tuple(tuple(part) if isinstance(part, list) else part for part in previous)
            text = known.get(key) or known.setdefault(key, _Text(request))
        yield text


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
