"""The named tensors in a Hugging Face folder."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import safetensors

from jaxemb.checkpoint.hub import WEIGHTS
from jaxemb.errors import ModelError, first_line


class Tensor(NamedTuple):
    """Its shape is known before it is read."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


@contextlib.contextmanager
def open_tensors(folder: Path, source: str) -> Iterator[dict[str, Tensor]]:
    path = folder / WEIGHTS
    if not path.exists():
        raise ModelError(f"{source} has no {WEIGHTS}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            yield {
                name: Tensor(tuple(part.get_shape()), lambda name=name: file.get_tensor(name))
                for name, part in slices.items()
            }
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"{path} is damaged or cut short ({first_line(error)}). Delete it and fetch it again."
        ) from None
