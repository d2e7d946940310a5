"""A program's memory and time on a TPU, by compiling it. Nothing here is a measurement."""

import collections
import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from jaxemb.devices.chips import device_memory, find_chip
from jaxemb.planning.tpu_cost import Operation, Program

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_OPERATIONS_SHOWN = 8
# How the compiler says what a program would need: as a number and a unit, or in bytes.
_MEMORY_NEEDED = re.compile(r"(?:Used |temporaries \()([\d.]+)([BKMGT])|\(size=(\d+)\)")
# What JAX puts in an operation's name for its own transformations and for control flow.
_NOISE = re.compile(r"jit\(\w*\)|\w+\(|\)|\b(while|body|checkpoint|closed_call|cond)\b")


@dataclass(frozen=True)
class Share:
    operation: str
    share: float


@dataclass(frozen=True)
class Estimate:
    memory_bytes: int
    """On each device."""
    seconds_at_peak: float
    """What the model's matmuls alone would take, at the chips' peak."""
    seconds: float | None = None
    """None if the program did not fit, and so was not compiled."""
    mfu: float | None = None
    exchanged_bytes: int = 0
    """What each device receives from the others. The time for that is not counted."""
    share_estimated_by_bytes: float = 0.0
    unestimated_kernels: int = 0
    most_expensive: Sequence[Share] = ()


def _label(operation: Operation) -> str:
    """Such as "mlp_in/dot_general, backward"."""
    names = [name for name in _NOISE.sub("", operation.source).split("/") if name]
    label = "/".join(names[-2:])
    return f"{label}, backward" if "transpose(" in operation.source else label


def estimate(traced: jax.stages.Traced, mesh: Mesh, flops: float) -> Estimate:
    """`flops` are those of the model's matmuls, on all devices together."""
    chip = find_chip(mesh.devices.flat[0].device_kind)
    assert chip and chip.gigahertz and chip.gigabytes_per_second
    at_peak = flops / (chip.teraflops * 1e12 * mesh.size)
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        needed = _MEMORY_NEEDED.search(str(error))
        if "RESOURCE_EXHAUSTED" not in str(error) or not needed:
            raise
        number, unit, in_bytes = needed.groups()
        return Estimate(int(in_bytes or float(number) * _UNITS[unit]), at_peak)

    bytes_per_cycle = chip.gigabytes_per_second / chip.gigahertz
    operations = Program(compiled.as_text() or "", bytes_per_cycle).operations()
    cycles = sum(each.cycles for each in operations)
    cycles_by_bytes = sum(each.cycles for each in operations if each.estimated_by == "bytes")
    shares = collections.defaultdict[str, float](float)
    for each in operations:
        shares[_label(each)] += each.cycles / cycles
    labels = heapq.nlargest(_OPERATIONS_SHOWN, shares, key=lambda label: shares[label])
    seconds = cycles / (chip.gigahertz * 1e9)
    return Estimate(
        memory_bytes=device_memory(compiled),
        seconds_at_peak=at_peak,
        seconds=seconds,
        mfu=at_peak / seconds,
        exchanged_bytes=sum(each.exchanged_bytes for each in operations),
        share_estimated_by_bytes=cycles_by_bytes / cycles,
        unestimated_kernels=sum(each.estimated_by == "nothing" for each in operations),
        most_expensive=[Share(label, shares[label]) for label in labels],
    )
