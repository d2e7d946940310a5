"""The surprisal of each token of a text, under each kind of language model."""

import abc
import functools
import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxemb.analysis.language_models.output_layer import OutputLayer, states_at
from jaxemb.batching.packing import in_chunks
from jaxemb.batching.preprocessor import WordPreprocessor, single_tokens
from jaxemb.batching.special_tokens import Segment, Template, add_special_tokens
from jaxemb.batching.windows import make_windows
from jaxemb.devices import sharding
from jaxemb.errors import Caveats, ModelError, warn_of
from jaxemb.inference.model import Model
from jaxemb.layers.basic import apply
from jaxemb.models.heads.pretraining_heads import (
    MaskedWordFeatures,
    output_table,
    piece_table,
)
from jaxemb.models.registry import architecture_of
from jaxemb.text.alignment import Alignment, align
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.text.words import Text

_CHUNK_TOKENS = 1 << 16
_WARM_UPS = 4
_WARM_UP_WORDS = 12
_FULL_STOPS = (".", "。", "।", "۔")
# The key is a model's runner, which is replaced whenever the parameters are.
_chosen_warm_ups: weakref.WeakKeyDictionary[object, Template] = weakref.WeakKeyDictionary()
_apply = sharding.jit(apply, static_argnums=0)


class Scored(NamedTuple):
    """One text's tokens, and what the model says of them."""

    ranges: Int[np.ndarray, "words 2"]
    """Each word's first token, and one past its last."""
    spans: Int[np.ndarray, "tokens 2"]
    """Each token's characters."""
    columns: dict[str, np.ndarray]
    """A value for each token after any prefix: "bits", and whatever else the model has to say."""


def scorer_for(model: Model, whole_words: bool = False) -> "_SubwordScorer | _WordScorer":
    heads = model.stored.params["heads"]
    if "softmax" in heads:
        return ElmoScorer(model)
    if "next_word" in heads:
        return AwdLstmScorer(model)
    if model.config.traits().causal and architecture_of(model.config).unit == "pieces":
        return CausalScorer(model)
    if "masked_word" in heads:
        return MaskedScorer(model, whole_words)
    raise ModelError(
        "This model has no output layer for words. Scoring needs a causal model such as GPT-2, a"
        " masked one such as google-bert/bert-base-uncased, or an ELMo or AWD-LSTM that was"
        " pre-trained here."
    )


def masked_word_layer(model: Model) -> OutputLayer:
    params = model.stored.params
    if "masked_word" not in params["heads"]:
        raise ModelError("This model has no masked-word head. Try google-bert/bert-base-uncased.")
    head = params["heads"]["masked_word"]
    table = piece_table(params)
    module = MaskedWordFeatures(model.config.traits().head_style, table.shape[1])
    return OutputLayer(table, head["bias"], functools.partial(_apply, module, jax.device_put(head)))


class _Example(NamedTuple):
    """A segment, and the token to be predicted at each of its kept positions."""

    segment: Segment
    targets: Int[np.ndarray, "kept"]


class _SubwordScorer(abc.ABC):
    """Texts that differ in one word share many contexts, and each context is computed once."""

    def __init__(self, model: Model, output: OutputLayer):
        self._model = model
        self._output = output
        self._max_length = model.config.traits().max_length
        self._tokenizer = cast(Tokenizer, model.stored.vocabulary)

    @abc.abstractmethod
    def _examples(self, text: Alignment, first: int) -> Iterator[_Example]:
        """Their targets are the text's tokens from the `first`, in order."""

    @abc.abstractmethod
    def _contexts(self, segment: Segment, trie: dict[Hashable, int]) -> list[Hashable]:
        """For each kept position, a key that is equal wherever the model's state is equal."""

    def score(self, texts: Sequence[Text], starts: Sequence[int]) -> list[Scored]:
        """What lies before a text's start, in characters, is read but not scored."""
        tokenized = self._tokenizer.tokenize([text.string for text in texts])
        aligned = align([text.spans for text in texts], tokenized, self._tokenizer.unknown)
        firsts = [
            _first_scored(text.pieces.spans, start)
            for text, start in zip(aligned, starts, strict=True)
        ]
        examples = itertools.chain.from_iterable(map(self._examples, aligned, firsts))
        chunks = in_chunks(examples, lambda example: len(example.segment.tokens), _CHUNK_TOKENS)
        bits = np.concatenate([[], *map(self._bits, chunks)])
        ends = np.cumsum(np.subtract([len(text.pieces.ids) for text in aligned], firsts))
        return [
            Scored(text.ranges, text.pieces.spans, {"bits": own})
            for text, own in zip(aligned, np.split(bits, ends[:-1]), strict=True)
        ]

    def _bits(self, examples: list[_Example]) -> Float[np.ndarray, "targets"]:
        row_of: dict[Hashable, int] = {}
        trie: dict[Hashable, int] = {}
        segments, rows = [], []
        for segment, _ in examples:
            num_known = len(row_of)
            rows += [row_of.setdefault(key, len(row_of)) for key in self._contexts(segment, trie)]
            if num_new := len(row_of) - num_known:  # The new contexts are always the last ones.
                segments.append(segment._replace(kept=segment.kept[-num_new:]))
        targets = np.concatenate([example.targets for example in examples])
        return self._output.bits(states_at(self._model, segments), np.array(rows), targets)


def _first_scored(spans: Int[np.ndarray, "tokens 2"], start: int) -> int:
    """How many tokens lie wholly before the character at `start`."""
    return int((spans[:, 1] <= start).sum()) if start else 0


class CausalScorer(_SubwordScorer):
    """Each piece, given those before it."""

    def __init__(self, model: Model):
        params = model.stored.params
        if not model.config.traits().tied_output and "next_piece" not in params["heads"]:
            raise ModelError("This model's output table is not tied, and its files lack it.")
        super().__init__(model, OutputLayer(output_table(params)))

    def _examples(self, text: Alignment, first: int) -> Iterator[_Example]:
        ids = text.pieces.ids
        # The opening token shifts the text, so each piece is predicted at its index in `ids`.
        whole = add_special_tokens(Template(before=[self._tokenizer.opening]), ids)
        for seen, kept in make_windows(len(ids), self._max_length, text.ranges[:, 0], causal=True):
            start = max(kept.start, first)
            if start < kept.stop:
                positions = range(start - seen.start, kept.stop - seen.start)
                segment = Segment(whole.tokens[seen], whole.type_ids[seen], positions)
                yield _Example(segment, ids[start : kept.stop])

    def _contexts(self, segment: Segment, trie: dict[Hashable, int]) -> list[Hashable]:
        """`trie` numbers the prefixes seen so far, each by its parent's number and last token."""
        nodes = [-1]
        for token in segment.tokens[: segment.kept.stop].tolist():
            nodes.append(trie.setdefault((nodes[-1], token), len(trie)))
        return [(segment.kept.start, node) for node in nodes[1 + segment.kept.start :]]


class MaskedScorer(_SubwordScorer):
    """Each piece, masked, given all the others. `whole_words` also masks the rest of its word."""

    def __init__(self, model: Model, whole_words: bool):
        super().__init__(model, masked_word_layer(model))
        self._whole_words = whole_words

    def _examples(self, text: Alignment, first: int) -> Iterator[_Example]:
        template = self._model.runner.preprocessor.template
        ids = text.pieces.ids
        mask_ends = np.arange(len(ids)) + 1
        if self._whole_words:
            for start, end in text.ranges.tolist():
                mask_ends[start:end] = end
        room = template.room(self._max_length)
        for seen, kept in make_windows(len(ids), room, text.ranges[:, 0]):
            window = add_special_tokens(template, ids[seen])
            shift = len(template.before) - seen.start
            for index in range(max(kept.start, first), kept.stop):
                masked = range(index + shift, min(mask_ends[index], seen.stop) + shift)
                tokens = window.tokens.copy()
                tokens[masked] = self._tokenizer.mask
                yield _Example(Segment(tokens, window.type_ids, masked[:1]), ids[index : index + 1])

    def _contexts(self, segment: Segment, trie: dict[Hashable, int]) -> list[Hashable]:
        return [(segment.tokens.tobytes(), segment.kept.start)]


_Sentence = tuple[list[str], int]
"""A text's words, and the index of the first that is scored."""
_Targets = Int[np.ndarray, "words"]


class _WordScorer(abc.ABC):
    """A word outside the vocabulary is scored as the unknown word."""

    def __init__(self, model: Model):
        self._model = model
        self._vocabulary = cast(WordVocabulary, model.stored.vocabulary)
        self._preprocessor = cast(WordPreprocessor, model.runner.preprocessor)

    @abc.abstractmethod
    def _bits(self, texts: list[_Sentence], targets: _Targets) -> dict[str, np.ndarray]:
        """`targets` are the ids of all the scored words."""

    def score(self, texts: Sequence[Text], starts: Sequence[int]) -> list[Scored]:
        vocabulary = self._vocabulary
        spans = [np.array(text.spans, int).reshape(-1, 2) for text in texts]
        firsts = map(_first_scored, spans, starts)
        sentences = [(text.words, first) for text, first in zip(texts, firsts, strict=True)]
        scored = [word for words, first in sentences for word in words[first:]]
        targets = np.array([vocabulary.ids.get(word, vocabulary.UNKNOWN) for word in scored], int)
        columns = self._bits(sentences, targets) | {"known": targets != vocabulary.UNKNOWN}
        counts = [len(words) - first for words, first in sentences]
        results = []
        for own_spans, count, end in zip(spans, counts, np.cumsum(counts), strict=True):
            own_columns = {name: column[end - count : end] for name, column in columns.items()}
            results.append(Scored(single_tokens(len(own_spans)), own_spans, own_columns))
        return results


class AwdLstmScorer(_WordScorer):
    """Each word, given those before it."""

    def __init__(self, model: Model):
        super().__init__(model)
        params = model.stored.params
        table = params["model"]["words"]["embedding"]
        self._output = OutputLayer(table, params["heads"]["next_word"]["bias"])
        self._width = table.shape[1]

    def _segments(self, words: list[str], first: int) -> Iterator[Segment]:
        """Each keeps the tokens just before its scored words."""
        (encoding,) = self._preprocessor.encode_texts([Text.of(words)], Caveats())
        seen = 0
        for segment in self._preprocessor.windows(encoding):
            if scored := segment.kept[max(first - seen, 0) :]:
                yield segment._replace(kept=range(scored.start - 1, scored.stop - 1))
            seen += len(segment.kept)

    def _bits(self, texts: list[_Sentence], targets: _Targets) -> dict[str, np.ndarray]:
        segments = [segment for text in texts for segment in self._segments(*text)]
        states = states_at(self._model, segments)[:, : self._width]
        return {"bits": self._output.bits(states, np.arange(len(targets)), targets)}


class ElmoScorer(_WordScorer):
    """Each word given those before it, and again given those after it.

    In training, its state carries over between sentences, so a warm-up sentence is read first.
    `warm_up` puts one on each side of a text, for the two directions.
    """

    def __init__(self, model: Model):
        super().__init__(model)
        self._tokens = self._preprocessor.tokens
        softmax = model.stored.params["heads"]["softmax"]
        self._output = OutputLayer(softmax["embedding"], softmax["bias"])
        if model.runner.warm_up:
            sentence = self._sentence(model.runner.warm_up)
            self.warm_up = Template(before=sentence, after=sentence)
            return
        if model.runner not in _chosen_warm_ups:
            _chosen_warm_ups[model.runner] = self._choose_warm_up()
        self.warm_up = _chosen_warm_ups[model.runner]

    def _sentence(self, words: Sequence[str]) -> np.ndarray:
        begin, end = np.split(self._tokens.boundaries, 2)
        template = Template(before=begin, after=end)
        return add_special_tokens(template, self._tokens.encode(words)).tokens

    def _choose_warm_up(self) -> Template:
        """A sentence of the model's commonest words, so that it suits any language.

        From zeros, a few sentences lead to a state that the model never leaves and in which it
        predicts nothing. So each direction takes the best of several, by the bits of a trial text.
        """
        by_frequency = self._vocabulary.words[len(WordVocabulary.SPECIAL_TOKENS) :]
        full_stop = next((word for word in by_frequency if word in _FULL_STOPS), ".")
        common = by_frequency[: _WARM_UPS * _WARM_UP_WORDS]
        sentences = [self._sentence([*common[n::_WARM_UPS], full_stop]) for n in range(_WARM_UPS)]
        # In training, neither direction reads the special token that closes its sentence.
        candidates = [Template(before=sentence[:-1], after=sentence[1:]) for sentence in sentences]

        trial = common[:_WARM_UP_WORDS]
        segments = [self._segment(trial, 0, candidate) for candidate in candidates]
        targets = np.array([self._vocabulary.ids[word] for word in trial * _WARM_UPS], int)
        columns = self._both_ways(segments, targets)
        forward, backward = (bits.reshape(_WARM_UPS, -1).sum(axis=1) for bits in columns.values())
        before, after = candidates[forward.argmin()].before, candidates[backward.argmin()].after
        return Template(before=before, after=after)

    def _segment(self, words: list[str], first: int, warm_up: Template) -> Segment:
        """It keeps the scored words, and a token on each side of them."""
        sentence = self._sentence(words)
        start = len(warm_up.before)
        segment = add_special_tokens(warm_up, sentence)
        return segment._replace(kept=range(start + first, start + len(sentence)))

    def _bits(self, texts: list[_Sentence], targets: _Targets) -> dict[str, np.ndarray]:
        warn_of(self._tokens.caveats([word for words, first in texts for word in words[first:]]))
        segments = [self._segment(words, first, self.warm_up) for words, first in texts]
        return self._both_ways(segments, targets)

    def _both_ways(self, segments: list[Segment], targets: _Targets) -> dict[str, np.ndarray]:
        # A word is predicted from the token before it, and backwards from the token after it.
        counts = [len(segment.kept) - 2 for segment in segments]
        rows = np.arange(len(targets)) + 2 * np.repeat(range(len(segments)), counts)
        forward, backward = np.split(states_at(self._model, segments), 2, axis=1)
        return {
            "bits": self._output.bits(forward, rows, targets),
            "backward_bits": self._output.bits(backward, rows + 2, targets),
        }
