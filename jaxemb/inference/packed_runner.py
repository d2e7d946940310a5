"""Running an encoder over many texts: pieces, windows, packed rows, and back."""

import contextlib
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxemb.cluster import sharding
from jaxemb.errors import warn
from jaxemb.inference.cpu_products import swap_kernels, swapped_kernels
from jaxemb.inference.packing import Place, Shape, pack_rows
from jaxemb.inference.pooling import Encoded
from jaxemb.inference.windows import make_windows
from jaxemb.layers.attention import FUSED_LENGTH_STEP
from jaxemb.models.base import Params
from jaxemb.models.encoder import Encoder
from jaxemb.text.alignment import Alignment, align
from jaxemb.text.subwords import Pieces, Tokenizer
from jaxemb.text.words import Span, Text

_LENGTHS = (32, 64, 128, 256, 384, 512, 1024, 2048, 4096)


def _shapes(encoder: Encoder, mesh: Mesh) -> list[Shape]:
    """For each length, one row a device for a few texts, and a full call for many."""
    config = encoder.config
    step = FUSED_LENGTH_STEP if encoder.attention_kernel else 1
    longest = -(-config.max_length // step) * step
    lengths = [*(n for n in _LENGTHS if n < longest and n % step == 0), longest]
    # A call's pieces per device, and its fixed cost (reading the weights), in pieces.
    pieces, overhead = (768, 32) if sharding.platform(mesh) == "cpu" else (16_384, 1024)
    return [
        Shape(rows * mesh.size, length, overhead + rows * length * (1 + length / 2 / config.width))
        for length in lengths
        for rows in {1, max(pieces // length, 1)}
    ]


@functools.partial(sharding.jit, static_argnums=0)
def _embed(encoder: Encoder, params: Params, piece_ids: jax.Array, segment_ids: jax.Array) -> Any:
    return encoder.apply({"params": params}, piece_ids, segment_ids, None, True, method="embed")


@functools.partial(sharding.jit, static_argnums=(0, 1))
def _transform(
    encoder: Encoder, on_cpu: bool, stack: Params, x: jax.Array, segment_ids: jax.Array
) -> Any:
    variables = {"params": {"layers": stack}}
    with swapped_kernels() if on_cpu else contextlib.nullcontext():
        output: Any = encoder.apply(variables, x, segment_ids, True, method="transform")
    return output.last


@functools.partial(sharding.jit, static_argnums=0)
def _finish(encoder: Encoder, params: Params, x: jax.Array) -> Any:
    return encoder.apply({"params": params}, x, method="finish")


_stack = sharding.jit(jnp.stack)


class PackedRunner:
    def __init__(self, encoder: Encoder, params: Params, tokenizer: Tokenizer, mesh: Mesh):
        self._encoder, self._params, self._tokenizer, self._mesh = encoder, params, tokenizer, mesh
        self._shapes, self._on_cpu = _shapes(encoder, mesh), sharding.platform(mesh) == "cpu"
        self._markers = [tokenizer.start, tokenizer.end] if tokenizer.has_markers else []
        ends = {name: tree for name, tree in params.items() if name != "layers"}
        self._ends = jax.device_put(ends, sharding.replicated(mesh))
        self._stacks = functools.lru_cache(1)(self._place_stacks)

    def _place_stacks(self, layers: tuple[int, ...]) -> list[tuple[int, Encoder, Params]]:
        """The layers up to the deepest one wanted, as scans that each end at a wanted layer.

        On a CPU a scan copies each layer's weights out of the stack, which takes as long as
        a short sentence does. There each scan is one layer, over a view of the weights.
        """
        ends = range(max(layers) + 1) if self._on_cpu else sorted({0, *layers})
        config, stacks = self._encoder.config, []
        for start, end in itertools.pairwise(ends):
            part = slice(None) if config.shared_layers else slice(start, end)
            weights = jax.tree.map(operator.itemgetter(part), self._params["layers"])
            weights = swap_kernels(weights) if self._on_cpu else weights
            module = self._encoder.clone(config=config.replace(num_layers=end - start))
            stacks.append((end, module, jax.device_put(weights, sharding.replicated(self._mesh))))
        return stacks

    def start(
        self, texts: Sequence[Text], layers: Sequence[int], notes: Counter[str]
    ) -> Callable[[], list[Encoded]]:
        """Set the devices to work. The function returned waits for the result."""
        tokenizer, config = self._tokenizer, self._encoder.config
        markers = len(self._markers) // 2  # at each end of a text
        room = config.max_length - 2 * markers
        cut = tokenizer.tokenize([text.string for text in texts])
        aligned = align([text.spans for text in texts], cut, tokenizer.unknown)
        notes["unknown"] += sum(alignment.unknown_words for alignment in aligned)
        windows = [
            (index, window)
            for index, (pieces, ranges, _) in enumerate(aligned)
            if len(ranges)
            for window in make_windows(len(pieces.ids), room, ranges[:, 0], config.causal)
        ]
        sequences = [aligned[index].pieces.ids[window.seen] for index, window in windows]
        plan = pack_rows([len(ids) + 2 * markers for ids in sequences], self._shapes)
        calls = [(places, self._call(shape, places, sequences, layers)) for shape, places in plan]

        def finish() -> list[Encoded]:
            views = {}
            while calls:
                places, output = calls.pop(0)
                states = np.asarray(output)
                for sequence, row, start in places:
                    index, (seen, kept) = windows[sequence]
                    # Rows count from the start marker. The outer windows also keep theirs.
                    is_first, is_last = seen.start == 0, seen.stop == len(aligned[index].pieces.ids)
                    low = 0 if is_first else kept.start + markers
                    high = kept.stop + markers * (2 if is_last else 1)
                    shift = start - seen.start
                    views[sequence] = states[:, row, low + shift : high + shift]
            parts: list[list[np.ndarray]] = [[] for _ in texts]
            for sequence, (index, _) in enumerate(windows):
                parts[index].append(views[sequence])
            return [self._encoded(*text, len(layers)) for text in zip(aligned, parts, strict=True)]

        return finish

    def _call(
        self, shape: Shape, places: list[Place], sequences: list[np.ndarray], layers: Sequence[int]
    ) -> jax.Array:
        rows = np.zeros((2, shape.rows, shape.length), np.int32)
        markers = self._markers
        for segment, (sequence, row, start) in enumerate(places, 1):
            end = start + len(sequences[sequence]) + len(markers)
            rows[0, row, start:end] = [*markers[:1], *sequences[sequence].tolist(), *markers[1:]]
            rows[1, row, start:end] = segment
        piece_ids, segment_ids = jax.device_put(list(rows), sharding.by_rows(self._mesh))
        x = _embed(self._encoder, self._ends, piece_ids, segment_ids)
        states = {0: x}
        for layer, module, stack in self._stacks(tuple(layers)):
            x = states[layer] = _transform(module, self._on_cpu, stack, x, segment_ids)
        config = self._encoder.config
        if config.norm_first and config.num_layers in layers:
            states[config.num_layers] = _finish(self._encoder, self._ends, x)
        output = _stack([states[layer] for layer in layers])
        output.copy_to_host_async()
        return output

    def _encoded(self, alignment: Alignment, parts: list[np.ndarray], num_layers: int) -> Encoded:
        """`parts` has the vectors that each of the text's windows keeps."""
        pieces, ranges, _ = alignment
        if not parts:  # white space may give pieces, but a blank text has no rows
            pieces = Pieces(pieces.ids[:0], pieces.spans[:0])
            parts = [np.empty((num_layers, 0, self._encoder.config.width), np.float32)]

        def label_pieces() -> tuple[list[str], list[Span]]:
            return list(map(self._tokenizer.piece, pieces.ids)), list(
                map(tuple, pieces.spans.tolist())
            )

        vectors = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return Encoded(vectors, len(self._markers) // 2, ranges, label_pieces)

    def report(self, notes: Counter[str]) -> None:
        if notes["unknown"]:
            warn(
                f"{notes['unknown']:,} word(s) have no character that the tokenizer keeps,"
                " and were embedded as its unknown piece."
            )
