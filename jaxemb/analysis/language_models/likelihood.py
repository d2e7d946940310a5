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
from jaxemb.batching.preprocessor import SubwordPreprocessor, WordPreprocessor
from jaxemb.batching.special_tokens import Segment, Template, TokenIds, add_special_tokens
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
from jaxemb.text.alignment import Tokens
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

    tokens: Tokens
    columns: dict[str, np.ndarray]
    """A value for each token after any prefix: "bits", and whatever else the model has to say."""


def scorer_for(model: Model, whole_words: bool = False) -> "Scorer":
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


class _Request(NamedTuple):
    text: Text
    tokens: Tokens
    first: int
    """The index of the first token that is scored."""


_Columns = dict[str, np.ndarray]
"""Each has a value for every scored token of some texts, end to end."""


class Scorer(abc.ABC):
    def __init__(self, model: Model, output: OutputLayer):
        self._model = model
        self._output = output
        self._preprocessor = model.runner.preprocessor

    @abc.abstractmethod
    def _columns(self, requests: list[_Request]) -> _Columns: ...

    def score(self, texts: Sequence[Text], starts: Sequence[int]) -> list[Scored]:
        """A token that lies wholly before its text's start, in characters, is not scored."""
        tokenized = self._preprocessor.tokenize(texts, Caveats())
        requests = []
        for text, tokens, start in zip(texts, tokenized, starts, strict=True):
            first = int((tokens.spans[:, 1] <= start).sum()) if start else 0
            requests.append(_Request(text, tokens, first))
        columns = self._columns(requests)
        results = []
        own = slice(0, 0)
        for _, tokens, first in requests:
            own = slice(own.stop, own.stop + len(tokens.ids) - first)
            results.append(Scored(tokens, {name: column[own] for name, column in columns.items()}))
        return results


class _Example(NamedTuple):
    """A segment, and the token to be predicted at each of its kept positions."""

    segment: Segment
    targets: Int[np.ndarray, "kept"]


class _SubwordScorer(Scorer):
    """Texts that differ in one word share many contexts, and each context is computed once."""

    _preprocessor: SubwordPreprocessor

    @abc.abstractmethod
    def _examples(self, text: Tokens, first: int) -> Iterator[_Example]:
        """Their targets are the text's tokens from the `first`, in order."""

    @abc.abstractmethod
    def _contexts(self, segment: Segment, trie: dict[Hashable, int]) -> list[Hashable]:
        """For each kept position, a key that is equal wherever the model's state is equal."""

    def _columns(self, requests: list[_Request]) -> _Columns:
        by_text = (self._examples(tokens, first) for _, tokens, first in requests)
        examples = itertools.chain.from_iterable(by_text)
        chunks = in_chunks(examples, lambda example: len(example.segment.tokens), _CHUNK_TOKENS)
        return {"bits": np.concatenate([[], *map(self._bits, chunks)])}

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


class CausalScorer(_SubwordScorer):
    """Each piece, given those before it."""

    def __init__(self, model: Model):
        params = model.stored.params
        if not model.config.traits().tied_output and "next_piece" not in params["heads"]:
            raise ModelError("This model's output table is not tied, and its files lack it.")
        super().__init__(model, OutputLayer(output_table(params)))

    def _examples(self, text: Tokens, first: int) -> Iterator[_Example]:
        ids = text.ids
        # The opening token shifts the text, so each piece is predicted at its index in `ids`.
        whole = add_special_tokens(Template(before=[self._preprocessor.tokenizer.opening]), ids)
        size = self._preprocessor.max_length
        for seen, kept in make_windows(len(ids), size, text.word_ranges[:, 0], causal=True):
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

    def _examples(self, text: Tokens, first: int) -> Iterator[_Example]:
        template = self._preprocessor.template
        ids = text.ids
        mask_ends = np.arange(len(ids)) + 1
        if self._whole_words:
            for start, end in text.word_ranges.tolist():
                mask_ends[start:end] = end
        room = template.room(self._preprocessor.max_length)
        for seen, kept in make_windows(len(ids), room, text.word_ranges[:, 0]):
            window = add_special_tokens(template, ids[seen])
            shift = len(template.before) - seen.start
            for index in range(max(kept.start, first), kept.stop):
                masked = range(index + shift, min(mask_ends[index], seen.stop) + shift)
                tokens = window.tokens.copy()
                tokens[masked] = self._preprocessor.tokenizer.mask
                yield _Example(Segment(tokens, window.type_ids, masked[:1]), ids[index : index + 1])

    def _contexts(self, segment: Segment, trie: dict[Hashable, int]) -> list[Hashable]:
        return [(segment.tokens.tobytes(), segment.kept.start)]


_Targets = Int[np.ndarray, "words"]


def _scored_words(requests: list[_Request]) -> list[str]:
    return [word for text, _, first in requests for word in text.words[first:]]


def _word_targets(model: Model, words: list[str]) -> _Targets:
    """A word outside the vocabulary is scored as the unknown word."""
    ids = cast(WordVocabulary, model.stored.vocabulary).ids
    return np.array([ids.get(word, WordVocabulary.UNKNOWN) for word in words], int)


class AwdLstmScorer(Scorer):
    """Each word, given those before it."""

    def __init__(self, model: Model):
        params = model.stored.params
        table = params["model"]["words"]["embedding"]
        super().__init__(model, OutputLayer(table, params["heads"]["next_word"]["bias"]))
        self._width = table.shape[1]

    def _segments(self, text: Text, tokens: Tokens, first: int) -> Iterator[Segment]:
        """Each keeps the tokens just before its scored words."""
        seen = 0
        for segment in self._preprocessor.windows(self._preprocessor.encode_tokens(text, tokens)):
            if scored := segment.kept[max(first - seen, 0) :]:
                yield segment._replace(kept=range(scored.start - 1, scored.stop - 1))
            seen += len(segment.kept)

    def _columns(self, requests: list[_Request]) -> _Columns:
        targets = _word_targets(self._model, _scored_words(requests))
        segments = [segment for request in requests for segment in self._segments(*request)]
        states = states_at(self._model, segments)[:, : self._width]
        bits = self._output.bits(states, np.arange(len(targets)), targets)
        return {"bits": bits, "known": targets != WordVocabulary.UNKNOWN}


class ElmoScorer(Scorer):
    """Each word given those before it, and again given those after it.

    In training, its state carries over between sentences, so a warm-up sentence is read first.
    `warm_up` puts one on each side of a text, for the two directions.
    """

    def __init__(self, model: Model):
        softmax = model.stored.params["heads"]["softmax"]
        super().__init__(model, OutputLayer(softmax["embedding"], softmax["bias"]))
        self._tokens = cast(WordPreprocessor, self._preprocessor).tokens
        if model.runner.warm_up:
            sentence = self._sentence(self._tokens.encode(model.runner.warm_up))
            self.warm_up = Template(before=sentence, after=sentence)
            return
        if model.runner not in _chosen_warm_ups:
            _chosen_warm_ups[model.runner] = self._choose_warm_up()
        self.warm_up = _chosen_warm_ups[model.runner]

    def _sentence(self, ids: TokenIds) -> TokenIds:
        begin, end = np.split(self._tokens.boundaries, 2)
        return add_special_tokens(Template(before=begin, after=end), ids).tokens

    def _choose_warm_up(self) -> Template:
        """A sentence of the model's commonest words, so that it suits any language.

        From zeros, a few sentences lead to a state that the model never leaves and in which it
        predicts nothing. So each direction takes the best of several, by the bits of a trial text.
        """
        vocabulary = cast(WordVocabulary, self._model.stored.vocabulary)
        by_frequency = vocabulary.words[len(vocabulary.SPECIAL_TOKENS) :]
        full_stop = next((word for word in by_frequency if word in _FULL_STOPS), ".")
        common = by_frequency[: _WARM_UPS * _WARM_UP_WORDS]
        ids = [self._tokens.encode([*common[n::_WARM_UPS], full_stop]) for n in range(_WARM_UPS)]
        sentences = map(self._sentence, ids)
        # In training, neither direction reads the special token that closes its sentence.
        candidates = [Template(before=sentence[:-1], after=sentence[1:]) for sentence in sentences]

        trial = common[:_WARM_UP_WORDS]
        segments = [self._segment(self._tokens.encode(trial), 0, each) for each in candidates]
        columns = self._both_ways(segments, _word_targets(self._model, trial * _WARM_UPS))
        forward, backward = (bits.reshape(_WARM_UPS, -1).sum(axis=1) for bits in columns.values())
        before, after = candidates[forward.argmin()].before, candidates[backward.argmin()].after
        return Template(before=before, after=after)

    def _segment(self, ids: TokenIds, first: int, warm_up: Template) -> Segment:
        """It keeps the scored words, and a token on each side of them."""
        sentence = self._sentence(ids)
        start = len(warm_up.before)
        segment = add_special_tokens(warm_up, sentence)
        return segment._replace(kept=range(start + first, start + len(sentence)))

    def _columns(self, requests: list[_Request]) -> _Columns:
        words = _scored_words(requests)
        warn_of(self._tokens.caveats(words))
        targets = _word_targets(self._model, words)
        segments = [self._segment(each.tokens.ids, each.first, self.warm_up) for each in requests]
        return self._both_ways(segments, targets) | {"known": targets != WordVocabulary.UNKNOWN}

    def _both_ways(self, segments: list[Segment], targets: _Targets) -> _Columns:
        # A word is predicted from the token before it, and backwards from the token after it.
        counts = [len(segment.kept) - 2 for segment in segments]
        rows = np.arange(len(targets)) + 2 * np.repeat(range(len(segments)), counts)
        forward, backward = np.split(states_at(self._model, segments), 2, axis=1)
        return {
            "bits": self._output.bits(forward, rows, targets),
            "backward_bits": self._output.bits(backward, rows + 2, targets),
        }
