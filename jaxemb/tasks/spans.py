"""Spans of words, and the schemes that write them as tags."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_TAG = re.compile(r"([BIESLU])-(.+)", re.IGNORECASE)


class Span(NamedTuple):
    label: str
    start: int
    end: int


def are_span_tags(tags: Iterable[str]) -> bool:
    others = [tag for tag in tags if tag.upper() != "O"]
    return bool(others) and all(map(_TAG.fullmatch, others))


def to_spans(tags: Sequence[str]) -> list[Span]:
    """From IOB1, IOB2, BIOES or BILOU. As in conlleval, a tag that cannot go on begins a span."""
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        if not (found := _TAG.fullmatch(tag)):
            is_open = False
            continue
        place, label = found[1].upper(), found[2]
        if is_open and place in "IEL" and spans[-1].label == label:
            spans[-1] = spans[-1]._replace(end=index + 1)
        else:
            spans.append(Span(label, index, index + 1))
        is_open = place in "BI"
    return spans


def to_iob2(tags: Sequence[str]) -> list[str]:
    written = ["O"] * len(tags)
    for label, start, end in to_spans(tags):
        written[start:end] = [f"B-{label}", *[f"I-{label}"] * (end - start - 1)]
    return written


def forbidden_transitions(tags: Sequence[str]) -> np.ndarray:
    """In the layout of a CRF's: in IOB2, I-X comes only after B-X or I-X."""
    every = [*tags, "O"]
    return np.array([[b.startswith("I-") and a[1:] != b[1:] for b in every] for a in every])
