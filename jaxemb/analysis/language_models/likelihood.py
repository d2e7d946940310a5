"""The surprisal of each token of a text, and the scorers of models that read subwords."""

import abc
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.analysis.language_models.output_layer import OutputLayer, Predictions, states_at
from jaxemb.batching.packing import in_chunks
from jaxemb.batching.preprocessor import SubwordPreprocessor
from jaxemb.batching.special_tokens import Segment, Template, add_special_tokens
from jaxemb.batching.windows import make_windows
from jaxemb.devices import sharding
from jaxemb.errors import Caveats, InputError, ModelError, warn
from jaxemb.inference.model import Model
from jaxemb.layers.basic import apply
from jaxemb.models.heads.pretraining_heads import (
    MaskedWordFeatures,
    output_table,
    piece_table,
)
from jaxemb.text.alignment import Tokens
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.words import Text

_CHUNK_TOKENS = 1 << 16
_CHAT_OPENING = "<|im_start|>"
_apply = sharding.jit(apply, static_argnums=0)


class Scored(NamedTuple):
    """One text's tokens, and what the model says of them."""

    tokens: Tokens
    columns: dict[str, np.ndarray]
    """A value for each token after any prefix: "bits", and whatever else the model has to say."""
    unpredicted: bool
    """Whether the first of those has nothing before it to be predicted from, and so is NaN."""


@dataclass(frozen=True)
class ScoringOptions:
    """`score` and `surprisal` say what each is."""

    whole_words: bool = False
    bow_correction: bool = False
    entropy: bool = False
    start_token: str | None = None


def predicts_masked(model: Model) -> bool:
    return model.config.traits().plain_output or "masked_word" in model.stored.params["heads"]


def _plain_output_layer(model: Model, subset: np.ndarray | None = None) -> OutputLayer:
    params = model.stored.params
    if not model.config.traits().tied_output and "next_piece" not in params["heads"]:
        raise ModelError("This model's output table is not tied, and its files lack it.")
    return OutputLayer(output_table(params), subset=subset)


def masked_word_layer(model: Model) -> OutputLayer:
    params, traits = model.stored.params, model.config.traits()
    if not predicts_masked(model):
        raise ModelError("This model has no masked-word head. Try google-bert/bert-base-uncased.")
    if traits.plain_output:
        return _plain_output_layer(model)
    head = params["heads"]["masked_word"]
    table = piece_table(params)
    module = MaskedWordFeatures(traits.head_style, table.shape[1])
    return OutputLayer(table, head["bias"], functools.partial(_apply, module, jax.device_put(head)))


class Request(NamedTuple):
    text: Text
    tokens: Tokens
    first: int
    """The index of the first token that is scored."""


Columns = dict[str, np.ndarray]
"""Each has a value for every scored token of some texts, end to end."""


class Scorer(abc.ABC):
    _skipped = 0
    """How many tokens at the start of a text have nothing to be predicted from: none, or one."""

    def __init__(self, model: Model, output: OutputLayer, options: ScoringOptions):
        self._model = model
        self._output = output
        self._options = options
        self._preprocessor = model.runner.preprocessor

    @abc.abstractmethod
    def _columns(self, requests: list[Request]) -> Columns: ...

    def _wanted(self, found: Predictions) -> Columns:
        return {"bits": found.bits} | ({"entropy": found.entropy} if self._options.entropy else {})

    def score(self, texts: Sequence[Text], starts: Sequence[int]) -> list[Scored]:
        """A token that lies wholly before its text's start, in characters, is not scored."""
        tokenized = self._preprocessor.tokenize(texts, Caveats())
        requests = []
        for text, tokens, start in zip(texts, tokenized, starts, strict=True):
            first = int((tokens.spans[:, 1] <= start).sum()) if start else 0
            requests.append(Request(text, tokens, first))
        columns = self._columns(requests)
        results = []
        own = slice(0, 0)
        for _, tokens, first in requests:
            own = slice(own.stop, own.stop + len(tokens.ids) - first)
            values = {name: column[own] for name, column in columns.items()}
            unpredicted = first < min(self._skipped, len(tokens.ids))
            results.append(Scored(tokens, values, unpredicted))
        return results


class _Example(NamedTuple):
    """A segment, and the token to be predicted at each of its kept positions."""

    segment: Segment
    targets: Int[np.ndarray, "kept"]


class _SubwordScorer(Scorer):
    """Texts that differ in one word share many contexts, and each context is computed once."""

    _preprocessor: SubwordPreprocessor

    @abc.abstractmethod
    def _contexts(self, segment: Segment, trie: dict[Hashable, int]) -> list[Hashable]:
        """For each kept position, a key that is equal wherever the model's state is equal."""

    def _predict(self, examples: Iterable[_Example]) -> Predictions:
        """For all their targets, end to end."""
        chunks = in_chunks(examples, lambda example: len(example.segment.tokens), _CHUNK_TOKENS)
        return Predictions.joined(map(self._predict_chunk, chunks))

    def _predict_chunk(self, examples: list[_Example]) -> Predictions:
        row_of: dict[Hashable, int] = {}
        trie: dict[Hashable, int] = {}
        segments, rows = [], []
        for segment, _ in examples:
            num_known = len(row_of)
            rows += [row_of.setdefault(key, len(row_of)) for key in self._contexts(segment, trie)]
            if num_new := len(row_of) - num_known:  # The new contexts are always the last ones.
                segments.append(segment._replace(kept=segment.kept[-num_new:]))
        targets = np.concatenate([example.targets for example in examples])
        in_detail = self._options.entropy or self._options.bow_correction
        states = states_at(self._model, segments)
        return self._output.predict(states, np.array(rows), targets, in_detail)


class CausalScorer(_SubwordScorer):
    """Each piece, given those before it."""

    def __init__(self, model: Model, options: ScoringOptions):
        tokenizer = cast(Tokenizer, model.stored.vocabulary)
        self._openers = tokenizer.word_openers if options.bow_correction else np.zeros(0, bool)
        self._opening = _opening(tokenizer, options.start_token)
        self._skipped = 1 - len(self._opening)
        super().__init__(model, _plain_output_layer(model, self._openers), options)

    def _columns(self, requests: list[Request]) -> Columns:
        # A word's end shows only in the piece after it, so the correction needs one more of those.
        is_corrected = self._openers.any()
        pieces = [np.pad(tokens.ids, (0, int(is_corrected))) for _, tokens, _ in requests]
        firsts = [max(first, self._skipped) for _, _, first in requests]
        word_starts = (tokens.word_ranges[:, 0] for _, tokens, _ in requests)
        by_text = map(self._examples, pieces, word_starts, firsts)
        found = self._predict(itertools.chain.from_iterable(by_text))

        counts = [len(ids[first:]) for ids, first in zip(pieces, firsts, strict=True)]
        wanted = []
        for request, ids, own in zip(requests, pieces, found.split(counts), strict=True):
            own = own.padded_to(len(ids))
            if is_corrected:
                correction = _bow_correction(own.subset_bits, self._openers[ids])
                own = own._replace(bits=own.bits + correction)
            wanted.append(own.at(slice(request.first, len(request.tokens.ids))))
        return self._wanted(Predictions.joined(wanted))

    def _examples(
        self, ids: Int[np.ndarray, "pieces"], word_starts: Int[np.ndarray, "words"], first: int
    ) -> Iterator[_Example]:
        """Their targets are `ids` from the `first` on."""
        whole = add_special_tokens(Template(before=self._opening), ids)
        inputs, targets = whole.tokens[:-1], whole.tokens[1:]
        skipped = self._skipped
        size = self._preprocessor.max_length
        for seen, kept in make_windows(len(targets), size, word_starts - skipped, causal=True):
            start = max(kept.start, first - skipped)
            if start < kept.stop:
                positions = range(start - seen.start, kept.stop - seen.start)
                segment = Segment(inputs[seen], whole.type_ids[seen], positions)
                yield _Example(segment, targets[start : kept.stop])

    def _contexts(self, segment: Segment, trie: dict[Hashable, int]) -> list[Hashable]:
        """`trie` numbers the prefixes seen so far, each by its parent's number and last token."""
        nodes = [-1]
        for token in segment.tokens[: segment.kept.stop].tolist():
            nodes.append(trie.setdefault((nodes[-1], token), len(trie)))
        return [(segment.kept.start, node) for node in nodes[1 + segment.kept.start :]]


def _opening(tokenizer: Tokenizer, asked: str | None) -> list[int]:
    """The token that is read before each text, if there is one."""
    if asked is not None:
        pieces = tokenizer.entries
        if asked not in pieces:
            special = [pieces[index] for index in tokenizer.special_ids]
            raise InputError(f"This model has no token {asked!r:.40}. It has {', '.join(special)}.")
        return [pieces.index(asked)]
    if not tokenizer.has_opening:
        return []
    if tokenizer.piece(tokenizer.opening) == _CHAT_OPENING:
        warn(
            f"This model's start token, {_CHAT_OPENING}, begins a turn of a chat, so it finds a"
            " text's first words odd. For a study, use a base model, or give another token, such as"
            " --start-token '<|endoftext|>' (in Python, start_token=)."
        )
    return [tokenizer.opening]


def _bow_correction(
    boundary_bits: Float[np.ndarray, "pieces"], opens_word: Bool[np.ndarray, "pieces"]
) -> Float[np.ndarray, "pieces"]:
    """What to add to each piece's bits. The last piece stands for whatever follows the text.

    A piece that opens a word also says that the word before has ended. That share of its surprisal
    moves to the piece before it (Pimentel and Meister 2024; Oh and Schuler 2024).
    """
    is_boundary = np.r_[False, opens_word[1:]]
    is_boundary[-1] = True
    moved = np.where(is_boundary, boundary_bits, 0)
    return np.diff(moved, append=0)


class MaskedScorer(_SubwordScorer):
    """Each piece, masked, given all the others. `whole_words` also masks the rest of its word."""

    def __init__(self, model: Model, options: ScoringOptions):
        super().__init__(model, masked_word_layer(model), options)

    def _columns(self, requests: list[Request]) -> Columns:
        by_text = (self._examples(tokens, first) for _, tokens, first in requests)
        return self._wanted(self._predict(itertools.chain.from_iterable(by_text)))

    def _examples(self, text: Tokens, first: int) -> Iterator[_Example]:
        """Their targets are the text's tokens from the `first`, in order."""
        template = self._preprocessor.template
        ids = text.ids
        mask_ends = np.arange(len(ids)) + 1
        if self._options.whole_words:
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
