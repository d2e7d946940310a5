"""Models small enough to train in a test."""

from pathlib import Path

import jax
import numpy as np

from jaxemb.config import override

ROOT = Path(__file__).parent.parent
SAMPLE = str(ROOT / "configs" / "sample.txt")

_MODELS = {
    "bert": {
        "preset": "bert-tiny",
        "model": {"width": 32, "mlp_width": 64, "num_positions": 48},
        "vocabulary": {"size": 300},
        "data": {"length": 32},
    },
    "elmo": {
        "preset": "elmo-tiny",
        "model": {"width": 16, "cell_width": 64, "filters": [[1, 8], [3, 16]]},
        "vocabulary": {"size": 200},
        "objective": {"negatives": 32},
        "data": {"length": 8},
    },
}
NO_DROPOUT = {
    "bert": {"model.dropout": 0, "model.attention_dropout": 0},
    "elmo": {"model.dropout": 0},
}


def tiny_config(kind):
    train = {"steps": 12, "batch_size": 8, "log_every": 1, "checkpoint_every": 4}
    return override(_MODELS[kind], {"data.train": SAMPLE, "train": train})


def losses(rows):
    return [row["loss"] for row in rows if "loss" in row]


def assert_trees_close(found, expected, atol):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=0), found, expected)
