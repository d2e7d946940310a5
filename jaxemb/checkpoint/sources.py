"""Telling what kind of model a name or a path is, and reading or writing it."""

import os
from typing import Literal

from jaxemb.checkpoint import bilm, hub, huggingface, native
from jaxemb.checkpoint.stored import StoredModel, TaskModel
from jaxemb.errors import ModelError
from jaxemb.storage.paths import Name, locate, on_this_machine
from jaxemb.storage.writing import check_uploaded

ModelFormat = Literal["jaxemb", "huggingface", "bilm"]
_WRITERS = {
    "jaxemb": native.write_model,
    "huggingface": huggingface.write_model,
    "bilm": bilm.write_model,
}


def read_model(name: Name) -> StoredModel:
    path = locate(name)
    if not os.fspath(name) or not path.exists():
        return huggingface.read_model(hub.fetch(name, weights=True), str(name))
    check_uploaded(path)
    if native.is_native(path):
        return native.read_model(path)
    if path.is_dir() and (path / huggingface.CONFIG).exists():
        with on_this_machine(path) as folder:
            return huggingface.read_model(folder, str(name))
    if bilm.is_bilm(path):
        with on_this_machine(path) as copy:
            return bilm.read_model(copy)
    if not path.is_dir():
        raise ModelError(f"{name} is a file. Name the model's folder, or the zip of an ELMo model.")
    raise ModelError(
        f"{name} is not a model: it has no model.json (jaxemb), config.json (Hugging Face)"
        " or options.json (ELMo)."
    )


def read_any_model(name: Name) -> StoredModel | TaskModel:
    """As `read_model`, but also a task's baseline."""
    path = locate(name)
    return (native.read_baseline(path) if native.is_native(path) else None) or read_model(name)


def write_model(model: StoredModel, path: Name, format: ModelFormat) -> None:
    _WRITERS[format](model, path)
