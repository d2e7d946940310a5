"""Spans of words, and the schemes that write them as tags."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_TAG = re.compile(r"([BIMESLU])(?:-(.+))?", re.IGNORECASE)


class Span(NamedTuple):
    label: str
    start: int
    end: int


def are_span_tags(tags: Iterable[str]) -> bool:
    """Either all have a label, as B-PER has, or all are bare letters, as B and I are."""
    others = {tag.upper() for tag in tags} - {"O"}
    if not others or not all(map(_TAG.fullmatch, others)):
        return False
    if all(len(tag) > 1 for tag in others):
        return True
    # Single letters may also be plain tags, so a span must be able to begin and to end.
    is_bare = all(len(tag) == 1 for tag in others)
    return is_bare and "B" in others and (others == {"B"} or not others.isdisjoint("IEL"))


def to_spans(tags: Sequence[str]) -> list[Span]:
    """From IOB1, IOB2, BIOES, BMES or BILOU. A bare tag's span has the label "".

    As in conlleval, a tag that cannot continue a span begins one.
    """
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        match = _TAG.fullmatch(tag)
        if not match:
            is_open = False
            continue
        letter, label = match[1].upper(), match[2] or ""
        if is_open and letter in "IMEL" and spans[-1].label == label:
            spans[-1] = spans[-1]._replace(end=index + 1)
        else:
            spans.append(Span(label, index, index + 1))
        is_open = letter in "BIM"
    return spans


def to_iob2(tags: Sequence[str]) -> list[str]:
    written = ["O"] * len(tags)
    for label, start, end in to_spans(tags):
        suffix = label and f"-{label}"
        written[start:end] = [f"B{suffix}", *[f"I{suffix}"] * (end - start - 1)]
    return written


def forbidden_transitions(tags: Sequence[str]) -> np.ndarray:
    """A mask over a CRF's transitions. In IOB2, I-X comes only after B-X or I-X."""
    every = [*tags, "O"]

    def is_forbidden(before: str, tag: str) -> bool:
        return tag[:2] in ("I", "I-") and (before == "O" or before[1:] != tag[1:])

    return np.array([[is_forbidden(before, tag) for tag in every] for before in every])
