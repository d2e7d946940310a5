"""The surprisal of each word under an AWD-LSTM or ELMo."""

import weakref
from collections.abc import Iterator
from typing import cast

import numpy as np
from jaxtyping import Int

from jaxemb.analysis.language_models.likelihood import Columns, Request, Scorer, ScoringOptions
from jaxemb.analysis.language_models.output_layer import OutputLayer, Predictions, states_at
from jaxemb.batching.preprocessor import WordPreprocessor
from jaxemb.batching.special_tokens import Segment, Template, TokenIds, add_special_tokens
from jaxemb.errors import warn_of
from jaxemb.inference.model import Model
from jaxemb.text.alignment import Tokens
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.text.words import Text

_WARM_UPS = 4
_WARM_UP_WORDS = 12
_FULL_STOPS = (".", "。", "।", "۔")
# The key is a model's runner, which is replaced whenever the parameters are.
_chosen_warm_ups: weakref.WeakKeyDictionary[object, Template] = weakref.WeakKeyDictionary()

_Targets = Int[np.ndarray, "words"]


def _scored_words(requests: list[Request]) -> list[str]:
    return [word for text, _, first in requests for word in text.words[first:]]


def _word_targets(model: Model, words: list[str]) -> _Targets:
    """A word outside the vocabulary is scored as the unknown word."""
    ids = cast(WordVocabulary, model.stored.vocabulary).ids
    return np.array([ids.get(word, WordVocabulary.UNKNOWN) for word in words], int)


class AwdLstmScorer(Scorer):
    """Each word, given those before it."""

    def __init__(self, model: Model, options: ScoringOptions):
        params = model.stored.params
        table = params["model"]["words"]["embedding"]
        super().__init__(model, OutputLayer(table, params["heads"]["next_word"]["bias"]), options)
        self._width = table.shape[1]

    def _segments(self, text: Text, tokens: Tokens, first: int) -> Iterator[Segment]:
        """Each keeps the tokens just before its scored words."""
        seen = 0
        for segment in self._preprocessor.windows(self._preprocessor.encode_tokens(text, tokens)):
            if scored := segment.kept[max(first - seen, 0) :]:
                yield segment._replace(kept=range(scored.start - 1, scored.stop - 1))
            seen += len(segment.kept)

    def _columns(self, requests: list[Request]) -> Columns:
        targets = _word_targets(self._model, _scored_words(requests))
        segments = [segment for request in requests for segment in self._segments(*request)]
        states = states_at(self._model, segments)[:, : self._width]
        rows = np.arange(len(targets))
        found = self._output.predict(states, rows, targets, self._options.entropy)
        return self._wanted(found) | {"known": targets != WordVocabulary.UNKNOWN}


class ElmoScorer(Scorer):
    """Each word given those before it, and again given those after it.

    In training, its state carries over between sentences, so a warm-up sentence is read first.
    `warm_up` puts one on each side of a text, for the two directions.
    """

    def __init__(self, model: Model, options: ScoringOptions):
        softmax = model.stored.params["heads"]["softmax"]
        super().__init__(model, OutputLayer(softmax["embedding"], softmax["bias"]), options)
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
        both = self._both_ways(segments, _word_targets(self._model, trial * _WARM_UPS))
        forward, backward = (each.bits.reshape(_WARM_UPS, -1).sum(axis=1) for each in both)
        before, after = candidates[forward.argmin()].before, candidates[backward.argmin()].after
        return Template(before=before, after=after)

    def _segment(self, ids: TokenIds, first: int, warm_up: Template) -> Segment:
        """It keeps the scored words, and a token on each side of them."""
        sentence = self._sentence(ids)
        start = len(warm_up.before)
        segment = add_special_tokens(warm_up, sentence)
        return segment._replace(kept=range(start + first, start + len(sentence)))

    def _columns(self, requests: list[Request]) -> Columns:
        words = _scored_words(requests)
        warn_of(self._tokens.caveats(words))
        targets = _word_targets(self._model, words)
        segments = [self._segment(each.tokens.ids, each.first, self.warm_up) for each in requests]
        forward, backward = self._both_ways(segments, targets)
        is_known = targets != WordVocabulary.UNKNOWN
        return self._wanted(forward) | {"backward_bits": backward.bits, "known": is_known}

    def _both_ways(self, segments: list[Segment], targets: _Targets) -> list[Predictions]:
        # A word is predicted from the token before it, and backwards from the token after it.
        counts = [len(segment.kept) - 2 for segment in segments]
        rows = np.arange(len(targets)) + 2 * np.repeat(range(len(segments)), counts)
        forward, backward = np.split(states_at(self._model, segments), 2, axis=1)
        return [
            self._output.predict(forward, rows, targets, self._options.entropy),
            self._output.predict(backward, rows + 2, targets),
        ]
