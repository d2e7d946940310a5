"""An LSTM decoder with attention (Luong et al., 2015), which translates an encoder's states.

Rows are packed: a translation has the segment id of its source, and attends only to that.
"""

import functools
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxemb.layers.basic import Numbers
from jaxemb.layers.dense import Dense, einsum
from jaxemb.layers.dropout import dropout
from jaxemb.layers.execution import Layout
from jaxemb.layers.lstm import LSTMState, PlainLSTM
from jaxemb.models.architecture import Head, Ids, Params, States
from jaxemb.models.heads.pretraining_heads import WordSoftmax, tied_logits
from jaxemb.models.model_config import Traits
from jaxemb.text.vocabularies.word_level import WordVocabulary

# The translation of n words is stopped at 2n + 10.
_LENGTH_RATIO = 2
_SPARE_WORDS = 10

Vectors = Float[Array, "batch width"]


class Source(NamedTuple):
    """The encoder's top layer."""

    states: States
    segment_ids: Ids

    def sizes(self) -> Int[Array, "batch segments"]:
        """By segment id, with room for an empty one after the last."""
        count = functools.partial(jnp.bincount, length=self.segment_ids.shape[1] + 2)
        return jax.vmap(count)(self.segment_ids)

    def means(self) -> Float[Array, "batch segments width"]:
        sizes = jnp.maximum(self.sizes(), 1)
        add = functools.partial(jax.ops.segment_sum, num_segments=sizes.shape[1])
        return jax.vmap(add)(self.states, self.segment_ids) / sizes[..., None]


class DecoderState(NamedTuple):
    lstms: tuple[LSTMState, ...]
    attended: Vectors
    """What the next word is predicted from. The next step reads it too."""


class StepInput(NamedTuple):
    """What one step reads in each row."""

    word: Vectors
    segment_id: Int[Array, "batch"]
    begins: Bool[Array, "batch"]
    source_mean: Vectors
    """Where a sentence begins, every layer takes this for its previous output."""


class Decoder(nn.Module):
    encoder: Traits
    """The decoder has the same width, depth and dropout."""
    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

    def setup(self) -> None:
        width = self.encoder.dim
        self.lstm = [
            PlainLSTM(width, self.dtype, layout=self.layout) for _ in range(self.encoder.depth)
        ]
        self.query = Dense(width, dtype=self.dtype, layout=self.layout)
        self.join = Dense(width, dtype=self.dtype, layout=self.layout)

    def __call__(
        self, words: States, segment_ids: Ids, source: Source, deterministic: bool = True
    ) -> States:
        """From the vector of each word of the true translations, the state for the next."""

        def step(
            decoder: Decoder, state: DecoderState, inputs: StepInput
        ) -> tuple[DecoderState, Array]:
            state = decoder.step(state, inputs, source, deterministic)
            return state, state.attended

        begins = jnp.diff(segment_ids, axis=1, prepend=-1) != 0
        means = jnp.take_along_axis(source.means(), segment_ids[..., None], axis=1)
        words = dropout(self, words, self.encoder.dropout, deterministic)
        inputs = StepInput(words, segment_ids, begins, means)
        scan = nn.scan(
            step,
            variable_broadcast="params",
            split_rngs={"params": False, "dropout": True},
            in_axes=1,
            out_axes=1,
        )
        _, attended = scan(self, self.start(jnp.zeros_like(means[:, 0])), inputs)
        return attended

    @nn.nowrap
    def start(self, output: Vectors) -> DecoderState:
        first = LSTMState(jnp.zeros_like(output), output)
        return DecoderState((first,) * self.encoder.depth, output)

    def step(
        self, state: DecoderState, inputs: StepInput, source: Source, deterministic: bool = True
    ) -> DecoderState:
        restart = functools.partial(jnp.where, inputs.begins[:, None])
        state = jax.tree.map(restart, self.start(inputs.source_mean), state)

        x = jnp.concatenate([inputs.word, state.attended], axis=-1)
        lstms = []
        for lstm, before in zip(self.lstm, state.lstms, strict=True):
            lstms.append(lstm.step(x, before))
            x = dropout(self, lstms[-1].output, self.encoder.dropout, deterministic)

        states = source.states.astype(self.dtype)
        top = lstms[-1].output
        scores = einsum("bw,bsw->bs", self.query(top), states, jnp.float32)
        is_own = source.segment_ids == inputs.segment_id[:, None]
        weights = nn.softmax(jnp.where(is_own, scores, -1e30)).astype(self.dtype)
        context = einsum("bs,bsw->bw", weights, states, jnp.float32)
        attended = jnp.tanh(self.join(jnp.concatenate([context, top], axis=-1)).astype(jnp.float32))
        attended = dropout(self, attended, self.encoder.dropout, deterministic)
        return DecoderState(tuple(lstms), attended)


def target_vectors(heads: Params, word_ids: Numbers) -> Array:
    """The decoder reads a word as its row of the softmax, scaled to entries of about 1."""
    table = heads["target_softmax"]["embedding"]
    return table[word_ids] * table.shape[1] ** 0.5


def target_logits(heads: Params, attended: Array, dtype: DTypeLike) -> Array:
    softmax = heads["target_softmax"]
    return tied_logits(attended, softmax["embedding"], dtype) + softmax["bias"]


class Sentences(NamedTuple):
    """Packed rows of words, without special tokens. Segment 0 is padding."""

    word_ids: Ids
    segment_ids: Ids


class _Search(NamedTuple):
    position: Int[Array, ""]
    state: DecoderState
    word: Int[Array, "batch"]
    segment_id: Int[Array, "batch"]
    written: Int[Array, "batch"]
    """How many words the current sentence has so far."""
    output: Sentences


def decode(decoder: Decoder, heads: Params, source: Source, most_sentences: int) -> Sentences:
    """Greedy decoding. A row that ends a sentence continues with its next.

    A row's segments are numbered from 1 to at most `most_sentences`, with none left out.
    """
    batch, length = source.segment_ids.shape
    rows = jnp.arange(batch)
    sizes = source.sizes()
    means = source.means()
    step = functools.partial(nn.apply(Decoder.step, decoder), {"params": heads["translator"]})

    def advance(search: _Search) -> _Search:
        position, state, word, segment_id, written, output = search
        size = sizes[rows, segment_id]
        vector = target_vectors(heads, word)
        inputs = StepInput(vector, segment_id, written == 0, means[rows, segment_id])
        state = step(state, inputs, source)
        logits = target_logits(heads, state.attended, decoder.dtype)
        word = logits.at[:, WordVocabulary.BEGIN].set(-jnp.inf).argmax(axis=-1)

        is_done = size == 0  # The row has no sentence left, and waits for the others.
        is_too_long = written == _LENGTH_RATIO * size + _SPARE_WORDS
        ends = (word == WordVocabulary.END) | is_too_long | is_done
        output = Sentences(
            output.word_ids.at[:, position].set(word),
            output.segment_ids.at[:, position].set(jnp.where(ends, 0, segment_id)),
        )
        word = jnp.where(ends, WordVocabulary.BEGIN, word)
        written = jnp.where(ends, 0, written + 1)
        segment_id = jnp.where(ends & ~is_done, segment_id + 1, segment_id)
        return _Search(position + 1, state, word, segment_id, written, output)

    max_length = _LENGTH_RATIO * length + (_SPARE_WORDS + 1) * most_sentences
    output = Sentences(*jnp.zeros((2, batch, max_length), int))
    state = decoder.start(means[:, 0])
    zeros = jnp.zeros(batch, int)
    first = _Search(jnp.array(0), state, zeros + WordVocabulary.BEGIN, zeros + 1, zeros, output)
    return jax.lax.while_loop(lambda now: sizes[rows, now.segment_id].any(), advance, first).output


def _decoder(traits: Traits, _vocab_size: int) -> tuple[nn.Module, tuple[Array, ...]]:
    states = jnp.zeros((1, 1, traits.dim))
    ids = jnp.ones((1, 1), int)
    return Decoder(traits), (states, ids, cast(Array, Source(states, ids)))


def _softmax(traits: Traits, vocab_size: int) -> tuple[nn.Module, tuple[Array, ...]]:
    return WordSoftmax(vocab_size, traits.dim), (jnp.zeros((1, 1, traits.dim)),)


DECODER_HEADS: dict[str, Head] = {"translator": _decoder, "target_softmax": _softmax}
