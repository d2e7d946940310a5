"""TPU slices that are only described, for the real compiler to target on any machine."""

import importlib.util
import math
import os
import re

import jax
from jax._src import tpu_custom_call
from jax.experimental import topologies
from jax.sharding import Mesh

from jaxemb.cluster import sharding
from jaxemb.errors import ConfigError, first_line


def _grid(generation: str, chips: int) -> list[int]:
    """The shape of the slice that Cloud TPU gives for a number of chips, a power of two."""
    if generation in ("v4", "v5p", "7x"):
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
        r"(?:([1-9]\d?)x)?(v2|v3|v4|v5e|v5p|v6e|7x)-(\d{1,5})",
        re.sub("(tpu|v)7x", "7x", slice_name.lower().replace("v5litepod", "v5e")),
    )
    if not found:
        raise ConfigError(
            f"'{slice_name}' is not a TPU slice. Give v2, v3, v4, v5e, v5p, v6e or 7x and a size:"
            " v5e-8. For several, give their number first: 2xv5e-8."
        )
    slices, generation, size = int(found[1] or 1), found[2], int(found[3])
    counts_cores = generation not in ("v5e", "v6e")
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
    # Away from a TPU VM, JAX writes kernels in its newest format, which its own libtpu may not
    # read yet. This asks for the older one that it uses for exports.
    vars(tpu_custom_call)["ir_version_override"] = lambda: tpu_custom_call._FWD_COMPAT_VERSION
    chips = size // 2 if counts_cores else size
    grid = "x".join(map(str, _grid(generation, max(chips, 4))))
    is_megacore = generation in ("v4", "v5p")  # where a chip's two cores are one device
    options: dict[str, str | int] = {"chip_config_name": "megacore"} if is_megacore else {}
    options |= {"num_slices": slices} if slices > 1 else {}
    try:
        name = "tpu7x" if generation == "7x" else generation
        topology = topologies.get_topology_desc(f"{name}:{grid}", "tpu", **options)
    except jax.errors.JaxRuntimeError as error:
        raise ConfigError(
            f"The compiler does not know {slice_name}: {first_line(error)}."
        ) from None
    grid_of_devices = sharding.make_mesh(topology.devices).devices
    return sharding.make_mesh(list(grid_of_devices[:, : chips if is_megacore else size].flat))
