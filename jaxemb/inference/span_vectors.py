"""`embed_spans`: a vector for one word or phrase of each text.

A text that is given several times, with different spans, is tokenized and read once.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemb.batching.packing import in_chunks
from jaxemb.batching.preprocessor import Encoding, SubwordPreprocessor
from jaxemb.batching.special_tokens import Segment
from jaxemb.errors import Caveats, InputError, warn, warn_of
from jaxemb.formats.inputs import count_characters, zip_with_texts
from jaxemb.formats.texts import Input
from jaxemb.inference.embed import EmbedOptions
from jaxemb.inference.pooling import Ranges, Vectors, combine_layers, pool
from jaxemb.inference.runner import Runner
from jaxemb.progress import Progress
from jaxemb.text.alignment import overlapping
from jaxemb.text.span_finding import SpanFinder, Target, one_for_each
from jaxemb.text.words import Span

_CHUNK_CHARACTERS = 1 << 16
_CHARACTERS_PER_PIECE = 4


class _Wanted(NamedTuple):
    """A distinct input, the rows of the result that ask about it, and the span of each."""

    input: Input
    rows: list[int]
    spans: list[Span]


class _Reading(NamedTuple):
    """What the model reads once, and for some rows of the result, the tokens that each pools."""

    segments: list[Segment]
    rows: list[int]
    ranges: Ranges


def embed_spans(
    runner: Runner,
    inputs: Iterable[Input],
    targets: Target | Iterable[Target],
    options: EmbedOptions,
    mask: bool,
    progress: bool,
) -> Float[np.ndarray, "... texts dim"]:
    layers = options.layer_numbers(runner.traits.depth + 1)
    wanted = _find_spans(inputs, targets)
    num_rows = sum(len(own.rows) for own in wanted)
    caveats = Caveats()
    readings = _readings(runner, wanted, mask, caveats)

    no_rows = np.empty((len(layers), 0, runner.traits.dim))
    depth, _, dim = combine_layers(no_rows, options.layer_combination).shape
    vectors = np.empty((depth, num_rows, dim), np.float32)
    embed = functools.partial(_embed_chunk, runner, options, layers)
    with Progress("Embedding", num_rows, show=progress) as bar:
        for rows, pooled in runner.map_chunks(embed, readings, _characters_in, len(layers)):
            vectors[:, rows] = pooled
            bar.advance(len(rows))
    warn_of(caveats)
    return vectors if options.has_layer_axis else vectors[0]


def _embed_chunk(
    runner: Runner, options: EmbedOptions, layers: list[int], chunk: list[_Reading], _: Caveats
) -> tuple[list[int], Vectors]:
    activations = runner.run([reading.segments for reading in chunk], layers)
    ranges = [reading.ranges for reading in chunk]
    vectors = pool(activations, ranges, [options.pooling], options.layer_combination)
    return [row for reading in chunk for row in reading.rows], vectors


def _characters_in(reading: _Reading) -> int:
    return _CHARACTERS_PER_PIECE * sum(len(segment.tokens) for segment in reading.segments)


def _find_spans(inputs: Iterable[Input], targets: Target | Iterable[Target]) -> list[_Wanted]:
    distinct, numbers = _distinct(inputs)
    targets_by_input: list[dict[int, object]] = [{} for _ in distinct]
    each_row = zip_with_texts(numbers, one_for_each(targets, len(numbers)), "spans")
    for row, (number, target) in enumerate(each_row):
        targets_by_input[number][row] = target

    wanted, repeated = [], []
    for each, own_targets in zip(distinct, targets_by_input, strict=True):
        finder = SpanFinder(each.text, each.pair)
        uses = {row: finder.find(target, row) for row, target in own_targets.items()}
        wanted.append(_Wanted(each, list(uses), [spans[0] for spans in uses.values()]))
        repeated += [row for row, spans in uses.items() if len(spans) > 1]
    if repeated:
        warn(
            f"{len(repeated):,} text(s) have their phrase more than once, and its first use was"
            " taken. To choose another, give its word's number, or (start, end). The first is"
            f" text {min(repeated)}."
        )
    return wanted


def _distinct(inputs: Iterable[Input]) -> tuple[list[Input], list[int]]:
    """The distinct inputs, and for each of those given, its number among them."""
    distinct: list[Input] = []
    known: dict[Hashable, int] = {}
    numbers: list[int] = []
    previous = None
    for each in inputs:
        # A long list of words that follows itself is not looked at again.
        if previous and each.text is previous.text and each.pair is previous.pair:
            numbers.append(numbers[-1])
            continue
        key = tuple(tuple(text) if isinstance(text, list) else text for text in each)
        if key not in known:
            known[key] = len(distinct)
            distinct.append(each)
        numbers.append(known[key])
        previous = each
    return distinct, numbers


def _readings(
    runner: Runner, wanted: list[_Wanted], mask: bool, caveats: Caveats
) -> Iterator[_Reading]:
    preprocessor = runner.preprocessor
    for chunk in in_chunks(wanted, lambda own: count_characters(own.input), _CHUNK_CHARACTERS):
        encodings = preprocessor.encode([own.input for own in chunk], caveats)
        for own, encoding in zip(chunk, encodings, strict=True):
            ranges = _token_ranges(own, encoding)
            if not mask:
                segments = preprocessor.windows(encoding)
                yield _Reading(segments, own.rows, ranges + preprocessor.offset)
            elif isinstance(preprocessor, SubwordPreprocessor):
                yield from _masked_readings(preprocessor, encoding, own.rows, ranges)
            else:
                raise InputError("This model reads whole words, and has neither pairs nor a mask.")


def _masked_readings(
    preprocessor: SubwordPreprocessor, encoding: Encoding, rows: list[int], ranges: Ranges
) -> Iterator[_Reading]:
    """For each distinct span, the model reads only the window around its mask."""
    rows_by_range = defaultdict(list)
    for row, (start, stop) in zip(rows, ranges.tolist(), strict=True):
        rows_by_range[start, stop].append(row)
    for (start, stop), sharing in rows_by_range.items():
        window = preprocessor.masked_window(encoding, start, stop)
        yield _Reading([window], sharing, np.tile([0, 1], (len(sharing), 1)))


def _token_ranges(wanted: _Wanted, encoding: Encoding) -> Ranges:
    ranges = overlapping(encoding.spans, wanted.spans)
    for row, span, (first, end) in zip(wanted.rows, wanted.spans, ranges.tolist(), strict=True):
        if end <= first:
            lost = encoding.text.string[slice(*span)]
            raise InputError(f"Text {row}: the tokenizer keeps nothing of {lost!r:.60}.")
    return ranges
