"""Whether a model's weights fit this host's devices for inference, and how they are laid out."""

import math
from typing import Any

import jax
from jax.sharding import Mesh

from jaxemb.devices import chips, sharding

_WEIGHTS_SHARE = 0.8  # Activations need the rest of a device's memory.


def count_bytes(weights: object) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(weights))


def room_on_each(mesh: Mesh) -> int:
    """The bytes of weights that one device can hold."""
    return int(_WEIGHTS_SHARE * chips.memory_capacity(mesh))


def needs_splitting(weights: object, mesh: Mesh) -> bool:
    return mesh.size > 1 and count_bytes(weights) > room_on_each(mesh)


def shardings_of(weights: object, mesh: Mesh) -> Any:
    """Each device has a whole copy if it can. If not, a layer is gathered when its turn comes."""
    if needs_splitting(weights, mesh):
        return jax.tree.map(lambda leaf: sharding.fully_sharded(mesh, leaf.shape), weights)
    return jax.tree.map(lambda _: sharding.replicated(mesh), weights)
