"""Running ELMo over many texts: the CNN once per distinct word, and the LSTMs over lanes."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxemb.batching.packing import Place, pack_lanes
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.devices import sharding
from jaxemb.inference.cpu_products import advance_columns, swap_kernels
from jaxemb.inference.device_pooling import Outputs
from jaxemb.inference.pooling import Calls, count_within
from jaxemb.inference.runner import Packer
from jaxemb.inference.word_runner import WholeWords
from jaxemb.layers.char_cnn import CharCNN
from jaxemb.layers.lstm import LSTMState, ProjectedLSTM, Restarts
from jaxemb.models.architecture import Params
from jaxemb.models.elmo import DIRECTIONS, Elmo, token_layer
from jaxemb.text.characters import PAD, count_cut, spell, spell_markers, utf8, warn_of_cut_words

_STEPS = 16  # in one call. Longer lanes take several, with the state handed on
_SHORT_WORD = 24  # character ids that hold nearly any word, with room for the widest filter
_LEAST_TABLE = 256  # rows. A table of words grows from this in a few large steps


@functools.partial(sharding.jit, static_argnums=0)
def _read_words(cnn: CharCNN, params: Params, ids: jax.Array) -> jax.Array:
    return cast(jax.Array, cnn.apply({"params": params}, ids))


@functools.partial(sharding.jit, static_argnums=0, donate_argnums=1)
def _store(everywhere: NamedSharding, table: jax.Array, rows: jax.Array, at: np.int32) -> jax.Array:
    table = jax.lax.dynamic_update_slice_in_dim(table, rows.astype(table.dtype), at, axis=0)
    return jax.lax.with_sharding_constraint(table, everywhere)


@sharding.jit
def _look_up(table: jax.Array, rows: jax.Array) -> jax.Array:
    return table[rows]


@functools.partial(sharding.jit, static_argnums=0)
def _advance(
    lstm: ProjectedLSTM,
    params: Params,
    x: jax.Array,
    state: LSTMState,
    skip: jax.Array,
    restarts: Restarts | None,
) -> object:
    return lstm.apply({"params": params}, x, state, skip, restarts=restarts)


_advance_on_cpu = sharding.jit(advance_columns, static_argnums=0)


class ElmoRunner(WholeWords):
    def __init__(self, module: nn.Module, model: StoredModel, mesh: Mesh, warm_up: Sequence[str]):
        elmo, params = cast(Elmo, module), model.params["model"]
        config = self._config = elmo.config
        self._mesh, self._warm_up = mesh, warm_up
        self.packer = Packer(module, model, mesh)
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

    def _by_rows(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(array, sharding.by_rows(self._mesh))

    def _zeros(self, lanes: int) -> LSTMState:
        sizes = self._config.cell_width, self._config.width
        return LSTMState(*(self._by_rows(np.zeros((lanes, size), np.float32)) for size in sizes))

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
            table, rows = self._token_table(self._preamble(direction))
            x = _look_up(table, self._by_rows(np.tile(rows, (self._mesh.size, 1))))
        x, state = self._advance(
            self._lstm, weights, x, self._zeros(len(x)), self._skips(layer), None
        )
        first_row = jax.tree.map(lambda rows: np.asarray(rows)[:1], state)
        return weights, jax.device_put(first_row, sharding.replicated(self._mesh)), x

    def _token_table(self, ids: np.ndarray) -> tuple[jax.Array, np.ndarray]:
        """The token layer's vectors, in a table that stays on the devices, and each word's row."""
        # The filters take a maximum, so padding beyond one filter's worth changes nothing.
        widest = max(size for size, _ in self._config.filters)
        is_short = (ids[:, _SHORT_WORD - widest :] == PAD).all(axis=1)
        calls, rows, used = [], np.empty(len(ids), np.int32), 0
        for chosen, length in ((is_short, _SHORT_WORD), (~is_short, None)):
            words = np.flatnonzero(chosen)
            while len(words):
                size = self._mesh.size * (self._words if len(words) > self._words // 4 else 16)
                batch, words = words[:size], words[size:]
                calls.append((np.int32(used), ids[np.resize(batch, size), :length]))
                rows[batch], used = used + np.arange(len(batch)), used + size

        size, everywhere = _LEAST_TABLE, sharding.replicated(self._mesh)
        while size < used:
            size *= 4
        table = jnp.zeros((size, self._config.width), jnp.float32, device=everywhere)
        for at, padded in calls:
            vectors = _read_words(self._cnn, self._cnn_params, self._by_rows(padded))
            table = _store(everywhere, table, vectors, at)
        return table, rows

    def _choose_lanes(self, lengths: list[int]) -> tuple[int, list[Place], int]:
        def cost(lanes: int) -> float:
            steps = max(*lengths, sum(lengths) / (lanes * self._mesh.size))
            return -(-steps // _STEPS) * (lanes + self._overhead)

        lanes = min(self._lanes, key=cost) * self._mesh.size
        places, steps = pack_lanes(lengths, lanes)
        return lanes, places, -(-steps // _STEPS) * _STEPS

    def _lay_out(self, texts: list[list[str]], notes: Counter[str]) -> Calls:
        """A call is `_STEPS` steps of one direction. The forward calls come first."""
        numbers: dict[str, int] = {}
        words = [numbers.setdefault(word, len(numbers)) for text in texts for word in text]
        spelled, word_length = list(map(utf8, numbers)), self._config.word_length
        notes["cut"] += count_cut((spelled[word] for word in words), word_length)
        spellings = spell(spelled, word_length)

        # Where each word lies: its lane, and its step in each direction.
        lengths = np.array(list(map(len, texts)))
        lanes, places, steps = self._choose_lanes(lengths.tolist())
        _, lane, start = np.repeat(places, lengths, axis=0).T
        offset = count_within(lengths)
        times = start + offset, start + np.repeat(lengths, lengths) - 1 - offset
        begins = np.zeros((lanes, steps), bool)
        begins[lane, start] = True

        def run(layers: Sequence[int]) -> Iterator[Outputs]:
            table, rows = self._token_table(spellings)
            for direction, time in enumerate(times if words else ()):
                laid_out = np.zeros((lanes, steps), np.int32)
                laid_out[lane, time] = rows[words]
                tokens = [_look_up(table, part) for part in self._in_parts(laid_out)]
                yield from self._run_lanes(direction, tokens, begins, layers)

        word_places = [
            np.stack([(direction * steps + time) // _STEPS, lane, time % _STEPS])
            for direction, time in enumerate(times)
        ]
        return Calls(lengths, word_places, 2 * self._config.width, run)

    def _in_parts(self, lanes: np.ndarray) -> list[jax.Array]:
        parts = np.split(lanes, lanes.shape[1] // _STEPS, axis=1)
        return jax.device_put(parts, sharding.by_rows(self._mesh))

    def _run_lanes(
        self, direction: int, parts: list[jax.Array], begins: np.ndarray, layers: Sequence[int]
    ) -> Iterator[Outputs]:
        """From the token layer's vectors, in parts of `_STEPS` steps, to those of `layers`."""
        restarts, kept = self._in_parts(begins), {0: list(parts)} if 0 in layers else {}
        for layer in range(max(layers)):
            weights, opening, _ = self._layer(direction, layer)
            state, skip = self._zeros(len(begins)), self._skips(layer)
            for index, at in enumerate(restarts):
                parts[index], state = self._advance(
                    self._lstm, weights, parts[index], state, skip, Restarts(at, opening)
                )
            if layer + 1 in layers:
                kept[layer + 1] = list(parts)
        return zip(*(kept[layer] for layer in layers), strict=True)

    def report(self, notes: Counter[str]) -> None:
        warn_of_cut_words(notes["cut"], self._config.word_length)
