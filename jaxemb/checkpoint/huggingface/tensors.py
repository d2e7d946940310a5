"""The named tensors in a Hugging Face folder, whichever files hold them."""

import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jaxemb.errors import ModelError, first_line
from jaxemb.formats.decoding import read_json

WEIGHTS = "model.safetensors"
WEIGHT_FILES = (
    WEIGHTS,
    f"{WEIGHTS}.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "flax_model.msgpack",
    "flax_model.msgpack.index.json",
)


class Tensor(NamedTuple):
    """A tensor in a file, whose shape is known before it is read."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    dtype: str = "float32"
    """One that holds it exactly: "bfloat16", "float16", or else this."""


def shard_names(path: Path) -> list[str]:
    """The files that one of `WEIGHT_FILES` stands for: itself, or those that it is the index of."""
    if path.suffix != ".json":
        return [path.name]
    listed = read_json(path).get("weight_map")
    names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise ModelError(f"{path} must list files of its own folder under 'weight_map'.")
    return names


def open_tensors(folder: Path, source: str) -> dict[str, Tensor]:
    """A file stays open for as long as any of its tensors is referred to."""
    first = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if not first:
        raise ModelError(f"{source} has no {WEIGHTS}, pytorch_model.bin or flax_model.msgpack.")
    readers = {".msgpack": _flax, ".bin": _pytorch}
    tensors: dict[str, Tensor] = {}
    for path in (folder / name for name in shard_names(first)):
        if not path.exists():
            raise ModelError(f"{source} lacks {path.name}, one shard of its weights.")
        tensors |= readers.get(path.suffix, _safetensors)(path)
    return tensors


def _damaged(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"{path} is damaged or cut short ({first_line(error)}). Delete it and fetch it again."
    )


def _safetensors(path: Path) -> dict[str, Tensor]:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

    try:
        # A mapped file would count as a second copy in memory until it is closed.
        file = safetensors.safe_open(path, "numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from None
    tensors = {}
    for name in file.keys():  # noqa: SIM118  (it is no mapping)
        header = file.get_slice(name)
        dtype = {"BF16": "bfloat16", "F16": "float16"}.get(header.get_dtype(), "float32")
        read = functools.partial(file.get_tensor, name)
        tensors[name] = Tensor(tuple(header.get_shape()), read, dtype)
    return tensors


def _flax(path: Path) -> dict[str, Tensor]:
    """Renamed as in PyTorch: each is a "weight" or a "bias", and kernels are transposed."""
    from flax import serialization, traverse_util

    tensors = {}
    try:
        stored = traverse_util.flatten_dict(serialization.msgpack_restore(path.read_bytes()))
        for (*modules, leaf), array in stored.items():
            name = "weight" if leaf in ("kernel", "embedding", "scale") else leaf
            array = array.T if leaf == "kernel" else array
            tensors[".".join([*modules, name])] = Tensor(array.shape, array.view)
    except Exception as error:  # damage surfaces as almost any type
        raise _damaged(path, error) from None
    return tensors


def _pytorch(path: Path) -> dict[str, Tensor]:
    """A pickle can run code, so only PyTorch's loader for bare weights may open it."""
    try:
        import torch
    except ImportError:
        raise ModelError(
            f"{path} is in PyTorch's format. To read it, install jaxemb's 'pytorch' extra."
        ) from None
    if torch.__version__ < "2.6":  # it compares as a version
        raise ModelError(f"Reading {path} safely needs PyTorch 2.6 or later.")

    def read(tensor: Any) -> np.ndarray:
        return tensor.detach().float().numpy()

    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        return {
            name: Tensor(tuple(t.shape), functools.partial(read, t)) for name, t in stored.items()
        }
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} holds more than weights, or is damaged. It was not run."
        ) from None
    except Exception as error:  # damage surfaces as almost any type
        raise _damaged(path, error) from None
