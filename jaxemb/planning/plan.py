"""Compiling a job for TPUs or GPUs, on a machine that has none: does it fit, and how long is it?"""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from jaxemb.batching.packing import TOKENS_PER_DEVICE
from jaxemb.checkpoint.huggingface.destination import Destination
from jaxemb.checkpoint.model_files import read_config
from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
from jaxemb.config import preset_names
from jaxemb.devices import sharding, weights
from jaxemb.devices.chips import memory_capacity
from jaxemb.errors import ConfigError, warn
from jaxemb.layers.execution import Layout
from jaxemb.models.attention_choice import module_for_devices
from jaxemb.models.registry import (
    architecture_of,
    count_params,
    layers_at,
    param_shapes,
)
from jaxemb.planning.estimates import Estimate, estimate
from jaxemb.planning.topologies import compiling_for, described_mesh, tpu_compiler
from jaxemb.pretraining import run_vocabulary, warm_start
from jaxemb.pretraining.corpus_trainer import CorpusTrainer
from jaxemb.pretraining.run_config import RunConfig


@dataclass(frozen=True)
class PlannedPhase:
    steps: int
    batch_size: int
    length: int
    execution: str
    """The attention kernel and the rematerialization policy of its step."""
    estimate: Estimate
    gradient_bytes: int = 0
    """The size of a float32 gradient of every parameter, to compare the exchanges with."""


@dataclass(frozen=True)
class Plan:
    topology: str
    devices: int
    parameters: int
    fits: bool
    memory_per_device_bytes: int
    device_memory_bytes: int
    mfu: float
    """Over the whole job, as estimated or as the user assumed. 0 where neither is known."""
    days: float
    advice: list[str]
    estimated_step_seconds: float | None
    estimated_mfu: float | None
    """These two are for the first phase."""
    phases: list[PlannedPhase]


def planned_trainer(config: RunConfig, mesh: Mesh) -> CorpusTrainer:
    """A trainer for a config whose corpus need not exist."""
    size = config.vocabulary.size
    for model in config.objective.vocabularies().values():
        size = len(read_vocabulary(model))
    if config.init_from:
        start, _ = read_config(config.init_from)
        config = warm_start.with_architecture(config, warm_start.grown(start, config))
    elif not run_vocabulary.sets_vocab_size(config):
        config = run_vocabulary.with_vocab_size(config, size)
    return CorpusTrainer(config, size, mesh)


def _advice(trainer: CorpusTrainer) -> list[str]:
    """Settings that would cut memory, the most promising first."""
    train = trainer.config.train
    devices = trainer.mesh.size
    advice = []
    if train.remat is not True:
        advice.append("train.remat=true rematerializes activations instead of saving them")
    rows = math.gcd(*(phase.batch_size for phase in trainer.config.phases)) // devices
    more = next((n for n in range(2 * train.accumulation, rows + 1) if rows % n == 0), None)
    if more:
        advice.append(f"train.accumulation={more} takes the same batch in smaller microbatches")
    if train.dtype != "bfloat16":
        advice.append("train.dtype=bfloat16 shrinks activations")
    if train.sharding != "fsdp" and devices > 1:
        params, optimizer, _ = trainer.abstract_state
        is_mostly_weights = (
            4 * count_params((params, optimizer)) > memory_capacity(trainer.mesh) / 2
        )
        hint = "train.sharding=fsdp shards the parameters and the optimizer's state"
        advice.insert(0 if is_mostly_weights else len(advice), hint)
    return advice or ["more devices, a smaller model, or a shorter data.length"]


def _summary(
    topology: str, mesh: Mesh, parameters: int, phases: list[PlannedPhase], mfu: float | None
) -> Plan:
    memory = max(phase.estimate.memory_bytes for phase in phases)
    capacity = memory_capacity(mesh)
    at_peak = sum(phase.steps * phase.estimate.seconds_at_peak for phase in phases)
    is_compiled = all(phase.estimate.seconds for phase in phases)
    estimated = sum(phase.steps * (phase.estimate.seconds or 0) for phase in phases)
    seconds = estimated if is_compiled else 0
    if mfu:
        seconds = at_peak / mfu
    return Plan(
        topology=topology,
        devices=mesh.size,
        parameters=parameters,
        fits=is_compiled and memory <= capacity,
        memory_per_device_bytes=memory,
        device_memory_bytes=capacity,
        mfu=mfu or (at_peak / seconds if seconds else 0),
        days=seconds / 86_400,
        advice=[],
        estimated_step_seconds=phases[0].estimate.seconds,
        estimated_mfu=phases[0].estimate.mfu,
        phases=phases,
    )


def _check_mfu(mfu: float | None) -> None:
    if mfu is not None and not 0 < mfu <= 1:
        raise ConfigError(f"--mfu is a share of the chips' peak, such as 0.4, not {mfu}.")


@tpu_compiler()
def plan(config: RunConfig, topology: str, mfu: float | None = None) -> Plan:
    _check_mfu(mfu)
    if config.train.epochs:
        warn(
            f"The corpus would decide this run's length, so the days are for {config.train.steps:,}"
            " steps. Give train.steps for another number."
        )
    mesh = described_mesh(topology)
    trainer = planned_trainer(config, mesh)
    parameters = count_params(trainer.abstract_state.params)
    phases = []
    for phase, steps in config.steps_in_phases(config.train.steps):
        size, length = phase.batch_size, phase.length
        objective = trainer.objective_in(phase)
        batch = objective.blank_batch(size, length)
        flops = size * length * objective.flops_per_token(length)
        with compiling_for(mesh):
            found = estimate(trainer.trace(batch), mesh, flops)
        execution = trainer.describe_execution(batch)
        phases.append(PlannedPhase(steps, size, length, execution, found, 4 * parameters))
    whole = _summary(topology, mesh, parameters, phases, mfu)
    if not whole.fits:
        whole.advice.extend(_advice(trainer))
    return whole


@tpu_compiler()
def plan_embedding(
    model: str, topology: str, tokens: int, length: int, dtype: str, mfu: float | None = None
) -> Plan:
    """For the last layer of a model or a preset, over full rows of `length` tokens."""
    _check_mfu(mfu)
    mesh = described_mesh(topology)
    if model in preset_names(""):
        config = RunConfig.read(model)
        architecture = run_vocabulary.with_vocab_size(config, config.vocabulary.size).model
        file_dtype = "float32"
    else:
        architecture, file_dtype = read_config(model)
    traits = architecture.traits()
    if length > traits.max_length:
        raise ConfigError(f"{model} reads at most {traits.max_length} tokens, not {length}.")
    rows = max(TOKENS_PER_DEVICE // length, 1) * mesh.size
    params = Destination(dtype).as_stored(param_shapes(architecture)["model"], file_dtype)
    token = architecture_of(architecture).token_shape(architecture)
    ids = jax.ShapeDtypeStruct((rows, length, *token), np.int32)
    segment_ids = jax.ShapeDtypeStruct((rows, length), np.int32)
    module = module_for_devices(architecture, dtype, "auto", mesh)
    by_rows = sharding.by_rows(mesh)
    is_split = weights.needs_splitting(params, mesh)
    module = module.clone(layout=Layout(sharding.platform(mesh), by_rows if is_split else None))
    execution = dtype + ", fused attention" * bool(module.attention_kernel)
    execution += ", weights split over the devices" * is_split
    call = sharding.jit(
        lambda params, *inputs: layers_at(module, params, [traits.depth], *inputs),
        in_shardings=(weights.shardings_of(params, mesh), by_rows, by_rows),
    )
    # A training step is three times its forward pass.
    flops = rows * length * architecture.flops_per_token(length) / 3
    with compiling_for(mesh):
        found = estimate(call.trace(params, ids, segment_ids), mesh, flops)
    calls = PlannedPhase(math.ceil(tokens / rows / length), rows, length, execution, found)
    whole = _summary(topology, mesh, count_params(params), [calls], mfu)
    if not whole.fits:
        if dtype != "bfloat16" and file_dtype != "float32":
            whole.advice.append("--dtype bfloat16 keeps this model's weights in 16 bits")
        whole.advice.append("more devices, a chip with more memory, or a smaller model")
    return whole
