"""Running any model over many segments of tokens, packed into rows of a few shapes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from jaxemb.batching.packing import TOKENS_PER_DEVICE, Place, Shape, pack_rows
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.devices import sharding
from jaxemb.inference.cpu_products import swap_kernels, swapped_kernels
from jaxemb.inference.device_pooling import Outputs
from jaxemb.inference.pooling import Calls, count_within
from jaxemb.layers.attention import FUSED_LENGTH_STEP
from jaxemb.models.architecture import Params, Stage, Traits
from jaxemb.models.registry import architecture_of, layers_at

_LENGTHS = (32, 64, 128, 256, 384, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16_384, 32_768)


class Segment(NamedTuple):
    """What the model reads at once, markers included."""

    tokens: Int[np.ndarray, "tokens ..."]
    kept: range
    """The tokens whose vectors are wanted."""
    last_types: Sequence[int] = ()
    """The types of its last tokens. Those before them have type 0."""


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

    def __call__(self, x: jax.Array, segment_ids: jax.Array, type_ids: jax.Array) -> Outputs:
        if self._whole:
            return _run_whole(self._module, self._whole, self._layers, x, segment_ids, type_ids)
        found = {}
        for stage in self._stages:
            argument = type_ids if stage.argument is None else stage.argument
            inputs = stage.params, x, segment_ids, argument
            x = run_stage(self._module, stage.method, self._swaps(stage), *inputs)
            if stage.gives in self._layers:
                found[stage.gives] = x
        return [found[layer] for layer in self._layers]


class Packer:
    def __init__(self, module: nn.Module, model: StoredModel, mesh: Mesh):
        self._traits, self._mesh = model.config.traits(), mesh
        step = FUSED_LENGTH_STEP if getattr(module, "attention_kernel", None) else 1
        self._shapes = _shapes(self._traits, step, mesh)
        self._program = functools.lru_cache(1)(functools.partial(_Program, module, model, mesh))

    def lay_out(self, texts: Sequence[Sequence[Segment]]) -> Calls:
        """A text's tokens are the kept ones of each of its segments, in order."""
        segments = [segment for own in texts for segment in own]
        inputs: list[list[np.ndarray]] = []
        origins = np.zeros((3, len(segments)), int)  # each segment's call, row and column
        for shape, places in pack_rows([len(each.tokens) for each in segments], self._shapes):
            numbers, rows, starts = np.transpose(places)
            origins[:, numbers] = np.full_like(rows, len(inputs)), rows, starts
            inputs.append(fill(shape, places, segments))
        kept = [(segment.kept.start, len(segment.kept)) for segment in segments]
        lows, counts = np.array(kept, int).reshape(-1, 2).T
        token_places = np.repeat(origins, counts, axis=1)
        token_places[2] += np.repeat(lows, counts) + count_within(counts)

        def run(layers: Sequence[int]) -> Iterator[Outputs]:
            for arrays in inputs:
                placed = jax.device_put(arrays, sharding.by_rows(self._mesh))
                yield self._program(tuple(layers))(*placed)

        sizes = np.array([sum(len(segment.kept) for segment in own) for own in texts], int)
        return Calls(sizes, [token_places], self._traits.dim, run)


def fill(shape: Shape, places: Sequence[Place], segments: Sequence[Segment]) -> list[np.ndarray]:
    """The tokens, the segment ids and the type ids of one call."""
    tokens = np.zeros((shape.rows, shape.length, *segments[0].tokens.shape[1:]), np.int32)
    segment_ids, type_ids = np.zeros((2, shape.rows, shape.length), np.int32)
    for number, (index, row, start) in enumerate(places, 1):
        own, _, last_types = segments[index]
        end = start + len(own)
        tokens[row, start:end], segment_ids[row, start:end] = own, number
        type_ids[row, end - len(last_types) : end] = last_types
    return [tokens, segment_ids, type_ids]
