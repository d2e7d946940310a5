"""The mesh of devices, and how batches and parameters are sharded over it."""

import collections
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxemb.errors import ConfigError

Tree = TypeVar("Tree")

SLICES = "slices"
DEVICES = "devices"
_AXES = (SLICES, DEVICES)
_ROWS = PartitionSpec(_AXES)
_MIN_SHARDED_SIZE = 4096  # gathering a smaller array costs more than replicating it

_GPU_OPTIONS = {
    # XLA would compile and time several kernels for each matmul and each fusion. That autotuning
    # is the likely reason why a tiny float32 model took minutes to compile. And since it picks by
    # the clock, a resumed run could get kernels that round differently.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # By itself, XLA overlaps collectives with other work on an H100, but not on an A100.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # XLA would join the matmuls that `SplitDense` keeps apart.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
jit: Any = functools.partial(
    jax.jit, compiler_options=_GPU_OPTIONS if importlib.util.find_spec("jax_plugins") else None
)


def slice_of(device: jax.Device) -> int:
    """GPUs have a slice index too, but share their parameters over all hosts."""
    return getattr(device, "slice_index", 0) if device.platform == "tpu" else 0


def make_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A row of devices for each TPU slice, ordered by host, so that a host's rows are adjacent."""
    ordered = sorted(devices or jax.devices(), key=lambda d: (slice_of(d), d.process_index))
    sizes = collections.Counter(map(slice_of, ordered))
    if len(set(sizes.values())) > 1:
        raise ConfigError(f"The slices must be of one size, not {list(sizes.values())} devices.")
    grid = np.array(ordered).reshape(len(sizes), -1)
    return Mesh(grid, (SLICES, DEVICES), axis_types=(AxisType.Auto, AxisType.Auto))


def platform(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def by_rows(mesh: Mesh) -> NamedSharding:
    """Data parallelism: the batch axis is split over all devices."""
    return NamedSharding(mesh, _ROWS)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def fully_sharded(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """FSDP: split an array along its longest axis that a slice's devices divide.

    Each slice holds a whole copy, so that only gradients cross the slower network between them.
    """
    axes = [axis for axis, size in enumerate(shape) if size % mesh.shape[DEVICES] == 0]
    if not axes or np.prod(shape) < _MIN_SHARDED_SIZE:
        return replicated(mesh)
    chosen = max(axes, key=lambda axis: shape[axis])
    return NamedSharding(mesh, PartitionSpec(*[None] * chosen, DEVICES))


def keep_fully_sharded(mesh: Mesh, tree: Tree) -> Tree:
    shardings = jax.tree.map(lambda array: fully_sharded(mesh, array.shape), tree)
    return jax.lax.with_sharding_constraint(tree, shardings)


def local_rows(mesh: Mesh, batch_size: int) -> range:
    """The rows of a global batch that this host's devices hold."""
    each = batch_size // mesh.size
    first = list(mesh.devices.flat).index(mesh.local_devices[0])
    return range(first * each, (first + len(mesh.local_devices)) * each)


def place_rows(mesh: Mesh, batch: Tree) -> Tree:
    """Join each host's `local_rows` into global arrays."""
    return jax.tree.map(
        lambda rows: jax.make_array_from_process_local_data(by_rows(mesh), rows), batch
    )


def place(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Shard an array of which every host has a full copy."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def gather_to_host(mesh: Mesh, tree: Tree) -> Tree:
    """Give every host a full NumPy copy. All the hosts must call this together."""
    return jax.device_get(jax.device_put(tree, replicated(mesh)))


def place_like(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda array, other: place(array, other.sharding), tree, like)


def on_each_device(function: Callable[..., jax.Array], mesh: Mesh) -> Callable[..., jax.Array]:
    """Run a kernel, which the compiler cannot partition, on each device's own rows."""

    def sharded(*arrays: jax.Array, **settings: object) -> jax.Array:
        local = functools.partial(function, **settings)
        if _is_per_device():
            return local(*arrays)
        split = jax.shard_map(local, mesh=mesh, in_specs=_ROWS, out_specs=_ROWS, check_vma=False)
        return split(*arrays)

    return sharded


def data_parallel(function: Callable[..., tuple[Any, Any]], mesh: Mesh) -> Callable[..., Any]:
    """Run `function(shared, rows)` on each device's own rows. It returns `(sums, rows)`.

    The devices add up their `sums` once, at the end. The compiler has nothing to partition, so
    nothing else is exchanged unless the function asks for it. It must close over no traced array.
    """

    def summed(shared: object, rows: object) -> tuple[object, object]:
        sums, new_rows = function(shared, rows)
        return sum_over_devices(sums), new_rows

    # With `check_vma`, JAX would sum a shared array's gradient over the devices at each use.
    specs = PartitionSpec(), _ROWS
    return jax.shard_map(summed, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)


def sum_over_devices(tree: Tree) -> Tree:
    """From sums over the rows at hand, those over the whole batch."""
    return jax.lax.psum(tree, _AXES) if _is_per_device() else tree


def first_row(num_rows: int) -> jax.Array | int:
    """Where the `num_rows` rows at hand begin in the whole batch."""
    return jax.lax.axis_index(_AXES) * num_rows if _is_per_device() else 0


def _is_per_device() -> bool:
    """Under `shard_map`, arrays hold one device's rows. Elsewhere they hold the whole batch."""
    return set(_AXES) <= set(jax.sharding.get_abstract_mesh().manual_axes)
