"""Devices and hosts: the mesh, and how rows and parameters are laid out on it."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxemb.errors import ConfigError, JaxembError, TrainingError

AXIS = "data"
_LEAST_SHARDED_SIZE = 4096  # gathering a smaller array costs more than keeping it everywhere
_ERROR_BYTES = 2048

# For a GPU, XLA would compile and time its own kernels for each matrix product. That search is
# the likely reason why a tiny float32 model took minutes to compile. So products go to cuBLAS.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
jit: Any = functools.partial(
    jax.jit, compiler_options=_GPU_OPTIONS if importlib.util.find_spec("jax_plugins") else None
)


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """One axis over all devices, ordered by host, so that a host's rows are adjacent."""
    ordered = sorted(devices or jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(ordered), (AXIS,), axis_types=(AxisType.Auto,))


def platform(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXIS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def fully_sharded(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """Split an array along its longest axis that the devices divide."""
    axes = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    if not axes or np.prod(shape) < _LEAST_SHARDED_SIZE:
        return replicated(mesh)
    chosen = max(axes, key=lambda axis: shape[axis])
    return NamedSharding(mesh, PartitionSpec(*[None] * chosen, AXIS))


def local_rows(mesh: Mesh, batch_size: int) -> range:
    """The rows of a global batch that this host's devices hold."""
    each = batch_size // mesh.size
    first = list(mesh.devices.flat).index(mesh.local_devices[0])
    return range(first * each, (first + len(mesh.local_devices)) * each)


def place_rows(mesh: Mesh, batch: Any) -> Any:
    """Join each host's `local_rows` into global arrays."""
    return jax.tree.map(
        lambda rows: jax.make_array_from_process_local_data(by_rows(mesh), rows), batch
    )


def place(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Lay out an array that every host has whole."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def place_everywhere(mesh: Mesh, tree: Any) -> Any:
    return jax.tree.map(lambda array: place(array, replicated(mesh)), tree)


def place_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda array, other: place(array, other.sharding), tree, like)


def keep_rows_sharded(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """While tracing, pin what each basic layer returns to the split by rows.

    Given sharded parameters, the compiler might otherwise move activations, not gather weights.
    """

    def pin(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result = call(*args, **kwargs)
        is_basic = isinstance(context.module, nn.Dense | nn.Embed | nn.LayerNorm)
        if is_basic and context.method_name == "__call__" and mesh.size > 1:
            return jax.lax.with_sharding_constraint(result, by_rows(mesh))
        return result

    return nn.intercept_methods(pin)


def on_each_device(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Run a kernel that the compiler cannot split on each device's own rows."""
    rows = PartitionSpec(AXIS)
    return jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)


def join_hosts() -> None:
    """Connect to the other hosts, if a launch script asked for that.

    Only then, since JAX's own detection of a cluster queries cloud metadata servers.
    """
    coordinator = os.environ.get("JAXEMB_COORDINATOR")
    if not coordinator or jax.distributed.is_initialized():
        return
    try:
        seconds = int(os.environ.get("JAXEMB_START_TIMEOUT", "300"))
        settings = {} if coordinator == "auto" else _explicit_cluster(coordinator)
    except (KeyError, ValueError):
        raise ConfigError(
            "With JAXEMB_COORDINATOR=HOST:PORT, JAXEMB_NUM_PROCESSES and JAXEMB_PROCESS_ID"
            " (and JAXEMB_START_TIMEOUT, if set) must be whole numbers."
        ) from None

    def give_up() -> None:
        # JAX's own time-out aborts the process with a C++ trace, so ours comes first.
        print(
            f"Error: not all hosts reached the coordinator ({coordinator}) in {seconds} s."
            " Check that each one started and can reach it, or raise JAXEMB_START_TIMEOUT.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    watchdog = threading.Timer(seconds, give_up)
    watchdog.start()
    try:
        jax.distributed.initialize(initialization_timeout=seconds + 30, **settings)
    finally:
        watchdog.cancel()


def _explicit_cluster(coordinator: str) -> dict[str, Any]:
    is_loopback = coordinator.startswith(("127.", "localhost:"))
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if is_loopback else None,
        "num_processes": int(os.environ["JAXEMB_NUM_PROCESSES"]),
        "process_id": int(os.environ["JAXEMB_PROCESS_ID"]),
        "cluster_detection_method": "deactivate",
    }


def is_leader() -> bool:
    return jax.process_index() == 0


def gather_text(text: str) -> list[str]:
    """Every host's short message, in the order of the hosts."""
    if jax.process_count() == 1:
        return [text]
    padded = np.frombuffer(text.encode()[:_ERROR_BYTES].ljust(_ERROR_BYTES, b"\0"), np.uint8)
    rows = multihost_utils.process_allgather(padded)
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows]


@contextlib.contextmanager
def hosts_in_step() -> Iterator[None]:
    """Wait for every host at the end of the block. If one fails in it, all fail, and say why."""
    try:
        yield
    except JaxembError as error:
        gather_text(str(error))
        raise
    for host, failure in enumerate(gather_text("")):
        if failure:
            raise TrainingError(f"On host {host}: {failure}")
