"""All the words of a static model, with their vectors."""

from typing import TYPE_CHECKING, cast

import numpy as np

from jaxemb.errors import ModelError
from jaxemb.formats.values import Words
from jaxemb.formats.writers.static_vectors import StaticVectors, write_static_vectors
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import check_unused
from jaxemb.text.vocabularies.word_level import WordVocabulary

if TYPE_CHECKING:
    from jaxemb.inference.model import Model

_WORDS_IN_A_TEXT = 128


def word_table(model: "Model") -> StaticVectors | None:
    """The commonest word is first. A contextual model has no such table."""
    if not model.config.traits().static:
        return None
    words = cast(WordVocabulary, model._stored.vocabulary).words[len(WordVocabulary.MARKERS) :]
    starts = range(0, len(words), _WORDS_IN_A_TEXT)
    texts = (Words(words[start : start + _WORDS_IN_A_TEXT]) for start in starts)
    vectors = np.empty((len(words), model.dim), np.float32)
    for start, result in zip(starts, model.stream(texts, layers=0), strict=True):
        vectors[start : start + _WORDS_IN_A_TEXT] = result.vectors
    return StaticVectors(words, vectors)


def export_word_table(model: "Model", path: Name) -> None:
    check_unused(path)
    if not (table := word_table(model)):
        raise ModelError(
            "This model's vectors depend on the context, so it has no table of them. `distill`"
            " makes one from a corpus."
        )
    write_static_vectors(path, table)
