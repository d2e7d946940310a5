"""Updating only the rows of a large table that a step uses.

The step gathers those rows, and their optimizer state, trains them as the whole table, and puts
them back. That is exact for an optimizer that leaves a row alone when its gradient is zero.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxemb.layers.basic import Numbers
from jaxemb.models.architecture import Params

Tree = TypeVar("Tree")


class TableView(NamedTuple):
    """What a loss is given in place of a table. It can be indexed by any id that the loss named."""

    rows: Array
    places: Int[Array, "table"]

    def __getitem__(self, ids: Numbers) -> Array:  # type: ignore[override]
        rows, places = self
        return rows[places[ids]]


class _Used(NamedTuple):
    ids: Int[Array, "uses"]
    """Repeats are replaced by an id out of range, so that each row is written back once."""
    places: Int[Array, "table"]
    """For each id that is used, where it stands in `ids`."""


def _name(path: jax.tree_util.KeyPath) -> str:
    return f"/{jax.tree_util.keystr(path, simple=True, separator='/')}/"


class UsedRows:
    def __init__(self, params: Params, ids: Mapping[str, Numbers]):
        """`ids` is by a path in `params`, such as "heads/softmax", for all tables under it."""
        self._used: dict[str, _Used] = {}
        for name, uses in ids.items():
            leaves = jax.tree.leaves_with_path(params)
            size = next(len(leaf) for path, leaf in leaves if f"/{name}/" in _name(path))
            if 2 * uses.size < size:  # or the whole table is as quick
                uses, order = jnp.ravel(uses), jnp.arange(uses.size)
                places = jnp.zeros(size, jnp.int32).at[uses].max(order)
                self._used[f"/{name}/"] = _Used(
                    jnp.where(places[uses] == order, uses, size), places
                )

    def _of(self, path: jax.tree_util.KeyPath) -> _Used | None:
        return next((used for name, used in self._used.items() if name in _name(path)), None)

    def take(self, whole: Tree) -> Tree:
        def rows(path: jax.tree_util.KeyPath, table: Array) -> Array:
            used = self._of(path)
            return table.at[used.ids].get(mode="clip") if used else table

        return jax.tree.map_with_path(rows, whole)

    def as_tables(self, taken: Params) -> Params:
        def view(path: jax.tree_util.KeyPath, rows: Array) -> Array | TableView:
            used = self._of(path)
            return TableView(rows, used.places) if used else rows

        return jax.tree.map_with_path(view, taken)

    def put(self, whole: Tree, taken: Tree) -> Tree:
        def table(path: jax.tree_util.KeyPath, old: Array, rows: Array) -> Array:
            used = self._of(path)
            return old.at[used.ids].set(rows, mode="drop") if used else rows

        return jax.tree.map_with_path(table, whole, taken)
