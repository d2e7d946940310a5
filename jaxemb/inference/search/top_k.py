"""The documents with the highest dot products for each query, found on the devices."""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.checkpoint.sentence_modules import Matrix
from jaxemb.devices import sharding
from jaxemb.layers.basic import unit_vectors
from jaxemb.layers.dense import einsum

# A device compares so many at once, whatever the size of the corpus.
_DOCUMENTS_PER_DEVICE = 8192
_QUERIES_AT_ONCE = 1024
_NO_LINE = -1


class Document(NamedTuple):
    line: int
    text: str | None
    vector: Float[np.ndarray, " dim"]


class Hit(NamedTuple):
    line: int
    score: float
    text: str | None


def top_k(
    queries: Matrix, documents: Iterable[Document], k: int, by_cosine: bool
) -> list[list[Hit]]:
    """Each query's best `k`, from the best down. Of equal scores, the earlier line wins.

    The documents pass through a block at a time, sharded over this host's devices.
    """
    mesh = sharding.make_mesh(jax.local_devices())
    groups = np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE))
    placed = [jax.device_put(_padded(group, 1)[0], sharding.replicated(mesh)) for group in groups]
    scores = np.empty((len(queries), 0), np.float32)
    lines = np.empty((len(queries), 0), np.int32)
    texts: dict[int, str | None] = {}

    documents = iter(documents)
    while block := list(itertools.islice(documents, _DOCUMENTS_PER_DEVICE * mesh.size)):
        vectors = _padded(np.array([each.vector for each in block], np.float32), mesh.size)
        numbers = _padded(np.array([each.line for each in block], np.int32), mesh.size, _NO_LINE)
        on_devices = jax.device_put((vectors, numbers), sharding.by_rows(mesh))
        found = [_best_on_each_device(group, *on_devices, k, by_cosine) for group in placed]
        new_scores, new_lines = (np.concatenate(parts) for parts in zip(*found, strict=True))

        scores = np.hstack([scores, new_scores[: len(queries)]])
        lines = np.hstack([lines, new_lines[: len(queries)]])
        best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        scores, lines = np.take_along_axis(scores, best, 1), np.take_along_axis(lines, best, 1)

        texts |= {each.line: each.text for each in block}
        texts = {line: texts[line] for line in np.unique(lines).tolist() if line != _NO_LINE}

    rows = (zip(*own, strict=True) for own in zip(lines.tolist(), scores.tolist(), strict=True))
    return [[Hit(line, score, texts[line]) for line, score in row if line in texts] for row in rows]


def _padded(array: np.ndarray, num_devices: int, padding: int = 0) -> np.ndarray:
    """With a first axis for the devices, and a power of two rows on each, so few shapes compile."""
    rows = 1 << ((len(array) - 1) // num_devices).bit_length()
    padded = np.full((num_devices * rows, *array.shape[1:]), padding, array.dtype)
    padded[: len(array)] = array
    return padded.reshape(num_devices, rows, *array.shape[1:])


@functools.partial(sharding.jit, static_argnums=(3, 4))
def _best_on_each_device(
    queries: Float[Array, "queries dim"],
    documents: Float[Array, "devices rows dim"],
    lines: Int[Array, "devices rows"],
    k: int,
    by_cosine: bool,
) -> tuple[Float[Array, "queries found"], Int[Array, "queries found"]]:
    if by_cosine:
        queries, documents = unit_vectors(queries), unit_vectors(documents)

    def on_one_device(documents: Array, lines: Array) -> tuple[Array, Array]:
        scores = jnp.where(lines == _NO_LINE, -jnp.inf, einsum("qd,nd->qn", queries, documents))
        best, indices = jax.lax.top_k(scores, min(k, len(lines)))
        return best, lines[indices]

    scores, lines = jax.vmap(on_one_device, out_axes=1)(documents, lines)
    return scores.reshape(len(queries), -1), lines.reshape(len(queries), -1)
