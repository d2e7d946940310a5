"""Running a subword model over many texts: pieces, windows, packed rows, and back."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.cluster import sharding
from jaxemb.errors import ConfigError, warn
from jaxemb.inference.cpu_products import swap_kernels, swapped_kernels
from jaxemb.inference.packing import Place, Shape, pack_rows
from jaxemb.inference.pooling import Encoded
from jaxemb.inference.windows import make_windows
from jaxemb.layers.attention import FUSED_LENGTH_STEP
from jaxemb.models.base import Layers, Params, Stage, Traits
from jaxemb.models.registry import architecture_of, layers_at
from jaxemb.text.alignment import Alignment, align
from jaxemb.text.subwords import Pieces, Tokenizer
from jaxemb.text.words import Span, Text

_LENGTHS = (32, 64, 128, 256, 384, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16_384, 32_768)


def _shapes(traits: Traits, step: int, mesh: Mesh) -> list[Shape]:
    """For each length that `step` divides, one row a device for a few texts, and a full call."""
    longest = -(-traits.max_length // step) * step
    lengths = [*(n for n in _LENGTHS if n < longest and n % step == 0), longest]
    # A call's pieces per device, and its fixed cost (reading the weights), in pieces.
    pieces, overhead = (768, 32) if sharding.platform(mesh) == "cpu" else (16_384, 1024)
    return [
        Shape(rows * mesh.size, length, overhead + rows * length * (1 + length / 2 / traits.dim))
        for length in lengths
        for rows in {1, max(pieces // length, 1)}
    ]


@functools.partial(sharding.jit, static_argnums=(0, 1, 2))
def run_stage(
    module: nn.Module, method: str, is_swapped: bool, params: Params, *inputs: jax.Array | None
) -> object:
    with swapped_kernels() if is_swapped else contextlib.nullcontext():
        return module.apply({"params": params}, *inputs, method=method)


@functools.partial(sharding.jit, static_argnums=(0, 2))
def _run_whole(
    module: nn.Module, params: Params, layers: tuple[int, ...], *ids: jax.Array
) -> Layers:
    return layers_at(module, params, layers, *ids)


_stack = sharding.jit(jnp.stack)


class _Program:
    """Some layers of a model, with the weights that they need on the devices."""

    def __init__(self, module: nn.Module, model: StoredModel, mesh: Mesh, layers: tuple[int, ...]):
        self._module, self._layers = module, layers
        self._on_cpu = sharding.platform(mesh) == "cpu"
        params, cut_up = model.params["model"], architecture_of(model.config).stages
        place = functools.partial(jax.device_put, device=sharding.replicated(mesh))
        self._whole = None if cut_up else place(params)
        # On a CPU a scan copies each layer's weights out of the stack, which takes as long as
        # a short sentence does. There each stage is one layer, over a view of the weights.
        self._stages = []
        for stage in cut_up(model.config, params, layers, self._on_cpu) if cut_up else ():
            weights = stage.params
            if self._swaps(stage):
                weights = weights | {"layers": swap_kernels(weights["layers"])}
            self._stages.append(
                stage._replace(params=place(weights), argument=place(stage.argument))
            )

    def _swaps(self, stage: Stage) -> bool:
        return self._on_cpu and "layers" in stage.params

    def __call__(self, piece_ids: jax.Array, segment_ids: jax.Array) -> jax.Array:
        if self._whole:
            return _run_whole(self._module, self._whole, self._layers, piece_ids, segment_ids)
        x, found = piece_ids, {}
        for stage in self._stages:
            inputs = stage.params, x, segment_ids, stage.argument
            x = run_stage(self._module, stage.method, self._swaps(stage), *inputs)
            if stage.gives in self._layers:
                found[stage.gives] = x
        return _stack([found[layer] for layer in self._layers])


class PackedRunner:
    """For any model that reads pieces."""

    def __init__(self, module: nn.Module, model: StoredModel, mesh: Mesh, warm_up: Sequence[str]):
        if warm_up:
            raise ConfigError("A warm-up is for ELMo. This model keeps no state to warm.")
        self._traits, self._mesh = model.config.traits(), mesh
        self._tokenizer = tokenizer = cast(Tokenizer, model.vocabulary)
        step = FUSED_LENGTH_STEP if getattr(module, "attention_kernel", None) else 1
        self._shapes = _shapes(self._traits, step, mesh)
        self._before, self._after = tokenizer.markers
        self._program = functools.lru_cache(1)(functools.partial(_Program, module, model, mesh))

    def start(
        self, texts: Sequence[Text], layers: Sequence[int], notes: Counter[str]
    ) -> Callable[[], list[Encoded]]:
        tokenizer, traits = self._tokenizer, self._traits
        before, after = len(self._before), len(self._after)
        room = traits.max_length - before - after
        tokenized = tokenizer.tokenize([text.string for text in texts])
        aligned = align([text.spans for text in texts], tokenized, tokenizer.unknown)
        notes["unknown"] += sum(alignment.unknown_words for alignment in aligned)
        windows = [
            (index, window)
            for index, (pieces, ranges, _) in enumerate(aligned)
            if len(ranges)
            for window in make_windows(len(pieces.ids), room, ranges[:, 0], traits.causal)
        ]
        sequences = [aligned[index].pieces.ids[window.seen] for index, window in windows]
        plan = pack_rows([before + len(ids) + after for ids in sequences], self._shapes)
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
                    low = 0 if is_first else kept.start + before
                    high = kept.stop + before + after * is_last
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
        for segment, (sequence, row, start) in enumerate(places, 1):
            ids = [*self._before, *sequences[sequence].tolist(), *self._after]
            rows[0, row, start : start + len(ids)] = ids
            rows[1, row, start : start + len(ids)] = segment
        placed = jax.device_put(list(rows), sharding.by_rows(self._mesh))
        output = self._program(tuple(layers))(*placed)
        output.copy_to_host_async()
        return output

    def _encoded(self, alignment: Alignment, parts: list[np.ndarray], num_layers: int) -> Encoded:
        """`parts` has the vectors that each of the text's windows keeps."""
        pieces, ranges, _ = alignment
        if not parts:  # white space may give pieces, but a blank text has no rows
            pieces = Pieces(pieces.ids[:0], pieces.spans[:0])
            parts = [np.empty((num_layers, 0, self._traits.dim), np.float32)]

        def label_pieces() -> tuple[list[str], list[Span]]:
            return list(map(self._tokenizer.piece, pieces.ids)), list(
                map(tuple, pieces.spans.tolist())
            )

        vectors = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return Encoded(vectors, len(self._before), ranges, label_pieces)

    def report(self, notes: Counter[str]) -> None:
        if notes["unknown"]:
            warn(
                f"{notes['unknown']:,} word(s) have no character that the tokenizer keeps,"
                " and were embedded as its unknown piece."
            )
