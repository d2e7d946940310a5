"""The ways in which attention can know where pieces are. Each is handed to every layer."""

from collections.abc import Callable

import flax.struct
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.layers.dense import einsum

Heads = Float[Array, "batch heads length depth"]
Distances = Int[Array, "queries keys"]
"""A query's place less a key's."""
Bias = Callable[[Heads, Heads, Distances], Float[Array, "#batch heads queries keys"]]
"""What to add to the scores of some scaled queries and some keys."""
Project = Callable[[Float[Array, "batch length width"]], tuple[Heads, Heads, Heads]]
"""A layer's own way of making queries, keys and values."""


class Positions(flax.struct.PyTreeNode):
    """Nothing: in BERT, positions were added to the embeddings."""

    def apply(
        self, query: Heads, key: Heads, layer: Array, project: Project
    ) -> tuple[Heads, Heads, Bias | None]:
        """The scaled query, the key, and any bias of their scores."""
        return query * query.shape[-1] ** -0.5, key, None


class Rotary(Positions):
    """Turns dimension k with k + half, by an angle that grows with the position."""

    positions: Int[Array, "batch length"]
    bases: tuple[float, ...] = flax.struct.field(pytree_node=False)
    """Of the wavelengths, for each layer in turn."""

    def apply(
        self, query: Heads, key: Heads, layer: Array, project: Project
    ) -> tuple[Heads, Heads, Bias | None]:
        depth = query.shape[-1]
        powers = np.arange(0, depth, 2, dtype=np.float32) / depth
        rates = jnp.asarray(1 / np.array(self.bases, np.float32)[:, None] ** powers)
        angles = self.positions[:, None, :, None] * rates[layer % len(self.bases)]
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def turn(heads: Heads) -> Heads:
            first, second = jnp.split(heads, 2, axis=-1)
            turned = [first * cos - second * sin, second * cos + first * sin]
            return jnp.concatenate(turned, axis=-1).astype(heads.dtype)

        return super().apply(turn(query), turn(key), layer, project)


def _by_distance(rows: np.ndarray, distances: Distances) -> Distances:
    """`rows` is for the distances from -n to n. Longer ones are as those."""
    return jnp.asarray(rows).take(distances + len(rows) // 2, mode="clip")


class Bucketed(Positions):
    """MPNet's learned bias for each head: by exact distances up to 8, then by ranges up to 128."""

    table: Float[Array, "32 heads"]

    def apply(
        self, query: Heads, key: Heads, layer: Array, project: Project
    ) -> tuple[Heads, Heads, Bias | None]:
        signed = np.arange(-128, 129)
        far = np.minimum(8 + np.floor(2 * np.log2(np.maximum(abs(signed), 8) / 8)), 15)
        buckets = (np.where(abs(signed) < 8, abs(signed), far) + 16 * (signed < 0)).astype(int)

        def bias(_query: Heads, _key: Heads, distances: Distances) -> Array:
            return self.table.T[None, :, _by_distance(buckets, distances)]

        return query * query.shape[-1] ** -0.5, key, bias


class Disentangled(Positions):
    """DeBERTa's: content also attends to distances, and distances to content."""

    table: Float[Array, "1 buckets width"]
    reach: int = flax.struct.field(pytree_node=False)
    """The distance that the last bucket stands for."""

    def _rows(self) -> np.ndarray:
        """The table's row for each distance: exact in its middle half, and logarithmic beyond."""
        side, signed = self.table.shape[1] // 2, np.arange(-2 * self.reach, 2 * self.reach + 1)
        exact, size = side // 2, abs(signed).astype(np.float32)
        share = np.log(np.maximum(size, exact) / exact) / np.log(
            np.float32((self.reach - 1) / exact)
        )
        buckets = np.where(size <= exact, size, exact + np.ceil(share * (exact - 1)))
        return np.clip(np.sign(signed) * buckets + side, 0, 2 * side - 1).astype(int)

    def apply(
        self, query: Heads, key: Heads, layer: Array, project: Project
    ) -> tuple[Heads, Heads, Bias | None]:
        scale = (3 * query.shape[-1]) ** -0.5  # for three terms
        far_query, far_key, _ = (heads[0] for heads in project(self.table))

        def bias(query: Heads, key: Heads, distances: Distances) -> Array:
            rows = _by_distance(self._rows(), distances)
            from_content = einsum("bhqd,hrd->bhqr", query, far_key, jnp.float32)
            to_content = einsum("bhkd,hrd->bhrk", key, far_query * scale, jnp.float32)
            return jnp.take_along_axis(from_content, rows[None, None], 3) + jnp.take_along_axis(
                to_content, rows[None, None], 2
            )

        return query * scale, key, bias
