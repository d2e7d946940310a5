"""Compiling a run's training step for a TPU slice, on a machine that has none."""

import importlib.util
import math
import os
import re
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from jaxemb.checkpoint.sources import read_model
from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
from jaxemb.cluster import sharding
from jaxemb.errors import ConfigError, first_line
from jaxemb.models.registry import count_params
from jaxemb.pretraining import adapting, vocabulary_choice
from jaxemb.pretraining.pretrainer import Pretrainer
from jaxemb.pretraining.settings import Phase, RunConfig
from jaxemb.training.chips import find_chip

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def _grid(generation: str, chips: int) -> list[int]:
    """The shape of the slice that Cloud TPU gives for a number of chips, a power of two."""
    if generation in ("v4", "v5p"):
        grid = [2, 2, 1]
        while math.prod(grid) < chips:  # 2x2x2, 2x2x4, 2x4x4, 4x4x4, 4x4x8...
            grid[max(axis for axis in range(3) if grid[axis] == min(grid))] *= 2
        return grid
    rows = 1 << (chips.bit_length() - 1) // 2
    return [rows, chips // rows]


def tpu_mesh(slice_name: str) -> Mesh:
    """Stand-ins for the devices of a slice, such as v5e-8, that the real compiler can target.

    2xv5e-8 is two such slices.
    """
    found = re.fullmatch(
        r"(?:([1-9]\d?)x)?(v3|v4|v5e|v5p|v6e)-(\d{1,5})",
        slice_name.lower().replace("v5litepod", "v5e"),
    )
    if not found:
        raise ConfigError(
            f"'{slice_name}' is not a TPU slice. Give v3, v4, v5e, v5p or v6e and a size: v5e-8."
            " For several, give their number first: 2xv5e-8."
        )
    slices, generation, size = int(found[1] or 1), found[2], int(found[3])
    counts_cores = generation in ("v3", "v4", "v5p")
    least, most = (8, 8192) if counts_cores else (1, 256)
    if size & (size - 1) or not least <= size <= most:
        raise ConfigError(f"A {generation} slice's size is a power of two from {least} to {most}.")
    if not importlib.util.find_spec("libtpu"):
        raise ConfigError("Planning needs the TPU compiler: install jaxemb's 'tpu' extra.")
    # Left alone, libtpu asks a cloud metadata server what machine this is.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    chips = size // 2 if counts_cores else size
    grid = "x".join(map(str, _grid(generation, max(chips, 4))))
    options: dict[str, Any] = (
        {"chip_config_name": "megacore"} if generation in ("v4", "v5p") else {}
    )
    options |= {"num_slices": slices} if slices > 1 else {}
    try:
        topology = topologies.get_topology_desc(f"{generation}:{grid}", "tpu", **options)
    except jax.errors.JaxRuntimeError as error:
        raise ConfigError(
            f"The compiler does not know {slice_name}: {first_line(error)}."
        ) from None
    grid_of_devices = sharding.make_mesh(topology.devices).devices
    return sharding.make_mesh(
        list(grid_of_devices[:, : size if generation == "v3" else chips].flat)
    )


@dataclass(frozen=True)
class Plan:
    topology: str
    devices: int
    parameters: int
    fits: bool
    memory_per_device_bytes: int
    device_memory_bytes: int
    mfu: float
    days: float
    advice: list[str]


def planned_trainer(config: RunConfig, mesh: Mesh) -> Pretrainer:
    """A trainer for a config whose corpus need not exist."""
    size = config.vocabulary.size
    for model in config.objective.vocabularies().values():
        size = len(read_vocabulary(model))
    if config.init_from:
        start = read_model(config.init_from)
        config = adapting.with_architecture(config, adapting.grown(start.config, config))
    elif not vocabulary_choice.sets_vocab_size(config):
        config = vocabulary_choice.with_vocab_size(config, size)
    return Pretrainer(config, size, mesh)


def device_memory(compiled: Any) -> int:
    """The bytes that a compiled program needs on each device."""
    stats = compiled.memory_analysis()
    live = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return live + stats.temp_size_in_bytes + stats.generated_code_size_in_bytes


def _memory(trainer: Pretrainer, phase: Phase) -> tuple[int, bool]:
    """The bytes that a device needs for a step, and whether the compiler found room for them."""
    try:
        return device_memory(trainer.trace_phase(phase).lower().compile()), True
    except jax.errors.JaxRuntimeError as error:
        used = re.search(r"(?:Used |temporaries \()([\d.]+)([BKMGT])|\(size=(\d+)\)", str(error))
        if "RESOURCE_EXHAUSTED" not in str(error) or not used:
            raise
        return int(used[3] or float(used[1]) * _UNITS[used[2]]), False


def _advice(trainer: Pretrainer, capacity: int) -> list[str]:
    """Settings that would cut memory, the likeliest cure first."""
    train, devices = trainer.config.train, trainer.mesh.size
    advice = []
    if not train.remat:
        advice.append("train.remat=true recomputes activations instead of keeping them")
    rows = math.gcd(*(phase.batch_size for phase in trainer.config.phases)) // devices
    more = next((n for n in range(2 * train.accumulation, rows + 1) if rows % n == 0), None)
    if more:
        advice.append(f"train.accumulation={more} takes the same batch in smaller parts")
    if train.dtype != "bfloat16":
        advice.append("train.dtype=bfloat16 shrinks activations")
    if train.sharding != "fsdp" and devices > 1:
        is_weights = 4 * count_params(trainer.abstract_state[:2]) > capacity / 2
        cure = "train.sharding=fsdp splits the parameters and the optimizer's state"
        advice.insert(0 if is_weights else len(advice), cure)
    return advice or ["a larger slice, a smaller model, or a shorter data.length"]


def plan(config: RunConfig, topology: str, mfu: float) -> Plan:
    if not 0 < mfu <= 1:
        raise ConfigError(f"--mfu is a share of the chips' peak, such as 0.4, not {mfu}.")
    mesh = tpu_mesh(topology)
    trainer = planned_trainer(config, mesh)
    chip = find_chip(mesh.devices.flat[0].device_kind)
    assert chip and chip.memory_gib
    capacity = int(chip.memory_gib * 2**30)
    memory, compiled = zip(*(_memory(trainer, phase) for phase in config.phases), strict=True)
    fits = all(compiled) and max(memory) <= capacity

    flops = sum(
        steps * p.batch_size * p.length * trainer.objective.flops_per_token(p.length)
        for p, steps in config.steps_in_phases(config.train.steps)
    )
    days = flops / (mfu * chip.teraflops * 1e12 * mesh.size) / 86_400
    parameters = count_params(trainer.abstract_state.params)
    advice = [] if fits else _advice(trainer, capacity)
    return Plan(topology, mesh.size, parameters, fits, max(memory), capacity, mfu, days, advice)
