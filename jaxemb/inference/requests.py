"""What a user hands to a model: texts, and pairs of texts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from jaxemb.errors import InputError
from jaxemb.formats.inputs import Texts, each_text, is_lone, read_inputs
from jaxemb.inference.options import Input
from jaxemb.text.words import Text

T = TypeVar("T")

_EXHAUSTED = object()


def beside(texts: Iterable[T], others: Iterable[object] | str | None, name: str) -> Iterator[tuple]:
    """Each text with its own one of `others`. One string, or None, goes with every text."""
    if others is None or isinstance(others, str):
        yield from ((text, others) for text in texts)
        return
    if not hasattr(others, "__iter__"):
        raise InputError(f"Expected a list of {name}, one for each text, not {others!r:.80}.")
    rest, count = iter(others), 0
    for count, text in enumerate(texts, 1):
        if (other := next(rest, _EXHAUSTED)) is _EXHAUSTED:
            raise InputError(f"There are more texts than the {count - 1:,} {name}.")
        yield text, other
    if next(rest, _EXHAUSTED) is not _EXHAUSTED:
        raise InputError(f"There are more {name} than the {count:,} text(s).")


@dataclass(frozen=True, slots=True)
class Request:
    """One input of a model: a text, and perhaps a second that is read with it."""

    text: Input
    pair: Input | None = None

    def __len__(self) -> int:
        """In characters."""
        return _characters(self.text) + _characters(self.pair or "")

    def parts(self) -> list[Text]:
        return [Text.of(text) for text in (self.text, self.pair) if text is not None]


def _characters(text: Input) -> int:
    return len(text) if isinstance(text, str) else len(text) + len("".join(text))


def requests_of(texts: Texts, pairs: Texts | None = None) -> Iterator[Request]:
    if pairs is None:
        return (Request(text, pair) for text, pair in read_inputs(texts))
    if is_lone(pairs):
        (pair,) = each_text(pairs)
        return (Request(text, pair) for text in each_text(texts))
    return (Request(*both) for both in beside(each_text(texts), each_text(pairs), "pairs"))


def lone_texts(requests: Iterable[Request]) -> list[Text]:
    """For a model of whole words."""
    if any(request.pair is not None for request in requests):
        raise InputError("This model reads one text at a time, and has neither pairs nor a mask.")
    return [Text.of(request.text) for request in requests]


def joined(parts: list[Text]) -> Text:
    """A pair as one text, with a space between. Its spans are what the user sees of a pair."""
    if len(parts) == 1:
        return parts[0]
    first, second = parts
    before = first.string + " " * (not second.from_words)  # a list of words brings its own space
    spans = [(start + len(before), end + len(before)) for start, end in second.spans]
    from_words = first.from_words or second.from_words
    return Text(before + second.string, first.words + second.words, first.spans + spans, from_words)
