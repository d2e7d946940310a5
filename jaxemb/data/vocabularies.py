"""Training a vocabulary of any kind on a corpus."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxemb.data.prepare import count_strings, count_words
from jaxemb.errors import ConfigError
from jaxemb.formats.sources import ReadOptions, read_corpus_lines
from jaxemb.text.subwords import fold
from jaxemb.text.vocabulary import Vocabulary, WordVocabulary, train_by_merging
from jaxemb.text.words import split_sentences

SubwordAlgorithm = Literal["wordpiece", "bpe", "unigram", "sentencepiece-bpe"]
Algorithm = Literal[SubwordAlgorithm, "words"]


class Recipe(NamedTuple):
    algorithm: Algorithm
    size: int
    lowercase: bool | None = None
    """By default wordpiece and bpe do, as BERT did, and the others keep the text as it is."""
    strip_accents: bool | None = None
    """By default, as wordpiece and bpe lower-case."""


class Trained(NamedTuple):
    vocabulary: Vocabulary
    strings: Counter[str]
    """How often each string between white space occurs in the corpus."""
    sentencepiece_model: bytes | None = None


def train_vocabulary(sources: Sequence[str], options: ReadOptions, recipe: Recipe) -> Trained:
    algorithm, size, lowercase, strip_accents = recipe
    if algorithm == "words" and (lowercase or strip_accents):
        raise ConfigError("A vocabulary of words keeps case and accents, as ELMo does.")
    strings = count_strings(sources, options)
    if algorithm == "words":
        counts = count_words(strings, options.pretokenized)
        return Trained(WordVocabulary.most_frequent(counts, size), strings)
    if algorithm in ("wordpiece", "bpe"):
        lowercase = lowercase is not False
        switches = lowercase, lowercase if strip_accents is None else strip_accents
        return Trained(
            train_by_merging(strings, size, algorithm == "wordpiece", *switches), strings
        )

    from jaxemb.text import sentence_pieces

    switches = bool(lowercase), bool(strip_accents)
    lines = (line for source in sources for line in read_corpus_lines(source, options))
    sentences = (fold(sentence, *switches) for line in lines for sentence in split_sentences(line))
    model = sentence_pieces.train(sentences, size, is_bpe=algorithm == "sentencepiece-bpe")
    return Trained(sentence_pieces.to_tokenizer(model, "the new model", *switches), strings, model)
