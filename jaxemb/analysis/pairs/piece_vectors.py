"""The vectors of every piece of two lists of texts, a pair at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemb.analysis.shared_arguments import check_one_layer
from jaxemb.batching.preprocessor import Encoding
from jaxemb.errors import Caveats, InputError
from jaxemb.formats.inputs import Texts, count_characters, each_text
from jaxemb.formats.reading import ReadOptions
from jaxemb.formats.texts import Input, Words
from jaxemb.inference.embed import EmbedOptions
from jaxemb.inference.model import Model
from jaxemb.inference.pooling import pool
from jaxemb.progress import Progress
from jaxemb.text.alignment import single_tokens

TextPair = tuple[str | Words, str | Words]

_MAX_CHARACTERS = 50_000  # Time and memory grow with the product of the two texts' lengths.
_QUIET_PAIRS = 200  # Fewer are embedded with no progress bar.


class Embedded(NamedTuple):
    encoding: Encoding
    with_special: Float[np.ndarray, "tokens dim"]
    """The vectors of its pieces and of its special tokens. A blank text has none."""
    own: slice
    """Which of those are of `encoding.ids`."""


def read_side_by_side(options: ReadOptions, **sides: Texts) -> list[TextPair]:
    """Both sides are read first, so that lists of different lengths are refused before any work."""
    (first_name, first), (second_name, second) = (
        (name, list(each_text(texts, options))) for name, texts in sides.items()
    )
    if len(first) != len(second):
        raise InputError(
            f"There are {len(first):,} {first_name} and {len(second):,} {second_name}. Each needs"
            " its own, on the same line."
        )
    pairs = list(zip(first, second, strict=True))
    for line, pair in enumerate(pairs):
        if count_characters(Input(*pair)) > _MAX_CHARACTERS:
            raise InputError(
                f"Pair {line} is past the limit of {_MAX_CHARACTERS:,} characters. Split its texts."
            )
    return pairs


def embed_pairs(
    model: Model, pairs: Sequence[TextPair], layer: int
) -> Iterator[tuple[Embedded, Embedded]]:
    """The texts of many pairs are packed together, and one that recurs among them is read once."""
    check_one_layer(layer)
    layers = EmbedOptions(layer).layer_numbers(model.num_layers)
    runner = model.runner
    preprocessor = runner.preprocessor

    def key(text: str | Words) -> object:
        return text if isinstance(text, str) else tuple(text)

    def embed(chunk: list[TextPair], caveats: Caveats) -> list[tuple[Embedded, Embedded]]:
        distinct = {key(text): Input(text) for pair in chunk for text in pair}
        encodings = preprocessor.encode(list(distinct.values()), caveats)
        activations = runner.run([preprocessor.windows(each) for each in encodings], layers)
        (vectors,) = pool(activations, list(map(single_tokens, activations.sizes)), ["mean"])
        by_text = np.split(vectors, np.cumsum(activations.sizes)[:-1])
        embedded = {}
        for name, encoding, own in zip(distinct, encodings, by_text, strict=True):
            start = preprocessor.offset
            embedded[name] = Embedded(encoding, own, slice(start, start + len(encoding.ids)))
        return [(embedded[key(first)], embedded[key(second)]) for first, second in chunk]

    with Progress("Embedding", len(pairs), show=len(pairs) > _QUIET_PAIRS) as progress:
        for chunk in runner.map_chunks(
            embed, pairs, lambda pair: count_characters(Input(*pair)), 1
        ):
            progress.advance(len(chunk))
            yield from chunk
