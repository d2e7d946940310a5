"""All the words of a static model, with their vectors."""

from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import Float

from jaxemb.text.word_vocabulary import WordVocabulary

if TYPE_CHECKING:
    from jaxemb.inference.model import Model

_WORDS_IN_A_TEXT = 128


def word_table(model: "Model") -> tuple[list[str], Float[np.ndarray, "words dim"]] | None:
    """The commonest word is first. A contextual model has no such table."""
    if not model.config.traits().static:
        return None
    words = cast(WordVocabulary, model._stored.vocabulary).words[len(WordVocabulary.MARKERS) :]
    texts = (words[at : at + _WORDS_IN_A_TEXT] for at in range(0, len(words), _WORDS_IN_A_TEXT))
    return words, np.concatenate([result.vectors for result in model.stream(texts, layers=0)])
