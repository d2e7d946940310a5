"""Where Char2vec would split a word."""

import numpy as np

from jaxemb.analysis.shared_arguments import check_positive
from jaxemb.devices import sharding
from jaxemb.errors import InputError, ModelError
from jaxemb.formats.inputs import Texts, each_text
from jaxemb.formats.results import Table
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.models.registry import architecture_of, word_tokens
from jaxemb.text.characters import utf8

_WORDS_AT_ONCE = 64


def morphemes(words: Texts, model: ModelSource, *, top: int = 3) -> Table:
    """For each word, its `top` likeliest splits into a `prefix` and a `suffix`.

    A split's `weight` is the share of the model's attention that it gets. The two ends of the word
    have a share too, so a word whose splits all weigh little is taken whole.
    """
    check_positive(top=top)
    given: list[str] = []
    for text in each_text(words):
        given += [text] if isinstance(text, str) else text
    loaded = as_model(model)
    split_weights = architecture_of(loaded.config).split_weights
    if not split_weights:
        raise ModelError("This model does not split words. Train one with the preset char2vec.")
    tokens = word_tokens(loaded.config, loaded.stored.vocabulary)
    for word in given:
        if tokens.caveats([word]).total():
            raise InputError(f"{word!r:.60} is longer than the model reads (model.word_length).")
    compiled = sharding.jit(split_weights, static_argnums=0)
    rows = Table()
    for start in range(0, len(given), _WORDS_AT_ONCE):
        batch = given[start : start + _WORDS_AT_ONCE]
        padded = tokens.encode(batch + [""] * (_WORDS_AT_ONCE - len(batch)))
        weights = np.asarray(compiled(loaded.module, loaded.params, padded))
        for word, own in zip(batch, weights, strict=False):
            splits = [(float(own[len(utf8(word[:at]))]), at) for at in range(1, len(word))]
            rows += [
                {"word": word, "prefix": word[:at], "suffix": word[at:], "weight": weight}
                for weight, at in sorted(splits, reverse=True)[:top]
            ]
    return rows
