"""How surprising a model finds whole texts, and each word of one."""

import re
from collections.abc import Iterator

import numpy as np

from jaxemb.analysis.language_models.likelihood import Scored, scorer_for
from jaxemb.batching.packing import concatenated_ranges, in_chunks
from jaxemb.errors import InputError, ModelError, warn
from jaxemb.formats.inputs import (
    Texts,
    count_characters,
    count_of,
    each_text,
    find_inputs,
    index_of,
    is_lone,
    read_with_pairs,
)
from jaxemb.formats.memory import MemorySource, is_table
from jaxemb.formats.results import Table
from jaxemb.formats.texts import Input
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.progress import Progress
from jaxemb.text.alignment import Tokens
from jaxemb.text.detokenizing import as_written, detokenize
from jaxemb.text.words import StringOrWords, Text

_CHUNK_CHARACTERS = 1 << 17
# Several words, or in a script without spaces, several characters and then a full stop.
_SENTENCE = re.compile(r"\S\s+\S|\w\w[。！？]")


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
    # A tuple could be (prefix, text) or (text, prefix), so it is refused.
    requests = read_with_pairs(each_text(texts), prefix)
    scorer = scorer_for(as_model(model), whole_words)
    rows = Table()
    unknown = 0
    with Progress("Scoring", count_of(texts), show=progress) as bar:
        for chunk in in_chunks(requests, count_characters, _CHUNK_CHARACTERS):
            wholes, starts = zip(*(_after_prefix(each, separator) for each in chunk), strict=True)
            for (given, _), scored in zip(chunk, scorer.score(wholes, starts), strict=True):
                text = given if isinstance(given, str) else detokenize(given).string
                bits = scored.columns["bits"]
                rows.append({"text": text, "bits": float(bits.sum()), "tokens": len(bits)})
                if "known" in scored.columns:
                    unknown += int(np.sum(~scored.columns["known"]))
            bar.advance(len(chunk))
    if unknown:
        warn(
            f"{unknown:,} word(s) are not in the model's vocabulary, and were scored as its unknown"
            " word, which it may find quite likely. `surprisal` shows which they are."
        )
    return rows.with_index(index_of(texts))


def _to_score(text: StringOrWords) -> Text:
    """White space at the end belongs to no word, so it is left out."""
    return as_written(text.rstrip() if isinstance(text, str) else text)


def _after_prefix(request: Input, separator: str) -> tuple[Text, int]:
    """The whole that the model reads, and the character at which the prefix ends."""
    text = _to_score(request.text)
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


def surprisal(text: Texts, model: ModelSource, *, progress: bool = False) -> Table:
    """Each word's surprisal in bits, given the words before it. ELMo also reads backwards.

    `text` is a string, or a list of its words. For a table, files, and lists of word lists or of
    sentences, there is a row for every word of every text, with the text's `line`.
    """
    texts, is_one = _one_or_many(text)
    loaded = as_model(model)
    heads = loaded.stored.params["heads"]
    if not loaded.config.traits().causal and "softmax" not in heads:
        hint = " With a masked model, use `score`." if "masked_word" in heads else ""
        raise ModelError(
            "Surprisal needs GPT-2, GPT-1, an AWD-LSTM, or an ELMo that has its softmax, as one"
            f" trained here does.{hint}"
        )
    scorer = scorer_for(loaded)
    rows = Table()
    numbered = enumerate(map(_to_score, texts))
    with Progress("Scoring", len(texts), show=progress) as bar:
        for chunk in in_chunks(numbered, lambda item: len(item[1].string), _CHUNK_CHARACTERS):
            results = scorer.score([each for _, each in chunk], [0] * len(chunk))
            for (line, each), scored in zip(chunk, results, strict=True):
                where = {} if is_one else {"line": line}
                rows += [where | row for row in _word_rows(each, scored)]
            bar.advance(len(chunk))
    return rows.with_index(index_of(text))


def _one_or_many(given: Texts) -> tuple[list[StringOrWords], bool]:
    """The texts, and whether the user gave a lone one."""
    sources = find_inputs(given, "texts")
    items: list[StringOrWords] = list(each_text(sources, strings="files"))
    if is_lone(given):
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
    for index, word in enumerate(text.words):
        yield {"word": word} | {name: column[index] for name, column in columns.items()}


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
