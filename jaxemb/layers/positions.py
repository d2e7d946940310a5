"""Relative position encodings for attention: rotary (RoPE), bucketed and disentangled."""

from collections.abc import Callable, Sequence
from typing import Self

import flax.struct
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.layers.dense import einsum

Heads = Float[Array, "batch heads length head_size"]
Distances = Int[Array, "queries keys"]
"""A query's position minus a key's."""
Frequencies = Float[np.ndarray, "bases half"]
"""By how many radians each pair of dimensions turns from one position to the next."""
Bias = Callable[[Heads, Heads, Distances], Float[Array, "#batch heads queries keys"]]
"""From scaled queries, keys and their distances, what to add to the attention logits."""
Project = Callable[[Float[Array, "batch length width"]], tuple[Heads, Heads, Heads]]
"""A layer's projection to queries, keys and values."""
Positioned = tuple[Heads, Heads, Bias | None]
"""The query, the key, and any bias of their logits."""


class Positions(flax.struct.PyTreeNode):
    """No relative positions, as in BERT, which adds absolute ones to the embeddings."""

    def apply(self, query: Heads, key: Heads, layer: Array, project: Project) -> Positioned:
        return query, key, None

    def scale(self, head_size: int) -> float:
        """What the product of a query and a key is multiplied by."""
        return head_size**-0.5


def rotary_frequencies(bases: Sequence[float], head_size: int) -> Frequencies:
    """`bases` has theta for each layer in turn."""
    powers = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    return 1 / np.array(bases, np.float32)[:, None] ** powers


def slowed(
    frequencies: Frequencies,
    factor: float,
    original_length: int | None,
    low_turns: float,
    high_turns: float,
) -> Frequencies:
    """Divided by `factor`, for longer texts than a model was first trained on.

    Given that first length, as in Llama 3, a dimension that turns often within it keeps its speed.
    """
    turns = frequencies * (original_length or 0) / (2 * np.pi)
    kept_share = np.clip((turns - low_turns) / (high_turns - low_turns), 0, 1)
    return frequencies * (kept_share + (1 - kept_share) / factor)


class Rotary(Positions):
    """Rotates dimension k with k + head_size / 2, by an angle that grows with the position."""

    cos: Float[Array, "bases batch 1 length half"]
    sin: Float[Array, "bases batch 1 length half"]

    @classmethod
    def at(cls, positions: Int[Array, "batch length"], frequencies: Frequencies) -> Self:
        """This is done once. Within a layer, a CPU would do it again for each head."""
        angles = positions[None, :, None, :, None] * frequencies[:, None, None, None, :]
        return cls(jnp.cos(angles), jnp.sin(angles))

    def apply(self, query: Heads, key: Heads, layer: Array, project: Project) -> Positioned:
        cos = self.cos[layer % len(self.cos)]
        sin = self.sin[layer % len(self.sin)]

        def rotate(heads: Heads) -> Heads:
            first, second = jnp.split(heads, 2, axis=-1)
            rotated = [first * cos - second * sin, second * cos + first * sin]
            return jnp.concatenate(rotated, axis=-1).astype(heads.dtype)

        return rotate(query), rotate(key), None


def _look_up(buckets: np.ndarray, distances: Distances) -> Distances:
    """`buckets` has an entry for each distance from -n to n. Longer distances are clipped."""
    return jnp.asarray(buckets).take(distances + len(buckets) // 2, mode="clip")


class Bucketed(Positions):
    """MPNet's learned bias for each head: by exact distances up to 8, then by ranges up to 128."""

    table: Float[Array, "32 heads"]

    def apply(self, query: Heads, key: Heads, layer: Array, project: Project) -> Positioned:
        signed = np.arange(-128, 129)
        size = abs(signed)
        logarithmic = 8 + np.floor(2 * np.log2(np.maximum(size, 8) / 8))
        buckets = np.where(size < 8, size, np.minimum(logarithmic, 15)).astype(int)
        buckets[signed < 0] += 16

        def bias(_query: Heads, _key: Heads, distances: Distances) -> Array:
            return self.table.T[None, :, _look_up(buckets, distances)]

        return query, key, bias


class Disentangled(Positions):
    """DeBERTa's: content also attends to distances, and distances to content."""

    table: Float[Array, "1 buckets width"]
    max_distance: int = flax.struct.field(pytree_node=False)
    """The distance that the last bucket stands for."""

    def _buckets(self) -> np.ndarray:
        """The table's row for each distance: exact in its middle half, and logarithmic beyond."""
        per_side = self.table.shape[1] // 2
        exact = per_side // 2
        signed = np.arange(-2 * self.max_distance, 2 * self.max_distance + 1)
        size = abs(signed).astype(np.float32)
        log_range = np.log(np.float32((self.max_distance - 1) / exact))
        fraction = np.log(np.maximum(size, exact) / exact) / log_range
        buckets = np.where(size <= exact, size, exact + np.ceil(fraction * (exact - 1)))
        return np.clip(np.sign(signed) * buckets + per_side, 0, 2 * per_side - 1).astype(int)

    def scale(self, head_size: int) -> float:
        return (3 * head_size) ** -0.5  # A logit is the sum of three terms.

    def apply(self, query: Heads, key: Heads, layer: Array, project: Project) -> Positioned:
        scale = self.scale(query.shape[-1])
        position_query, position_key, _ = (heads[0] for heads in project(self.table))

        def bias(query: Heads, key: Heads, distances: Distances) -> Array:
            rows = _look_up(self._buckets(), distances)[None, None]
            to_position = einsum("bhqd,hrd->bhqr", query, position_key, jnp.float32)
            to_content = einsum("bhkd,hrd->bhrk", key, position_query * scale, jnp.float32)
            to_position = jnp.take_along_axis(to_position, rows, axis=3)
            return to_position + jnp.take_along_axis(to_content, rows, axis=2)

        return query, key, bias
