"""Layers' parameters, as one stack or as an array for each layer.

Stored parameters are always stacked. A step whose layers are unrolled is quicker with them apart,
both to compile and to run, so between such steps the parameters and their optimizer state stay so.
"""

import re
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxemb.layers.execution import MAX_UNROLLED_LAYERS
from jaxemb.models.architecture import Params

Tree = TypeVar("Tree")
_STACKS = {"layers", "forward", "backward"}  # the names under which models keep them
_NUMBERED = re.compile(r".*_(\d+)")  # as Linen names the modules of a list, from 0


@jax.tree_util.register_pytree_node_class
class _Apart(list[Array]):
    def tree_flatten(self) -> tuple[list[Array], None]:
        return list(self), None

    @classmethod
    def tree_unflatten(cls, _: None, layers: list[Array]) -> "_Apart":
        return cls(layers)


def _is_apart(node: object) -> bool:
    return isinstance(node, _Apart)


def path_names(path: jax.tree_util.KeyPath) -> list[str]:
    return [key.key for key in path if isinstance(key, jax.tree_util.DictKey)]


def is_named_as_stack(path: jax.tree_util.KeyPath) -> bool:
    return isinstance(path[-1], jax.tree_util.DictKey) and not _STACKS.isdisjoint(path_names(path))


def is_stack(path: jax.tree_util.KeyPath, leaf: Array) -> bool:
    """Whether the first axis of the parameter at `path` is its layer."""
    if not is_named_as_stack(path):
        return False
    # A lone LSTM may be called "forward" too. Its matrices and biases have no third or second axis.
    own_axes = 1 if path_names(path)[-1] == "bias" else 2
    return "layers" in path_names(path) or leaf.ndim > own_axes


def unstack(tree: Tree) -> Tree:
    def unstack_leaf(path: jax.tree_util.KeyPath, leaf: Array) -> Array | _Apart:
        is_unrolled = is_stack(path, leaf) and leaf.ndim > 1 and len(leaf) <= MAX_UNROLLED_LAYERS
        return _Apart(jnp.unstack(leaf)) if is_unrolled else leaf

    return jax.tree.map_with_path(unstack_leaf, tree)


def stack(tree: Tree) -> Tree:
    """Inside a step this costs nothing: the compiler undoes it where each layer takes its own."""
    return jax.tree.map(lambda x: jnp.stack(x) if _is_apart(x) else x, tree, is_leaf=_is_apart)


def is_unstacked(tree: object) -> bool:
    return any(map(_is_apart, jax.tree.leaves(tree, _is_apart)))


def layer_numbers(params: Params) -> Params:
    """The layer that each parameter belongs to, as an array that broadcasts against it.

    Of the model's own parts, a stack holds the layers from 1, and `NAME_0` is layer 1. `final_NAME`
    goes with the last layer, and all else with layer 0, the input. The heads are one layer more.
    """
    parts = {name: _part_numbers(name, part) for name, part in params.get("model", {}).items()}
    last = max((int(number.max()) for number in jax.tree.leaves(parts)), default=0)
    parts |= {
        name: _filled(part, last) for name, part in parts.items() if name.startswith("final_")
    }
    return {name: parts if name == "model" else _filled(params[name], last + 1) for name in params}


def _part_numbers(name: str, part: Params) -> Params:
    def along_stack(leaf: Array | _Apart) -> object:
        numbers = np.arange(len(leaf)) + 1
        if isinstance(leaf, _Apart):
            return _Apart(numbers)
        return numbers.reshape(-1, *[1] * (leaf.ndim - 1))

    # A lone LSTM may be called "forward" too. Its bias then has no axis for the layers.
    leaves = jax.tree.leaves(part, _is_apart)
    if name in _STACKS and all(_is_apart(leaf) or leaf.ndim > 1 for leaf in leaves):
        return jax.tree.map(along_stack, part, is_leaf=_is_apart)
    numbered = _NUMBERED.fullmatch(name)
    return _filled(part, int(numbered[1]) + 1 if numbered else 0)


def _filled(tree: Tree, number: int) -> Tree:
    return jax.tree.map(lambda _: np.array(number), tree)
