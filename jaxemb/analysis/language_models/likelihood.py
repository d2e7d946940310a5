"""How a model gives a text a probability: causal or masked by pieces, or by whole words."""

import abc
import functools
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, cast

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
from jaxemb.models.registry import architecture_of, word_tokens
from jaxemb.text.alignment import Alignment, align
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.text.words import Text

_CHUNK_TOKENS = 1 << 16
_WARM_UPS, _WARM_UP_WORDS = 4, 12
_FULL_STOPS = (".", "。", "।", "۔")
# By a model's runner, which is replaced whenever its parameters are.
_chosen_warm_ups: "weakref.WeakKeyDictionary[object, WarmUp]" = weakref.WeakKeyDictionary()
_apply = sharding.jit(apply, static_argnums=0)


class Scored(NamedTuple):
    """One text's tokens, and what the model says of them."""

    ranges: Int[np.ndarray, "words 2"]
    """Each word's first token, and one past its last."""
    spans: Int[np.ndarray, "tokens 2"]
    """Each token's characters."""
    columns: dict[str, np.ndarray]
    """A value for each token after any prefix: "bits", and whatever else the model has to say."""


class LanguageModel(Protocol):
    def score(self, texts: Sequence[Text], starts: Sequence[int]) -> list[Scored]:
        """What lies before a text's start, in characters, is read but not scored."""


def language_model(model: Model, whole_words: bool = False) -> LanguageModel:
    heads = model.stored.params["heads"]
    if "softmax" in heads:
        return BothDirections(model)
    if "next_word" in heads:
        return Forwards(model)
    if model.config.traits().causal and architecture_of(model.config).unit == "pieces":
        return Causal(model)
    if "masked_word" in heads:
        return Masked(model, whole_words)
    raise ModelError(
        "This model has no output layer for words. Scoring needs a causal model such as GPT-2, a"
        " masked one such as google-bert/bert-base-uncased, or an ELMo or AWD-LSTM that was"
        " pre-trained here."
    )


def masked_word_layer(model: Model) -> OutputLayer:
    params = model.stored.params
    if "masked_word" not in params["heads"]:
        raise ModelError("This model has no masked-word head. Try google-bert/bert-base-uncased.")
    head, table = params["heads"]["masked_word"], piece_table(params)
    module = MaskedWordFeatures(model.config.traits().head_style, table.shape[1])
    return OutputLayer(table, head["bias"], functools.partial(_apply, module, jax.device_put(head)))


class _Question(NamedTuple):
    """A segment, and a piece to be guessed at each of its kept tokens."""

    segment: Segment
    targets: Int[np.ndarray, "kept"]


class _PieceModel:
    """Texts that differ in a word ask many of the same things, and each is computed once."""

    _output: OutputLayer

    def __init__(self, model: Model):
        self._model, self._max_length = model, model.config.traits().max_length
        self._tokenizer = cast(Tokenizer, model.stored.vocabulary)

    def _questions(self, text: Alignment, first: int) -> Iterator[_Question]:
        """Their targets are the text's pieces from the first that is scored, in order."""
        raise NotImplementedError

    def _contexts(self, segment: Segment, known: dict[Hashable, int]) -> list[Hashable]:
        """For each kept token, a value that is equal wherever its state is. `known` is scratch."""
        raise NotImplementedError

    def score(self, texts: Sequence[Text], starts: Sequence[int]) -> list[Scored]:
        tokenized = self._tokenizer.tokenize([text.string for text in texts])
        aligned = align([text.spans for text in texts], tokenized, self._tokenizer.unknown)
        firsts = [
            int((text.pieces.spans[:, 1] <= start).sum()) if start else 0
            for text, start in zip(aligned, starts, strict=True)
        ]
        each = list(zip(aligned, firsts, strict=True))
        questions = (question for text, first in each for question in self._questions(text, first))
        chunks = in_chunks(questions, lambda question: len(question.segment.tokens), _CHUNK_TOKENS)
        bits = np.concatenate([[], *map(self._answer, chunks)])
        ends = np.cumsum([len(text.pieces.ids) - first for text, first in each])
        return [
            Scored(text.ranges, text.pieces.spans, {"bits": own})
            for text, own in zip(aligned, np.split(bits, ends[:-1]), strict=True)
        ]

    def _answer(self, questions: Iterable[_Question]) -> Float[np.ndarray, "targets"]:
        row_of: dict[Hashable, int] = {}
        known: dict[Hashable, int] = {}
        segments, rows, targets = [], [], []
        for segment, own in questions:
            contexts, before = self._contexts(segment, known), len(row_of)
            rows += [row_of.setdefault(context, len(row_of)) for context in contexts]
            if new := len(row_of) - before:  # they are its last ones
                segments.append(segment._replace(kept=segment.kept[-new:]))
            targets.append(own)
        states = states_at(self._model, segments)
        return self._output.bits(states, np.array(rows), np.concatenate(targets))


class Causal(_PieceModel):
    """Each piece, given those before it."""

    def __init__(self, model: Model):
        super().__init__(model)
        params = model.stored.params
        if not model.config.traits().tied_output and "next_piece" not in params["heads"]:
            raise ModelError("This model's output table is not tied, and its files lack it.")
        self._output = OutputLayer(output_table(params))

    def _questions(self, text: Alignment, first: int) -> Iterator[_Question]:
        ids = text.pieces.ids
        # Each piece is guessed at the position before its own.
        whole = add_special_tokens(Template(before=[self._tokenizer.opening]), ids)
        for seen, kept in make_windows(len(ids), self._max_length, text.ranges[:, 0], True):
            if (start := max(kept.start, first)) < kept.stop:
                places = range(start - seen.start, kept.stop - seen.start)
                segment = Segment(whole.tokens[seen], whole.type_ids[seen], places)
                yield _Question(segment, ids[start : kept.stop])

    def _contexts(self, segment: Segment, known: dict[Hashable, int]) -> list[Hashable]:
        node, path = -1, []  # through a tree of all beginnings
        for token in segment.tokens[: segment.kept.stop].tolist():
            path.append(node := known.setdefault((node, token), len(known)))
        return [(segment.kept.start, node) for node in path[segment.kept.start :]]


class Masked(_PieceModel):
    """Each piece, masked, given all the others. `whole_words` also masks the rest of its word."""

    def __init__(self, model: Model, whole_words: bool):
        super().__init__(model)
        self._output, self._whole_words = masked_word_layer(model), whole_words

    def _questions(self, text: Alignment, first: int) -> Iterator[_Question]:
        template, mask = self._model.runner.preprocessor.template, self._tokenizer.mask
        ids, room = text.pieces.ids, template.room(self._max_length)
        hidden_to = np.arange(len(ids)) + 1
        for start, end in text.ranges.tolist() if self._whole_words else ():
            hidden_to[start:end] = end
        for seen, kept in make_windows(len(ids), room, text.ranges[:, 0]):
            window = add_special_tokens(template, ids[seen])
            shift = len(template.before) - seen.start
            for piece in range(max(kept.start, first), kept.stop):
                tokens, place = window.tokens.copy(), piece + shift
                tokens[place : min(hidden_to[piece], seen.stop) + shift] = mask
                segment = Segment(tokens, window.type_ids, range(place, place + 1))
                yield _Question(segment, ids[piece : piece + 1])

    def _contexts(self, segment: Segment, known: dict[Hashable, int]) -> list[Hashable]:
        return [(segment.tokens.tobytes(), segment.kept.start)]


class _WordModel(abc.ABC):
    """A word outside the vocabulary is scored as the unknown word."""

    def __init__(self, model: Model):
        self._model, self._vocabulary = model, cast(WordVocabulary, model.stored.vocabulary)
        self._tokens = word_tokens(model.config, self._vocabulary)

    @abc.abstractmethod
    def _bits(
        self, texts: list[tuple[list[str], int]], targets: Int[np.ndarray, "words"]
    ) -> dict[str, np.ndarray]:
        """Each text comes with the first of its words to be scored. `targets` are their ids."""

    def score(self, texts: Sequence[Text], starts: Sequence[int]) -> list[Scored]:
        vocabulary = self._vocabulary
        each = [
            (text.words, sum(end <= start for _, end in text.spans) if start else 0)
            for text, start in zip(texts, starts, strict=True)
        ]
        scored = [word for words, first in each for word in words[first:]]
        targets = np.array([vocabulary.ids.get(word, vocabulary.UNKNOWN) for word in scored], int)
        columns = self._bits(each, targets) | {"known": targets != vocabulary.UNKNOWN}
        counts = [len(words) - first for words, first in each]
        results = []
        for text, count, end in zip(texts, counts, np.cumsum(counts), strict=True):
            spans = np.array(text.spans, int).reshape(-1, 2)
            own_columns = {name: column[end - count : end] for name, column in columns.items()}
            results.append(Scored(single_tokens(len(spans)), spans, own_columns))
        return results


class Forwards(_WordModel):
    """The AWD-LSTM: each word, given those before it."""

    def __init__(self, model: Model):
        super().__init__(model)
        params = model.stored.params
        table = params["model"]["words"]["embedding"]
        self._output = OutputLayer(table, params["heads"]["next_word"]["bias"])
        self._width = table.shape[1]

    def _segments(self, words: list[str], first: int) -> Iterator[Segment]:
        """Each keeps the tokens just before its scored words."""
        preprocessor = cast(WordPreprocessor, self._model.runner.preprocessor)
        (encoding,) = preprocessor.encode_texts([Text.of(words)], Caveats())
        seen = 0
        for segment in preprocessor.windows(encoding):
            if scored := segment.kept[max(first - seen, 0) :]:
                yield segment._replace(kept=range(scored.start - 1, scored.stop - 1))
            seen += len(segment.kept)

    def _bits(
        self, texts: list[tuple[list[str], int]], targets: Int[np.ndarray, "words"]
    ) -> dict[str, np.ndarray]:
        segments = [segment for text in texts for segment in self._segments(*text)]
        states = states_at(self._model, segments)[:, : self._width]
        return {"bits": self._output.bits(states, np.arange(len(targets)), targets)}


class WarmUp(NamedTuple):
    """The tokens around a text, which each direction of ELMo reads before it."""

    before: np.ndarray
    after: np.ndarray


class BothDirections(_WordModel):
    """ELMo: each word given those before it, and again given those after it.

    In training its state runs on from sentence to sentence, so a text is scored after another.
    """

    def __init__(self, model: Model):
        super().__init__(model)
        softmax = model.stored.params["heads"]["softmax"]
        self._output = OutputLayer(softmax["embedding"], softmax["bias"])
        if model.runner.warm_up:
            sentence = self._sentence(model.runner.warm_up)
            self.warm_up = WarmUp(sentence, sentence)
            return
        if model.runner not in _chosen_warm_ups:
            _chosen_warm_ups[model.runner] = self._choose_warm_up()
        self.warm_up = _chosen_warm_ups[model.runner]

    def _sentence(self, words: Sequence[str]) -> np.ndarray:
        begin, end = np.split(self._tokens.boundaries, 2)
        template = Template(before=begin, after=end)
        return add_special_tokens(template, self._tokens.encode(words)).tokens

    def _choose_warm_up(self) -> WarmUp:
        """A sentence of the model's commonest words, so that it suits any language.

        From zeros, a few sentences lead to a state that the model never leaves and in which it
        predicts nothing. So each direction takes the best of several, by the bits of a trial text.
        """
        by_frequency = self._vocabulary.words[len(WordVocabulary.SPECIAL_TOKENS) :]
        full_stop = next((word for word in by_frequency if word in _FULL_STOPS), ".")
        common = by_frequency[: _WARM_UPS * _WARM_UP_WORDS]
        sentences = [self._sentence([*common[n::_WARM_UPS], full_stop]) for n in range(_WARM_UPS)]
        # In training, neither direction reads the special token that closes its sentence.
        candidates = [WarmUp(sentence[:-1], sentence[1:]) for sentence in sentences]

        trial = common[:_WARM_UP_WORDS]
        segments = [self._segment(trial, 0, candidate) for candidate in candidates]
        targets = np.array([self._vocabulary.ids[word] for word in trial * _WARM_UPS], int)
        columns = self._both_ways(segments, targets)
        forward, backward = (bits.reshape(_WARM_UPS, -1).sum(axis=1) for bits in columns.values())
        return WarmUp(candidates[forward.argmin()].before, candidates[backward.argmin()].after)

    def _segment(self, words: list[str], first: int, warm_up: WarmUp) -> Segment:
        """It keeps the scored words, and a token on each side of them."""
        sentence, start = self._sentence(words), len(warm_up.before)
        segment = add_special_tokens(Template(before=warm_up.before, after=warm_up.after), sentence)
        return segment._replace(kept=range(start + first, start + len(sentence)))

    def _bits(
        self, texts: list[tuple[list[str], int]], targets: Int[np.ndarray, "words"]
    ) -> dict[str, np.ndarray]:
        warn_of(self._tokens.caveats([word for words, first in texts for word in words[first:]]))
        segments = [self._segment(words, first, self.warm_up) for words, first in texts]
        return self._both_ways(segments, targets)

    def _both_ways(
        self, segments: list[Segment], targets: Int[np.ndarray, "words"]
    ) -> dict[str, np.ndarray]:
        counts = [len(segment.kept) - 2 for segment in segments]
        rows = np.arange(len(targets)) + 2 * np.repeat(range(len(segments)), counts)
        states, half = states_at(self._model, segments), self._model.dim // 2
        return {
            "bits": self._output.bits(states[:, :half], rows, targets),
            "backward_bits": self._output.bits(states[:, half:], rows + 2, targets),
        }
