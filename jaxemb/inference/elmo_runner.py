"""Running ELMo over many texts: the CNN once per distinct word, and the LSTMs over lanes."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.cluster import sharding
from jaxemb.inference.cpu_products import advance_columns, swap_kernels
from jaxemb.inference.packing import Place, pack_lanes
from jaxemb.inference.pooling import Encoded
from jaxemb.layers.char_cnn import CharCNN
from jaxemb.layers.lstm import LSTMState, ProjectedLSTM, Restarts
from jaxemb.models.base import Params
from jaxemb.models.elmo import DIRECTIONS, Elmo, token_layer
from jaxemb.text.characters import PAD, count_cut, spell, spell_markers, utf8, warn_of_cut_words
from jaxemb.text.words import Text

_STEPS = 16  # in one call. Longer lanes take several, with the state handed on
_SHORT_WORD = 24  # character ids that hold nearly any word, with room for the widest filter


@functools.partial(sharding.jit, static_argnums=0)
def _read_words(cnn: CharCNN, params: Params, ids: jax.Array) -> Any:
    return cnn.apply({"params": params}, ids)


@functools.partial(sharding.jit, static_argnums=0)
def _advance(
    lstm: ProjectedLSTM, params: Params, x: Any, state: Any, skip: Any, restarts: Any
) -> Any:
    return lstm.apply({"params": params}, x, state, skip, restarts=restarts)


_advance_on_cpu = sharding.jit(advance_columns, static_argnums=0)


class ElmoRunner:
    def __init__(self, module: nn.Module, model: StoredModel, mesh: Mesh, warm_up: Sequence[str]):
        elmo, params = cast(Elmo, module), model.params["model"]
        config = self._config = elmo.config
        self._mesh, self._warm_up = mesh, warm_up
        self._cnn = token_layer(config, elmo.dtype)
        self._lstm = ProjectedLSTM(
            config.cell_width, config.cell_clip, config.projection_clip, elmo.dtype
        )
        self._token_params = params["tokens"]
        # Per device: words in a call, choices of lanes, and a step's fixed cost in lanes.
        is_cpu = sharding.platform(mesh) == "cpu"
        self._lanes: tuple[int, ...]
        self._words, self._lanes, self._overhead = (
            (256, (1, 8, 32, 64), 10) if is_cpu else (2048, (8, 128, 1024), 256)
        )
        self._advance = _advance_on_cpu if is_cpu else _advance
        self._stacks = [
            swap_kernels(params[name]) if is_cpu else params[name] for name in DIRECTIONS
        ]
        self._layer = functools.cache(self._place_layer)

    @functools.cached_property
    def _cnn_params(self) -> Params:
        return jax.device_put(self._token_params, sharding.replicated(self._mesh))

    def _by_rows(self, tree: Any) -> Any:
        return jax.device_put(tree, sharding.by_rows(self._mesh))

    def _zeros(self, lanes: int) -> LSTMState:
        sizes = self._config.cell_width, self._config.width
        return LSTMState(*self._by_rows([np.zeros((lanes, size), np.float32) for size in sizes]))

    def _skips(self, layer: int) -> np.bool:
        return np.bool(self._config.skip_connections and layer > 0)

    def _preamble(self, direction: int) -> np.ndarray:
        """What is read before a sentence's first word: any warm-up, and the opening marker."""
        length, order = self._config.word_length, slice(None, None, -1 if direction else 1)
        opening, closing = spell_markers(length)[order]
        words = spell(list(map(utf8, self._warm_up)), length)[order]
        return np.array([opening, *words, closing, opening] if len(words) else [opening])

    def _place_layer(self, direction: int, layer: int) -> tuple[Params, LSTMState, jax.Array]:
        """A layer's weights, and its state and outputs after reading `_preamble`.

        That state is the same for every sentence, so lanes restart from it and hold no markers.
        """
        weights = jax.tree.map(lambda leaf: leaf[layer], self._stacks[direction])
        weights = jax.device_put(weights, sharding.replicated(self._mesh))
        if layer:
            x = self._layer(direction, layer - 1)[2]
        else:
            tokens = self._tokens(self._preamble(direction))
            x = self._by_rows(np.tile(tokens, (self._mesh.size, 1, 1)))
        x, state = self._advance(
            self._lstm, weights, x, self._zeros(len(x)), self._skips(layer), None
        )
        first_row = jax.tree.map(lambda rows: np.asarray(rows)[:1], state)
        return weights, jax.device_put(first_row, sharding.replicated(self._mesh)), x

    def _tokens(self, ids: np.ndarray) -> np.ndarray:
        """The token layer's vector for each spelling."""
        # The filters take a maximum, so padding beyond one filter's worth changes nothing.
        widest = max(size for size, _ in self._config.filters)
        is_short = (ids[:, _SHORT_WORD - widest :] == PAD).all(axis=1)
        calls = []
        for chosen, length in ((is_short, _SHORT_WORD), (~is_short, None)):
            words = np.flatnonzero(chosen)
            while len(words):
                size = self._mesh.size * (self._words if len(words) > self._words // 4 else 16)
                batch, words = words[:size], words[size:]
                padded = self._by_rows(ids[np.resize(batch, size), :length])
                calls.append((batch, _read_words(self._cnn, self._cnn_params, padded)))
        tokens = np.empty((len(ids), self._config.width), np.float32)
        for batch, vectors in calls:
            tokens[batch] = np.asarray(vectors)[: len(batch)]
        return tokens

    def _choose_lanes(self, lengths: list[int]) -> tuple[int, list[Place], int]:
        def cost(lanes: int) -> float:
            steps = max(*lengths, sum(lengths) / (lanes * self._mesh.size))
            return -(-steps // _STEPS) * (lanes + self._overhead)

        lanes = min(self._lanes, key=cost) * self._mesh.size
        places, steps = pack_lanes(lengths, lanes)
        return lanes, places, -(-steps // _STEPS) * _STEPS

    def start(
        self, texts: Sequence[Text], layers: Sequence[int], notes: Counter[str]
    ) -> Callable[[], list[Encoded]]:
        numbers: dict[str, int] = {}
        words = [numbers.setdefault(word, len(numbers)) for text in texts for word in text.words]
        spelled, word_length = list(map(utf8, numbers)), self._config.word_length
        notes["cut"] += count_cut((spelled[word] for word in words), word_length)
        tokens = self._tokens(spell(spelled, word_length))[words]

        # Where each word lies: its lane, and its step in each direction.
        lengths = [len(text.words) for text in texts]
        lanes, places, steps = self._choose_lanes(lengths)
        _, lane, start = np.repeat(places, lengths, axis=0).T
        offset = np.arange(len(words)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        times = start + offset, start + np.repeat(lengths, lengths) - 1 - offset
        begins = np.zeros((lanes, steps), bool)
        begins[lane, start] = True
        outputs = []
        for direction, time in enumerate(times):
            x = np.zeros((lanes, steps, self._config.width), np.float32)
            x[lane, time] = tokens
            outputs.append(self._run_lanes(direction, x, begins, layers) if words else {})

        def finish() -> list[Encoded]:
            vectors = np.empty((len(layers), len(words), 2, self._config.width), np.float32)
            for direction, time in enumerate(times):
                for index, layer in enumerate(layers):
                    parts = outputs[direction].get(layer)
                    vectors[index, :, direction] = np.hstack(parts)[lane, time] if parts else tokens
            joined = vectors.reshape(len(layers), len(words), 2 * self._config.width)
            by_text = np.split(joined, np.cumsum(lengths)[:-1], axis=1)
            return list(map(_encoded, texts, by_text))

        return finish

    def _run_lanes(
        self, direction: int, tokens: np.ndarray, begins: np.ndarray, layers: Sequence[int]
    ) -> dict[int, list[jax.Array]]:
        """The outputs of the LSTM layers among `layers`, each in parts of `_STEPS` steps."""
        count = begins.shape[1] // _STEPS
        parts, restarts = self._by_rows((np.split(tokens, count, 1), np.split(begins, count, 1)))
        outputs = {}
        for layer in range(max(layers)):
            weights, opening, _ = self._layer(direction, layer)
            state = self._zeros(len(tokens))
            for index, at in enumerate(restarts):
                parts[index], state = self._advance(
                    self._lstm,
                    weights,
                    parts[index],
                    state,
                    self._skips(layer),
                    Restarts(at, opening),
                )
            if layer + 1 in layers:
                outputs[layer + 1] = list(parts)
        return outputs

    def report(self, notes: Counter[str]) -> None:
        warn_of_cut_words(notes["cut"], self._config.word_length)


def _encoded(text: Text, vectors: np.ndarray) -> Encoded:
    ranges = np.arange(len(text.words))[:, None] + np.arange(2)
    return Encoded(vectors, 0, ranges, lambda: (text.words, text.spans))
