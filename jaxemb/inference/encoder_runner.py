"""Running an encoder over many texts: pieces, windows, packed rows, and back."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxemb import sharding
from jaxemb.errors import warn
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
    pieces, overhead = (1024, 32) if sharding.platform(mesh) == "cpu" else (16_384, 1024)
    return [
        Shape(rows * mesh.size, length, overhead + rows * length * (1 + length / 2 / config.width))
        for length in lengths
        for rows in {1, max(pieces // length, 1)}
    ]


@functools.partial(jax.jit, static_argnums=0)
def _embed(encoder: Encoder, params: Params, piece_ids: jax.Array, segment_ids: jax.Array) -> Any:
    return encoder.apply(
        {"params": {"embeddings": params}}, piece_ids, segment_ids, None, True, method="embed"
    )


@functools.partial(jax.jit, static_argnums=0)
def _transform(encoder: Encoder, stack: Params, x: jax.Array, segment_ids: jax.Array) -> Any:
    output: Any = encoder.apply(
        {"params": {"layers": stack}}, x, segment_ids, True, method="transform"
    )
    return output.last


class EncoderRunner:
    def __init__(self, encoder: Encoder, params: Params, tokenizer: Tokenizer, mesh: Mesh):
        self._encoder, self._params, self._tokenizer, self._mesh = encoder, params, tokenizer, mesh
        self._shapes = _shapes(encoder, mesh)
        self._embeddings = jax.device_put(params["embeddings"], sharding.replicated(mesh))
        self._stacks = functools.lru_cache(1)(self._place_stacks)

    def _place_stacks(self, layers: tuple[int, ...]) -> list[tuple[int, Encoder, Params]]:
        """The layers up to the deepest one wanted, as scans that each end at a wanted layer.

        On a CPU a scan copies each layer's weights out of the stack, which takes as long as
        a short sentence does. There each scan is one layer, over a view of the weights.
        """
        is_cpu = sharding.platform(self._mesh) == "cpu"
        ends = range(max(layers) + 1) if is_cpu else sorted({0, *layers})
        stacks = []
        for start, end in itertools.pairwise(ends):
            weights = jax.tree.map(lambda leaf: leaf[start:end], self._params["layers"])  # noqa: B023
            module = self._encoder.clone(
                config=self._encoder.config.replace(num_layers=end - start)
            )
            stacks.append((end, module, jax.device_put(weights, sharding.replicated(self._mesh))))
        return stacks

    def start(
        self, texts: Sequence[Text], layers: Sequence[int], notes: Counter[str]
    ) -> Callable[[], list[Encoded]]:
        """Set the devices to work. The function returned waits for the result."""
        tokenizer, room = self._tokenizer, self._encoder.config.max_length - 2
        cut = tokenizer.cut([text.string for text in texts])
        aligned = [
            align(t.spans, pieces, tokenizer.unknown) for t, pieces in zip(texts, cut, strict=True)
        ]
        notes["unknown"] += sum(alignment.unknown_words for alignment in aligned)
        windows = [
            (index, window)
            for index, (pieces, ranges, _) in enumerate(aligned)
            if len(ranges)
            for window in make_windows(len(pieces.ids), room, ranges[:, 0])
        ]
        sequences = [aligned[index].pieces.ids[window.seen] for index, window in windows]
        plan = pack_rows([len(ids) + 2 for ids in sequences], self._shapes)
        calls = [(places, self._call(shape, places, sequences, layers)) for shape, places in plan]

        def finish() -> list[Encoded]:
            results = [self._blank_result(alignment, len(layers)) for alignment in aligned]
            while calls:
                places, outputs = calls.pop(0)
                states = [np.asarray(output) for output in outputs]
                for sequence, row, start in places:
                    index, (seen, kept) = windows[sequence]
                    vectors = results[index].vectors
                    # Rows count from the start marker. The end windows also keep their marker.
                    low = kept.start + (kept.start > 0 or seen.start > 0)
                    high = kept.stop + 1 + (seen.stop + 2 == vectors.shape[1] == kept.stop + 2)
                    shift = start - seen.start
                    for layer, state in enumerate(states):
                        vectors[layer, low:high] = state[row, low + shift : high + shift]
            return results

        return finish

    def _call(
        self, shape: Shape, places: list[Place], sequences: list[np.ndarray], layers: Sequence[int]
    ) -> list[jax.Array]:
        rows = np.zeros((2, shape.rows, shape.length), np.int32)
        start_marker, end_marker = self._tokenizer.start, self._tokenizer.end
        for segment, (sequence, row, start) in enumerate(places, 1):
            end = start + len(sequences[sequence]) + 1
            rows[0, row, start], rows[0, row, end] = start_marker, end_marker
            rows[0, row, start + 1 : end] = sequences[sequence]
            rows[1, row, start : end + 1] = segment
        piece_ids, segment_ids = jax.device_put(list(rows), sharding.by_rows(self._mesh))
        x = _embed(self._encoder, self._embeddings, piece_ids, segment_ids)
        states = {0: x}
        for layer, module, stack in self._stacks(tuple(layers)):
            x = states[layer] = _transform(module, stack, x, segment_ids)
        for layer in layers:
            states[layer].copy_to_host_async()
        return [states[layer] for layer in layers]

    def _blank_result(self, alignment: Alignment, num_layers: int) -> Encoded:
        pieces, ranges, _ = alignment
        if not len(ranges):  # white space may give pieces, but a blank text has no rows
            pieces = Pieces(pieces.ids[:0], pieces.spans[:0])

        def label_pieces() -> tuple[list[str], list[Span]]:
            return list(map(self._tokenizer.piece, pieces.ids)), list(
                map(tuple, pieces.spans.tolist())
            )

        shape = (num_layers, len(pieces.ids) + 2, self._encoder.config.width)
        return Encoded(np.empty(shape, np.float32), 1, ranges, label_pieces)

    def report(self, notes: Counter[str]) -> None:
        if notes["unknown"]:
            warn(
                f"{notes['unknown']:,} word(s) have no character that the tokenizer keeps,"
                " and were embedded as its unknown piece."
            )
