"""Telling what kind of model a name or a path is, and reading or writing it."""

import os
from pathlib import Path
from typing import Literal

from etils import epath

from jaxemb.checkpoint import bilm, hub, huggingface, native
from jaxemb.checkpoint.stored import StoredModel, TaskModel
from jaxemb.errors import ModelError
from jaxemb.formats.storage import is_remote

ModelFormat = Literal["jaxemb", "huggingface", "bilm"]
_WRITERS = {
    "jaxemb": native.write_model,
    "huggingface": huggingface.write_model,
    "bilm": bilm.write_model,
}


def read_model(name: str | os.PathLike[str]) -> StoredModel:
    path = epath.Path(name).expanduser()
    if not os.fspath(name) or not path.exists():
        return huggingface.read_model(hub.fetch(name, weights=True), str(name))
    if native.is_native(path):
        return native.read_model(path)
    if is_remote(path):
        raise ModelError(f"Only jaxemb's own models are read from a bucket. Copy {name} here.")
    if path.is_dir() and (path / huggingface.CONFIG).exists():
        return huggingface.read_model(Path(path), str(name))
    if bilm.is_bilm(Path(path)):
        return bilm.read_model(Path(path))
    if not path.is_dir():
        raise ModelError(f"{name} is a file. Name the model's folder, or the zip of an ELMo model.")
    raise ModelError(
        f"{name} is not a model: it has no model.json (jaxemb), config.json (Hugging Face)"
        " or options.json (ELMo)."
    )


def read_any_model(name: str | os.PathLike[str]) -> StoredModel | TaskModel:
    """As `read_model`, but also a task's baseline."""
    path = epath.Path(name).expanduser()
    return (native.read_baseline(path) if native.is_native(path) else None) or read_model(name)


def write_model(model: StoredModel, path: str | os.PathLike[str], format: ModelFormat) -> None:
    _WRITERS[format](model, os.path.expanduser(path))  # noqa: PTH111  (Path would mangle gs://)
