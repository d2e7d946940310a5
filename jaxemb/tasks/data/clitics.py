"""A string as the words that a tagger of entities reads: `Norway`, `'s`; `l'`, `Italie`."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxemb.tasks.data.examples import Passage
from jaxemb.text.phrases import split_clitics
from jaxemb.text.words import Span, as_string, word_spans


class Part(NamedTuple):
    """A word, or one of the parts of a word that has a clitic."""

    text: str
    span: Span
    word: int
    """The number of the word that it is in."""


def word_parts(passage: Passage, with_clitics_apart: bool) -> list[Part]:
    """The words of a list are the user's own choice, so they stay whole."""
    string = as_string(passage)
    splits_words = with_clitics_apart and isinstance(passage, str)
    parts = []
    for number, whole in enumerate(word_spans(passage)):
        spans = split_clitics(string, [whole]) if splits_words else [whole]
        parts += [Part(string[slice(*span)], span, number) for span in spans]
    return parts


def one_entity_a_word(parts: Sequence[Part], tags: Sequence[str]) -> list[str]:
    """Tags in IOB2, mended so that an entity may leave a clitic out, but never consists of one.

    A model that was trained on whole words has learnt no tag for the later parts of a word.
    """
    mended = list(tags)
    for index in range(1, len(parts)):
        before, tag = mended[index - 1], tags[index]
        if parts[index].word != parts[index - 1].word:
            continue
        follows_clitic = parts[index - 1].text.endswith(("'", "’"))
        if before == "O":
            mended[index] = tag if follows_clitic else "O"
        elif follows_clitic or (tag != "O" and tag[1:] == before[1:]):  # L'Oréal; McDonald's
            mended[index] = f"I{before[1:]}"
        else:
            mended[index] = "O"
    return mended
