"""How surprising a model finds each word of a text, given those before it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxemb.analysis.language_models.likelihood import Scored, ScoringOptions, predicts_masked
from jaxemb.analysis.language_models.scoring import (
    CHUNK_CHARACTERS,
    NO_OPENING,
    scorer_for,
    text_to_score,
)
from jaxemb.batching.packing import concatenated_ranges, in_chunks
from jaxemb.errors import Caveats, InputError, ModelError, warn_of
from jaxemb.formats.inputs import Texts, each_text, find_inputs, index_of, is_lone
from jaxemb.formats.memory import MemorySource, is_table
from jaxemb.formats.readers.word_rows import WordRows, check_not_word_rows, read_word_rows
from jaxemb.formats.reading import ReadOptions
from jaxemb.formats.results import Table
from jaxemb.inference.model import Model, ModelSource, as_model
from jaxemb.progress import Progress
from jaxemb.text.alignment import Tokens
from jaxemb.text.words import StringOrWords, Text

Rows = list[dict[str, Any]]

# Several words, or in a script without spaces, several characters and then a full stop.
_SENTENCE = re.compile(r"\S\s+\S|\w\w[。！？]")


def surprisal(
    text: Texts,
    model: ModelSource,
    *,
    by: str | Sequence[str] | None = None,
    bow_correction: bool = False,
    entropy: bool = False,
    start_token: str | None = None,
    progress: bool = False,
    **reading: Any,
) -> Table:
    """Each word's surprisal in bits, given the words before it. ELMo also reads backwards.

    `text` is a string, or a list of its words. For a table, files, and lists of word lists or of
    sentences, there is a row for every word of every text, with the text's `line`.

    by: for a table with one word per row, the columns that tell its texts apart, or [] if it is all
        one text. Its own rows then come back, with the new columns after their own.
    bow_correction: count a word's end as part of it, where a tokenizer marks words' beginnings.
    entropy: add that of the model's prediction just before each word.
    start_token: what a causal model reads before each text, in place of its own.
    reading: `format`, `column`, `encoding` and `pretokenized`, as for `read_texts`.
    """
    options = ScoringOptions(
        bow_correction=bow_correction, entropy=entropy, start_token=start_token
    )
    read_options = ReadOptions.parse(reading, "surprisal")
    sources = find_inputs(text, "texts")
    if by is not None:
        table = read_word_rows(sources, read_options, [by] if isinstance(by, str) else by)
        by_text = _score_words(table.texts, as_model(model), options, progress)
        return _beside_own_columns(table, by_text).with_index(index_of(text), line_column=None)
    check_not_word_rows(sources[0], read_options)
    texts, is_one = _one_or_many(sources, read_options, is_lone(text))
    rows = Table()
    for line, words in enumerate(_score_words(texts, as_model(model), options, progress)):
        where = {} if is_one else {"line": line}
        rows += [where | word for word in words]
    return rows.with_index(index_of(text))


def _score_words(
    texts: Sequence[StringOrWords], model: Model, options: ScoringOptions, progress: bool
) -> list[Rows]:
    """A text that stands several times, as it may once for each reader, is scored once."""
    if not model.config.traits().causal and "softmax" not in model.stored.params["heads"]:
        hint = " With a masked model, use `score`." if predicts_masked(model) else ""
        raise ModelError(
            "Surprisal needs a causal model such as GPT-2 or Llama, an AWD-LSTM, or an ELMo that"
            f" has its softmax, as one trained here does.{hint}"
        )
    scorer = scorer_for(model, options)
    keys = [text if isinstance(text, str) else tuple(text) for text in texts]
    distinct = dict(zip(keys, texts, strict=True))
    by_text: list[Rows] = []
    unopened = 0
    with Progress("Scoring", len(distinct), show=progress) as bar:
        prepared = map(text_to_score, distinct.values())
        for chunk in in_chunks(prepared, lambda text: len(text.string), CHUNK_CHARACTERS):
            for text, scored in zip(chunk, scorer.score(chunk, [0] * len(chunk)), strict=True):
                by_text.append(list(_word_rows(text, scored)))
                unopened += scored.unpredicted
            bar.advance(len(chunk))
    warn_of(Caveats({NO_OPENING.format("The first word's is left empty."): unopened}))
    by_key = dict(zip(distinct, by_text, strict=True))
    return [by_key[key] for key in keys]


def _beside_own_columns(table: WordRows, by_text: list[Rows]) -> Table:
    scored = (word for words in by_text for word in words)
    rows = Table()
    for own, word in zip(table.rows, scored, strict=True):
        added = {name: value for name, value in word.items() if name != "word"}
        if taken := added.keys() & own.keys():
            raise InputError(f"The table already has a column '{min(taken)}'. Rename it first.")
        rows.append(own | added)
    return rows


def _one_or_many(
    sources: list[str], options: ReadOptions, is_lone: bool
) -> tuple[list[StringOrWords], bool]:
    """The texts, and whether the user gave just one."""
    items: list[StringOrWords] = list(each_text(sources, options, strings="files"))
    if is_lone:
        return items, True
    is_list = isinstance(sources[0], MemorySource) and not is_table(sources[0].content)
    strings = [item for item in items if isinstance(item, str)]
    if not is_list or len(strings) < len(items):
        return items, False
    sentences = list(filter(_SENTENCE.search, strings))
    words = [string for string in strings if string.strip() and not _SENTENCE.search(string)]
    if words and sentences:
        raise InputError(
            f"This list could be the words of one text, such as {words[0]!r:.40}, or several texts,"
            f" such as {sentences[0]!r:.40}. For one text, give a string. For several, give a"
            " table, such as [{'text': text} for text in texts]."
        )
    return (items, False) if sentences else ([strings], True)


def _word_rows(text: Text, scored: Scored) -> Iterator[dict[str, object]]:
    if not text.words:
        return
    words, tokens, shares = _shares(text, scored.tokens)
    columns = {
        name: np.bincount(words, shares * column[tokens]).astype(column.dtype).tolist()
        for name, column in scored.columns.items()
    }
    first_tokens = tokens[np.searchsorted(words, range(len(text.words)))]
    if "entropy" in columns:
        columns["entropy"] = scored.columns["entropy"][first_tokens].tolist()
    for index, word in enumerate(text.words):
        values = {name: column[index] for name, column in columns.items()}
        is_unknown = scored.unpredicted and first_tokens[index] == 0
        yield {"word": word} | (dict.fromkeys(values) if is_unknown else values)


def _shares(text: Text, tokenized: Tokens) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs of a word and a token, and the word's share of that token. A token's shares add to 1.

    Words that lie in one token share it by their characters in it.
    """
    firsts, ends = tokenized.word_ranges.T.copy()
    # A token of white space goes to the word after it, and the last word takes all that is left.
    firsts = np.minimum(firsts, [0, *ends[:-1]])
    ends[-1] = len(tokenized.spans)
    counts = ends - firsts
    words = np.repeat(np.arange(len(counts)), counts)
    tokens = concatenated_ranges(firsts, counts)

    word_starts, word_ends = np.array(text.spans)[words].T
    token_starts, token_ends = tokenized.spans[tokens].T
    overlaps = np.minimum(word_ends, token_ends) - np.maximum(word_starts, token_starts)
    characters = np.maximum(overlaps, 1)
    return words, tokens, characters / np.bincount(tokens, characters)[tokens]
