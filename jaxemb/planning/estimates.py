"""A program's memory and time on a TPU, by compiling it. Nothing here is a measurement.

The compiler estimates nearly every operation in cycles. The others, such as gathers and scatters,
are estimated here by the bytes that they move. Copies that run beside other work, and exchanges
between devices, are assumed to take no extra time.
"""

import collections
import heapq
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
from jax.sharding import Mesh

from jaxemb.devices.chips import device_memory, find_chip

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([^\s,}]+)")
_CALLED = r"(?:computations?|to_apply)=(.*?)(?:, metadata|, backend|$)"
_EXCHANGE = re.compile(
    r"(all-(reduce|gather|to-all)|reduce-scatter|collective-permute|recv)(-done)?"
)
_NO_WORK = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|send"
    r"|(partition|replica)-id|.*-(start|update|done)"
)
_BOOKKEEPING = re.compile(r'custom_call_target="(\w*Bitcast|AllocateBuffer|Assume\w*)')
# The compiler gives an addition this multiple of the time that memory needs for its bytes.
_SLOWER_THAN_MEMORY = 1.7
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


class _Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    inputs: str
    """Its operands, or the value of a constant."""
    attributes: str

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Operation(NamedTuple):
    """An instruction of the program. Its cost covers all the times that it runs."""

    source: str
    """The modules and the JAX operation that it was made from."""
    cycles: float
    estimated_by: Literal["compiler", "bytes", "nothing"]
    """A custom kernel is estimated by "nothing", and has no cycles."""
    exchanged_bytes: int = 0
    """What a device receives from others."""


def _bytes(shape: str) -> int:
    total = 0
    for bits, sizes in _ARRAY.findall(shape):
        total += math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
    return total


class Program:
    def __init__(self, text: str, bytes_per_cycle: float):
        self._bytes_per_cycle = bytes_per_cycle
        self._computations: dict[str, dict[str, _Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            matches = filter(None, map(_INSTRUCTION.match, body.splitlines()))
            self._computations[name] = {each[1]: _Instruction(*each.groups()) for each in matches}
            if is_entry:
                self._entry = name

    def operations(self) -> list[Operation]:
        return list(self._walk(self._entry, 1))

    def _walk(self, computation: str, times: int) -> Iterator[Operation]:
        instructions = self._computations[computation]
        for each in instructions.values():
            if each.opcode == "while":
                body = each.attribute(r"body=%([^\s,]+)")
                yield from self._walk(body, times * self._iterations(each))
            elif each.opcode in ("conditional", "call"):  # The most expensive branch counts.
                called = _NAME.findall(each.attribute(_CALLED))
                branches = [list(self._walk(name, times)) for name in called]
                yield from max(branches, key=lambda branch: sum(one.cycles for one in branch))
            elif once := self._estimate(each, instructions):
                exchanged = once.exchanged_bytes * times
                yield once._replace(cycles=once.cycles * times, exchanged_bytes=exchanged)

    def _iterations(self, loop: _Instruction) -> int:
        """A scan counts from 0 up to the constant in its condition."""
        condition = self._computations[loop.attribute(r"condition=%([^\s,]+)")].values()
        bounds = [each for each in condition if each.opcode == "constant"]
        return max((int(each.inputs) for each in bounds if each.inputs.isdecimal()), default=1)

    def _estimate(self, each: _Instruction, others: dict[str, _Instruction]) -> Operation | None:
        source = each.attribute(r'op_name="([^";]*)') or each.opcode
        shape = re.sub(r"\{.*?\}|/\*.*?\*/", "", each.shape)
        cycles = each.attribute(r'"estimated_cycles":"(\d+)"')
        exchanged = _bytes(shape) if any(map(_EXCHANGE.fullmatch, self._opcodes(each))) else 0
        if cycles or exchanged:
            return Operation(source, int(cycles or 0), "compiler", exchanged)
        if "tpu_custom_call" in each.attributes:
            return Operation(source, 0, "nothing")
        if _NO_WORK.fullmatch(each.opcode) or _BOOKKEEPING.search(each.attributes):
            return None
        operands = [_bytes(others[name].shape) for name in _NAME.findall(each.inputs)]
        moved = self._moved(each, operands) * _SLOWER_THAN_MEMORY
        return Operation(source, moved / self._bytes_per_cycle, "bytes")

    def _opcodes(self, each: _Instruction) -> list[str]:
        """The opcodes of an instruction, and of all that is fused into it."""
        fused = self._computations.get(each.attribute(r"calls=%([^\s,]+)"), {}).values()
        return [each.opcode, *(opcode for inner in fused for opcode in self._opcodes(inner))]

    def _moved(self, each: _Instruction, operands: list[int]) -> float:
        """The bytes read and written. Of a table, only the rows that are touched count."""
        opcodes = set(self._opcodes(each))
        result = _bytes(each.shape)
        if opcodes & {"scatter", "dynamic-update-slice"}:
            table = result if result in operands else 0
            return 3 * (sum(operands) - table)  # It moves the new rows, the old, and their sum.
        if opcodes & {"gather", "dynamic-slice"}:
            return 2 * result
        # A sorting network passes over its input about log^2 / 2 times.
        passes = math.log2(max(result / 4, 2)) ** 2 / 2 if "sort" in opcodes else 1
        return passes * (sum(operands) + result)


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
