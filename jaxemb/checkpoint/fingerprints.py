"""Hashes that change whenever any part of a model does."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxemb.models.architecture import Params

_BLOCK_BYTES = 1 << 23


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_params(params: Params) -> str:
    """Of every value, name and shape, however the arrays lie in memory."""
    arrays = [np.atleast_1d(leaf) for leaf in jax.tree.leaves(params)]
    # A transposed array is copied to be hashed, so it is taken a block at a time.
    blocks = [
        block
        for array in arrays
        for block in np.array_split(array, array.nbytes // _BLOCK_BYTES + 1)
    ]
    with ThreadPoolExecutor(4) as pool:
        hashes = list(pool.map(_hash_block, blocks))
    return hash_json([jax.tree.map(np.shape, params), hashes])


def _hash_block(block: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(block).ravel().view(np.uint8).data).hexdigest()
