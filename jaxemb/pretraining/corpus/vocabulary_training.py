"""Training a vocabulary of any kind on a corpus."""

import itertools
import random
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, TypeVar

import regex

from jaxemb.devices.workers import Workers
from jaxemb.errors import ConfigError
from jaxemb.pretraining.corpus.raw_text import CorpusOptions, RawText, read_batches
from jaxemb.progress import Progress, say
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.tokenizers.builders import LEAST_BYTE_BPE_SIZE, fold, train_byte_bpe
from jaxemb.text.vocabularies.merges import too_small, train_by_merging
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.text.words import split_sentences, split_words

T = TypeVar("T")
SubwordAlgorithm = Literal["wordpiece", "bpe", "byte-bpe", "unigram", "sentencepiece-bpe"]
Algorithm = Literal[SubwordAlgorithm, "words"]

_MAX_COUNTED_STRINGS = 5_000_000
# Stripping accents drops every non-spacing mark. All but the generic ones are part of a script's
# spelling: the vowels of Hindi, Thai or Arabic, or the voicing of kana.
_SPELLING_MARK = regex.compile(
    r"(?V1)[\p{Mn}--[\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe20-\ufe2f\p{VS}]]"
)


class Trained(NamedTuple):
    vocabulary: Vocabulary
    strings: Counter[str]
    """How often each string between white space occurs in the corpus."""
    sentencepiece_model: bytes | None = None


class Sample(NamedTuple):
    """The lines that a vocabulary learns from: each with a chance of `share`."""

    text: RawText
    workers: Workers
    share: float = 1.0
    seed: int = 0

    def _each_group(self, draw: Callable[["_GroupSample"], T], whole: bool) -> Iterator[T]:
        samples = (
            _GroupSample(self.text.options, group.sources, whole, self.share, f"{self.seed} {n}")
            for n, group in enumerate(self.text.groups)
        )
        return self.workers.map(draw, samples, ahead=2 * self.workers.count)

    def count_strings(self) -> Counter[str]:
        """How often each string between white space occurs."""
        counts: Counter[str] = Counter()
        with Progress("Counting words", len(self.text.groups)) as progress:
            for found in self._each_group(_GroupSample.count_strings, whole=False):
                counts = _add(counts, found)
                progress.advance()
        if not counts:
            raise self._too_small()
        return counts

    def _too_small(self) -> ConfigError:
        return ConfigError(f"A vocabulary.sample of {self.share} takes no line. Raise it.")

    def passages(self) -> Iterator[str]:
        """Running text, with its line ends."""
        passages = self.texts(whole_documents=True)
        first = next(passages, None)
        if first is None:
            raise self._too_small()
        return itertools.chain([first], passages)

    def texts(self, whole_documents: bool) -> Iterator[str]:
        if self.share < 1:
            groups = self._each_group(_GroupSample.texts, whole_documents)
            return itertools.chain.from_iterable(groups)
        # All of a group's text would be too much to send from a worker.
        sources = [source for group in self.text.groups for source in group.sources]
        batches = read_batches(self.text.options, sources, whole_documents)
        return (item[0] for batch in batches for item in batch.items)


class _GroupSample(NamedTuple):
    """What a worker needs to draw one group's part of a sample."""

    options: CorpusOptions
    sources: list[str]
    whole_documents: bool
    share: float
    seed: str

    def _batches(self) -> Iterator[list[str]]:
        chance = random.Random(self.seed).random
        for batch in read_batches(self.options, self.sources, self.whole_documents):
            yield [item[0] for item in batch.items if chance() < self.share]

    def texts(self) -> list[str]:
        return list(itertools.chain.from_iterable(self._batches()))

    def count_strings(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for lines in self._batches():
            counts = _add(counts, itertools.chain.from_iterable(map(str.split, lines)))
        return counts


def _add(counts: Counter[str], more: Iterable[str]) -> Counter[str]:
    """Past a limit, the rarest strings are forgotten."""
    counts.update(more)
    if len(counts) > _MAX_COUNTED_STRINGS:
        return Counter(dict(counts.most_common(_MAX_COUNTED_STRINGS // 2)))
    return counts


def count_words(strings: Counter[str], pretokenized: bool) -> Counter[str]:
    counts: Counter[str] = Counter()
    for string, count in strings.items():
        for word in split_words(string, pretokenized):
            counts[word] += count
    return counts


def _can_strip_accents(strings: Iterable[str]) -> bool:
    decomposed = (unicodedata.normalize("NFD", text) for text in strings if not text.isascii())
    example = max(filter(_SPELLING_MARK.search, decomposed), key=len, default=None)
    if example:
        say(
            f"Accents are kept, since stripping them would also strip the marks that spell"
            f" {example[:20]!r}. To strip them, pass --strip-accents (in a config,"
            " vocabulary.strip_accents=true)."
        )
    return not example


def train_vocabulary(
    sample: Sample,
    algorithm: Algorithm,
    size: int,
    lowercase: bool | None,
    strip_accents: bool | None,
) -> Trained:
    """By default wordpiece and bpe lower-case and strip accents, as BERT did. The rest do not."""
    if algorithm == "words" and (lowercase or strip_accents):
        raise ConfigError("A vocabulary of words keeps case and accents, as ELMo does.")
    strings = sample.count_strings()
    if algorithm == "words":
        counts = count_words(strings, sample.text.options.pretokenized)
        return Trained(WordVocabulary.most_frequent(counts, size), strings)
    if algorithm in ("wordpiece", "bpe"):
        lowercase = lowercase is not False
        if strip_accents is None:
            strip_accents = lowercase and _can_strip_accents(strings)
        is_wordpiece = algorithm == "wordpiece"
        merged = train_by_merging(strings, size, is_wordpiece, lowercase, strip_accents)
        return Trained(merged, strings)

    switches = bool(lowercase), bool(strip_accents)
    if algorithm == "byte-bpe":
        if size < LEAST_BYTE_BPE_SIZE:
            raise too_small(size, LEAST_BYTE_BPE_SIZE)
        return Trained(Tokenizer(train_byte_bpe(sample.passages(), size, *switches)), strings)

    from jaxemb.text.vocabularies import sentence_pieces

    lines = sample.texts(whole_documents=False)
    sentences = (fold(text, *switches) for line in lines for text in split_sentences(line))
    model = sentence_pieces.train(sentences, size, is_bpe=algorithm == "sentencepiece-bpe")
    return Trained(sentence_pieces.to_tokenizer(model, "the new model", *switches), strings, model)
