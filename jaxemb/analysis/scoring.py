"""How surprising a model finds whole texts, and each word of one."""

from collections.abc import Sized

import numpy as np

from jaxemb.analysis.language_models import language_model
from jaxemb.errors import ModelError, warn
from jaxemb.formats.results import Table
from jaxemb.inference.model import Input, ModelSource, as_model
from jaxemb.inference.packing import in_chunks
from jaxemb.inference.requests import Request, Texts, as_written, requests_of
from jaxemb.progress import Progress
from jaxemb.text.words import Text

_CHUNK_CHARACTERS = 1 << 17


def score(
    texts: Texts,
    model: ModelSource,
    *,
    prefix: Texts | None = None,
    separator: str = " ",
    whole_words: bool = False,
    progress: bool = False,
) -> Table:
    """A row for each text, with its `bits` and the number of `tokens` that they are summed over.

    Fewer bits mean a likelier text. They are the surprisal under a causal model or ELMo, and
    minus the pseudo-log-likelihood under a masked model, where each piece is masked in turn.

    prefix: text that the model reads first, and that is not scored. One for all, or one for each.
    separator: what joins a prefix to its text, unless there is white space there already.
    whole_words: a masked model also has the rest of a piece's word hidden from it.
    """
    requests = requests_of(texts, prefix)
    scorer, rows, unknown = language_model(as_model(model), whole_words), Table(), 0
    total = len(texts) if isinstance(texts, Sized) and not isinstance(texts, str) else None
    with Progress("Scoring", total, show=progress) as bar:
        for chunk in in_chunks(requests, lambda request: request, _CHUNK_CHARACTERS):
            wholes, starts = zip(*(_after_prefix(each, separator) for each in chunk), strict=True)
            for request, (_, columns) in zip(chunk, scorer.score(wholes, starts), strict=True):
                text = request.text if isinstance(request.text, str) else " ".join(request.text)
                bits = columns["bits"]
                rows.append({"text": text, "bits": float(bits.sum()), "tokens": len(bits)})
                unknown += int(np.sum(~columns["known"])) if "known" in columns else 0
            bar.advance(len(chunk))
    if unknown:
        warn(
            f"{unknown:,} word(s) are not in the model's vocabulary, and were scored as its unknown"
            " word, which it may find quite likely. `surprisal` shows which they are."
        )
    return rows


def _after_prefix(request: Request, separator: str) -> tuple[Text, int]:
    """The whole that the model reads, and the character at which the prefix ends."""
    text = as_written(request.text)
    if not request.pair:
        return text, 0
    prefix = as_written(request.pair)
    is_apart = prefix.string[-1:].isspace() or text.string[:1].isspace() or not text.string
    before = prefix.string + ("" if is_apart else separator)
    spans = [(start + len(before), end + len(before)) for start, end in text.spans]
    whole = Text(before + text.string, prefix.words + text.words, prefix.spans + spans, False)
    return whole, len(before.rstrip(" "))


def surprisal(text: Input, model: ModelSource) -> Table:
    """Each word's surprisal in bits, given the words before it. ELMo also reads backwards.

    `text` is one text: a string, or a list of words. For many texts, use `score`.
    """
    loaded, given = as_model(model), as_written(text)
    heads = loaded._stored.params["heads"]
    if not loaded.config.traits().causal and "softmax" not in heads:
        raise ModelError(
            "Surprisal needs GPT-2, GPT-1, an AWD-LSTM, or an ELMo that has its softmax, as one"
            " trained here does." + " With a masked model, use `score`." * ("masked_word" in heads)
        )
    if phrases := [word for word in given.words if len(word.split()) > 1]:
        warn(
            f"A list is read as the words of one text, so {phrases[0]!r:.60} is one word that"
            " follows those before it. To compare texts, use jaxemb.score(texts, model)."
        )
    ((ends, columns),) = language_model(loaded).score([given], [0])
    # A word takes every token since the last word's, so the words add up to the whole.
    by_word = {
        name: np.diff(np.cumsum(column)[ends - 1], prepend=0).astype(column.dtype).tolist()
        for name, column in columns.items()
    }
    return Table(
        {"word": word, **{name: column[index] for name, column in by_word.items()}}
        for index, word in enumerate(given.words)
    )
