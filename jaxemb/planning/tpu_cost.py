"""What a program costs on a TPU, read from the estimates that the compiler leaves in its text.

The compiler estimates nearly every operation in cycles. The others, such as gathers and scatters,
are estimated here by the bytes that they move. Copies that run beside other work, and exchanges
between devices, are assumed to take no extra time.
"""

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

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
    shape: str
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
            return Operation(source, shape, int(cycles or 0), "compiler", exchanged)
        if "tpu_custom_call" in each.attributes:
            return Operation(source, shape, 0, "nothing")
        if _NO_WORK.fullmatch(each.opcode) or _BOOKKEEPING.search(each.attributes):
            return None
        operands = [_bytes(others[name].shape) for name in _NAME.findall(each.inputs)]
        moved = self._moved(each, operands) * _SLOWER_THAN_MEMORY
        return Operation(source, shape, moved / self._bytes_per_cycle, "bytes")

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
