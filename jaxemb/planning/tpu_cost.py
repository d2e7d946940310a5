"""What a program costs on a TPU, read from the estimates that the compiler leaves in its text.

The compiler prices nearly every operation in cycles. Those that it does not, such as gathers and
scatters, are priced here by the bytes that they move. Copies that run beside other work, and
exchanges between devices, are taken to be hidden behind it.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_EXCHANGE = re.compile(
    r"(all-(reduce|gather|to-all)|reduce-scatter|collective-permute|recv)(-done)?"
)
_NO_WORK = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|send"
    r"|(partition|replica)-id|.*-(start|update|done)"
)
_BOOKKEEPING = re.compile(r'custom_call_target="(\w*Bitcast|AllocateBuffer|Assume\w*)')
# The compiler prices an addition at this multiple of the time that memory needs for its bytes.
_SLOWER_THAN_MEMORY = 1.7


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
    """An instruction of the program, with every time that it runs."""

    source: str
    """The modules and the JAX operation that it was made from."""
    shape: str
    cycles: float
    estimated_by: str
    """ "compiler" or "bytes". A hand-written kernel has "nothing", and no cycles."""
    exchanged_bytes: int = 0
    """What a device receives from others."""


def _bytes(shape: str) -> int:
    return sum(
        math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
        for bits, sizes in _ARRAY.findall(shape)
    )


class Program:
    def __init__(self, text: str, bytes_per_cycle: float):
        self._bytes_per_cycle = bytes_per_cycle
        self._computations: dict[str, dict[str, _Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self._computations[name] = {
                found[1]: _Instruction(*found.groups())
                for found in map(_INSTRUCTION.match, body.splitlines())
                if found
            }
            if is_entry:
                self._entry = name

    def operations(self) -> list[Operation]:
        return list(self._walk(self._entry, 1))

    def _walk(self, computation: str, times: int) -> Iterator[Operation]:
        instructions = self._computations[computation]
        for each in instructions.values():
            if each.opcode == "while":
                yield from self._walk(each.attribute(r"body=%([^\s,]+)"), times * self._trips(each))
            elif each.opcode in ("conditional", "call"):  # of several branches, the slowest counts
                called = each.attribute(
                    r"(?:computations?|to_apply)=(.*?)(?:, metadata|, backend|$)"
                )
                branches = [list(self._walk(n, times)) for n in re.findall(r"%([^\s,}]+)", called)]
                yield from max(branches, key=lambda found: sum(one.cycles for one in found))
            elif operation := self._price(each, instructions):
                cycles, exchanged = operation.cycles * times, operation.exchanged_bytes * times
                yield operation._replace(cycles=cycles, exchanged_bytes=exchanged)

    def _trips(self, loop: _Instruction) -> int:
        """A scan counts from 0 up to the constant in its condition."""
        condition = self._computations[loop.attribute(r"condition=%([^\s,]+)")].values()
        bounds = [each for each in condition if each.opcode == "constant"]
        return max((int(each.inputs) for each in bounds if each.inputs.isdecimal()), default=1)

    def _price(self, each: _Instruction, others: dict[str, _Instruction]) -> Operation | None:
        source = each.attribute(r'op_name="([^";]*)') or each.opcode
        shape = re.sub(r"\{.*?\}|/\*.*?\*/", "", each.shape)
        cycles = each.attribute(r'"estimated_cycles":"(\d+)"')
        exchanged = _bytes(shape) if self._exchanges(each) else 0
        if cycles or exchanged:
            return Operation(source, shape, int(cycles or 0), "compiler", exchanged)
        if "tpu_custom_call" in each.attributes:
            return Operation(source, shape, 0, "nothing")
        if _NO_WORK.fullmatch(each.opcode) or _BOOKKEEPING.search(each.attributes):
            return None
        operands = re.findall(r"%([^\s,]+)", each.inputs)
        moved = self._moved(each, [_bytes(others[name].shape) for name in operands])
        return Operation(
            source, shape, moved * _SLOWER_THAN_MEMORY / self._bytes_per_cycle, "bytes"
        )

    def _inner(self, each: _Instruction) -> list[str]:
        """The opcodes of an instruction, and of all that is fused into it."""
        fused = self._computations.get(each.attribute(r"calls=%([^\s,]+)"), {}).values()
        return [each.opcode, *(opcode for inner in fused for opcode in self._inner(inner))]

    def _exchanges(self, each: _Instruction) -> bool:
        return any(_EXCHANGE.fullmatch(opcode) for opcode in self._inner(each))

    def _moved(self, each: _Instruction, operands: list[int]) -> float:
        """The bytes read and written. Of a table, that is only the rows that are touched."""
        opcodes, result = set(self._inner(each)), _bytes(each.shape)
        if opcodes & {"scatter", "dynamic-update-slice"}:  # the new rows, the old, and their sum
            return 3 * (sum(operands) - result * (result in operands))
        if opcodes & {"gather", "dynamic-slice"}:
            return 2 * result
        # A sorting network passes over its input about log^2 / 2 times.
        passes = math.log2(max(result / 4, 2)) ** 2 / 2 if "sort" in opcodes else 1
        return passes * (sum(operands) + result)
