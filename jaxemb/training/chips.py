"""What devices can do: their speed by their makers' figures, and their memory."""

import os
import resource
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple


class Chip(NamedTuple):
    """Figures for one JAX device, which on TPU v3 is one of a chip's two cores."""

    teraflops: float
    """Dense bfloat16, or float16 where there is no bfloat16."""
    memory_gib: float | None = None


# By a part of JAX's name for the device. The first that matches counts.
_CHIPS = {
    "TPU v3": Chip(61.5, 16),
    "TPU v4": Chip(275, 32),
    "TPU v5 lite": Chip(197, 16),
    "TPU v5": Chip(459, 95),
    "TPU v6 lite": Chip(918, 32),
    "H100 PCIe": Chip(756),
    "H100 NVL": Chip(835),
    "H200 NVL": Chip(835),
    "H100": Chip(989),
    "H200": Chip(989),
    "A100": Chip(312),
    "V100": Chip(125),
    "L40S": Chip(362),
    "Tesla T4": Chip(65),
}


def find_chip(device_kind: str) -> Chip | None:
    return next((chip for name, chip in _CHIPS.items() if name in device_kind), None)


def memory_capacity(device: Any) -> int:
    """In bytes. A CPU reports nothing, and has the machine's memory."""
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (device.memory_stats() or {}).get("bytes_limit", machine)


def peak_memory(devices: Sequence[Any]) -> int:
    """The most bytes that any of the devices has held. For a CPU, that this process has."""
    unit = 1 if sys.platform == "darwin" else 1024
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return max((d.memory_stats() or {}).get("peak_bytes_in_use", process) for d in devices)
