"""Layers' parameters, as one stack or as an array for each layer.

Stored parameters are always stacked. A step whose layers are unrolled is quicker with them apart,
both to compile and to run, so between such steps the parameters and their optimizer state stay so.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxemb.layers.arrangement import MOST_UNROLLED

Tree = TypeVar("Tree")
_STACKS = {"layers", "forward", "backward"}  # the names under which models keep them


@jax.tree_util.register_pytree_node_class
class _Apart(list[Array]):
    def tree_flatten(self) -> tuple[list[Array], None]:
        return list(self), None

    @classmethod
    def tree_unflatten(cls, _: None, layers: list[Array]) -> "_Apart":
        return cls(layers)


def _is_apart(node: object) -> bool:
    return isinstance(node, _Apart)


def names(path: jax.tree_util.KeyPath) -> list[str]:
    return [key.key for key in path if isinstance(key, jax.tree_util.DictKey)]


def is_stack(path: jax.tree_util.KeyPath) -> bool:
    """Whether the first axis of the parameter at `path` is its layer."""
    return isinstance(path[-1], jax.tree_util.DictKey) and not _STACKS.isdisjoint(names(path))


def apart(tree: Tree) -> Tree:
    def unstack(path: jax.tree_util.KeyPath, leaf: Array) -> Array | _Apart:
        is_unrolled = is_stack(path) and leaf.ndim > 1 and len(leaf) <= MOST_UNROLLED
        return _Apart(jnp.unstack(leaf)) if is_unrolled else leaf

    return jax.tree.map_with_path(unstack, tree)


def stacked(tree: Tree) -> Tree:
    """Inside a step this costs nothing: the compiler undoes it where each layer takes its own."""
    return jax.tree.map(lambda x: jnp.stack(x) if _is_apart(x) else x, tree, is_leaf=_is_apart)


def has_layers_apart(tree: object) -> bool:
    return any(map(_is_apart, jax.tree.leaves(tree, _is_apart)))
