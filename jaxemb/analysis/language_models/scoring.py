"""How surprising a model finds whole texts."""

import numpy as np

from jaxemb.analysis.language_models.likelihood import (
    CausalScorer,
    MaskedScorer,
    Scorer,
    ScoringOptions,
    predicts_masked,
)
from jaxemb.analysis.language_models.word_level_scorers import AwdLstmScorer, ElmoScorer
from jaxemb.batching.packing import in_chunks
from jaxemb.errors import Caveats, ModelError, warn, warn_of
from jaxemb.formats.inputs import (
    Texts,
    count_characters,
    count_of,
    each_text,
    index_of,
    read_with_pairs,
)
from jaxemb.formats.results import Table
from jaxemb.formats.texts import Input
from jaxemb.inference.model import Model, ModelSource, as_model
from jaxemb.models.registry import architecture_of
from jaxemb.progress import Progress
from jaxemb.text.detokenizing import as_written, detokenize
from jaxemb.text.words import StringOrWords, Text

CHUNK_CHARACTERS = 1 << 17
NO_OPENING = (
    "text(s) have no surprisal for their first piece, since this model has no token to begin a text"
    " with. {}"
)


def scorer_for(model: Model, options: ScoringOptions) -> Scorer:
    heads = model.stored.params["heads"]
    if model.config.traits().causal and architecture_of(model.config).unit == "pieces":
        return CausalScorer(model, options)
    if options.start_token is not None:
        raise ModelError("A start token is for a causal subword model, such as GPT-2 or Llama.")
    if "softmax" in heads:
        return ElmoScorer(model, options)
    if "next_word" in heads:
        return AwdLstmScorer(model, options)
    if predicts_masked(model):
        return MaskedScorer(model, options)
    raise ModelError(
        "This model has no output layer for words. Scoring needs a causal model such as Llama, a"
        " masked one such as google-bert/bert-base-uncased, or an ELMo or AWD-LSTM that was"
        " pre-trained here."
    )


def score(
    texts: Texts,
    model: ModelSource,
    *,
    prefix: Texts | None = None,
    separator: str = " ",
    whole_words: bool = False,
    start_token: str | None = None,
    progress: bool = False,
) -> Table:
    """A row for each text, with its `bits` and the number of `tokens` that they are summed over.

    Fewer bits mean a likelier text. They are the surprisal under a causal model or ELMo, and
    minus the pseudo-log-likelihood under a masked model, where each piece is masked in turn.

    prefix: text that the model reads first, and that is not scored. One for all, or one for each.
    separator: what joins a prefix to its text, unless there is white space there already.
    whole_words: a masked model also has the rest of a piece's word hidden from it.
    start_token: what a causal model reads before each text, in place of its own.
    """
    # A tuple could be (prefix, text) or (text, prefix), so it is refused.
    requests = read_with_pairs(each_text(texts), prefix)
    scorer = scorer_for(as_model(model), ScoringOptions(whole_words, start_token=start_token))
    rows = Table()
    unknown = unopened = 0
    with Progress("Scoring", count_of(texts), show=progress) as bar:
        for chunk in in_chunks(requests, count_characters, CHUNK_CHARACTERS):
            wholes, starts = zip(*(_after_prefix(each, separator) for each in chunk), strict=True)
            for (given, _), scored in zip(chunk, scorer.score(wholes, starts), strict=True):
                text = given if isinstance(given, str) else detokenize(given).string
                bits = scored.columns["bits"][scored.unpredicted :]
                unopened += scored.unpredicted
                total = None if scored.unpredicted and not len(bits) else float(bits.sum())
                rows.append({"text": text, "bits": total, "tokens": len(bits)})
                if "known" in scored.columns:
                    unknown += int(np.sum(~scored.columns["known"]))
            bar.advance(len(chunk))
    warn_of(
        Caveats({NO_OPENING.format("It is left out of `bits`. A prefix avoids that."): unopened})
    )
    if unknown:
        warn(
            f"{unknown:,} word(s) are not in the model's vocabulary, and were scored as its unknown"
            " word, which it may find quite likely. `surprisal` shows which they are."
        )
    return rows.with_index(index_of(texts))


def text_to_score(text: StringOrWords) -> Text:
    """White space at the end belongs to no word, so it is left out."""
    return as_written(text.rstrip() if isinstance(text, str) else text)


def _after_prefix(request: Input, separator: str) -> tuple[Text, int]:
    """The whole that the model reads, and the character at which the prefix ends."""
    text = text_to_score(request.text)
    if not request.pair or not text.words:
        return text, 0
    prefix = as_written(request.pair)
    has_space = prefix.string[-1:].isspace() or text.string[:1].isspace()
    if text.from_words and separator == " " and not has_space:
        # The list's first word may be a punctuation mark, which follows the prefix directly.
        spans = detokenize(prefix.words + text.words).spans
        _, prefix_end = spans[len(prefix.words) - 1]
        text_start, _ = spans[len(prefix.words)]
        separator = " " * (text_start - prefix_end)
    before = prefix.string + ("" if has_space else separator)
    spans = [(start + len(before), end + len(before)) for start, end in text.spans]
    whole = Text(before + text.string, prefix.words + text.words, prefix.spans + spans, False)
    return whole, len(before.rstrip(" "))
