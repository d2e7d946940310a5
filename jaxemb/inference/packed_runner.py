"""Running a subword model over many texts: pieces, windows, packed rows, and back."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.cluster import sharding
from jaxemb.errors import ConfigError, warn
from jaxemb.inference.cpu_products import swap_kernels, swapped_kernels
from jaxemb.inference.options import Input
from jaxemb.inference.packing import TOKENS_PER_DEVICE, Place, Shape, pack_rows
from jaxemb.inference.pooling import Calls, count_within
from jaxemb.inference.reducing import Outputs
from jaxemb.inference.tokens import Tokens
from jaxemb.inference.windows import Window, make_windows
from jaxemb.layers.attention import FUSED_LENGTH_STEP
from jaxemb.models.base import Params, Stage, Traits
from jaxemb.models.registry import architecture_of, layers_at
from jaxemb.text.alignment import align
from jaxemb.text.subwords import Pieces, Tokenizer
from jaxemb.text.words import Span, Text

_LENGTHS = (32, 64, 128, 256, 384, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16_384, 32_768)


def _shapes(traits: Traits, step: int, mesh: Mesh) -> list[Shape]:
    """For each length that `step` divides, one row a device for a few texts, and a full call."""
    longest = -(-traits.max_length // step) * step
    lengths = [*(n for n in _LENGTHS if n < longest and n % step == 0), longest]
    # A call's pieces per device, and its fixed cost (reading the weights), in pieces.
    pieces, overhead = (768, 32) if sharding.platform(mesh) == "cpu" else (TOKENS_PER_DEVICE, 1024)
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
) -> Outputs:
    return list(layers_at(module, params, layers, *ids))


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

    def __call__(self, piece_ids: jax.Array, segment_ids: jax.Array) -> Outputs:
        if self._whole:
            return _run_whole(self._module, self._whole, self._layers, piece_ids, segment_ids)
        x, found = piece_ids, {}
        for stage in self._stages:
            inputs = stage.params, x, segment_ids, stage.argument
            x = run_stage(self._module, stage.method, self._swaps(stage), *inputs)
            if stage.gives in self._layers:
                found[stage.gives] = x
        return [found[layer] for layer in self._layers]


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

    def _room(self, max_length: int) -> int:
        return max(max_length - len(self._before) - len(self._after), 0)

    def prepare_words(
        self, texts: Sequence[Text], notes: Counter[str]
    ) -> tuple[Calls, list[Tokens]]:
        tokenizer, traits = self._tokenizer, self._traits
        tokenized = tokenizer.tokenize([text.string for text in texts])
        aligned = align([text.spans for text in texts], tokenized, tokenizer.unknown)
        notes["unknown"] += sum(alignment.unknown_words for alignment in aligned)
        room = self._room(traits.max_length)
        windows = [
            make_windows(len(pieces.ids), room, ranges[:, 0], traits.causal) if len(ranges) else []
            for pieces, ranges, _ in aligned
        ]
        tokens = [
            Tokens(len(self._before), ranges, functools.partial(self._label, pieces))
            for pieces, ranges, _ in aligned
        ]
        return self._lay_out([pieces.ids for pieces, _, _ in aligned], windows), tokens

    def _label(self, pieces: Pieces) -> tuple[list[str], list[Span]]:
        spans = [(start, end) for start, end in pieces.spans.tolist()]
        return list(map(self._tokenizer.piece, pieces.ids)), spans

    def prepare_sentences(
        self, texts: Sequence[Input], prompt: str, max_length: int, notes: Counter[str]
    ) -> tuple[Calls, int]:
        strings = [prompt + (text if isinstance(text, str) else " ".join(text)) for text in texts]
        of_prompt, *whole = (pieces.ids for pieces in self._tokenizer.tokenize([prompt, *strings]))
        room, has_markers = self._room(max_length), bool(self._before or self._after)
        notes["too long"] += sum(len(ids) > room for ids in whole)
        kept = [ids[:room] for ids in whole]
        windows = [
            [Window(slice(0, len(ids)), slice(0, len(ids)))] if len(ids) or has_markers else []
            for ids in kept
        ]
        prompt_size = len(self._before) + len(of_prompt[:room]) if prompt else 0
        return self._lay_out(kept, windows), prompt_size

    def _lay_out(self, texts: list[np.ndarray], windows: list[list[Window]]) -> Calls:
        """Pack each window of each text's pieces, between markers, as a sequence of its own."""
        before, after = len(self._before), len(self._after)
        sequences, kept, sizes = [], [], np.zeros(len(texts), int)
        for index, (ids, own) in enumerate(zip(texts, windows, strict=True)):
            for seen, keep in own:
                sequences.append([*self._before, *ids[seen].tolist(), *self._after])
                # Counted from the window's start marker. The outer windows also keep theirs.
                low = 0 if seen.start == 0 else keep.start - seen.start + before
                high = keep.stop - seen.start + before + after * (seen.stop == len(ids))
                kept.append((low, high - low))
                sizes[index] += high - low

        inputs: list[list[np.ndarray]] = []
        origins = np.zeros((3, len(sequences)), int)  # each sequence's call, row and column
        for shape, places in pack_rows(list(map(len, sequences)), self._shapes):
            numbers, rows, starts = np.transpose(places)
            origins[:, numbers] = np.full_like(rows, len(inputs)), rows, starts
            inputs.append(_fill(shape, places, sequences))
        lows, counts = np.array(kept, int).reshape(-1, 2).T
        token_places = np.repeat(origins, counts, axis=1)
        token_places[2] += np.repeat(lows, counts) + count_within(counts)

        def run(layers: Sequence[int]) -> Iterator[Outputs]:
            for arrays in inputs:
                placed = jax.device_put(arrays, sharding.by_rows(self._mesh))
                yield self._program(tuple(layers))(*placed)

        return Calls(sizes, [token_places], self._traits.dim, run)

    def report(self, notes: Counter[str]) -> None:
        if notes["unknown"]:
            warn(
                f"{notes['unknown']:,} word(s) have no character that the tokenizer keeps,"
                " and were embedded as its unknown piece."
            )


def _fill(shape: Shape, places: list[Place], sequences: list[list[int]]) -> list[np.ndarray]:
    """The piece ids and the segment ids of one call."""
    piece_ids, segment_ids = np.zeros((2, shape.rows, shape.length), np.int32)
    for segment, (sequence, row, start) in enumerate(places, 1):
        ids = sequences[sequence]
        piece_ids[row, start : start + len(ids)] = ids
        segment_ids[row, start : start + len(ids)] = segment
    return [piece_ids, segment_ids]
