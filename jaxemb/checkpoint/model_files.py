"""Telling what kind of model a name or a path is, and reading or writing it."""

import contextlib
import dataclasses
import functools
import os
from typing import Literal

from etils import epath

from jaxemb.checkpoint import elmo_hdf5, loaded, native
from jaxemb.checkpoint.huggingface import conversion, hub
from jaxemb.checkpoint.huggingface.destination import FOR_TRAINING, Destination
from jaxemb.checkpoint.huggingface.sentence_folder import (
    Find,
    read_modules,
    with_library_token_types,
)
from jaxemb.checkpoint.sentence_modules import STEPS_HEAD, SentenceModules
from jaxemb.checkpoint.stored import StoredModel, TaskModel
from jaxemb.errors import ModelError
from jaxemb.models.model_config import ModelConfig
from jaxemb.storage.paths import Name, locate, on_this_machine
from jaxemb.storage.writing import check_uploaded

ModelFormat = Literal["jaxemb", "huggingface", "bilm"]
_WRITERS = {
    "jaxemb": native.write_model,
    "huggingface": conversion.write_model,
    "bilm": elmo_hdf5.write_model,
}


def read_model(name: Name, destination: Destination = FOR_TRAINING) -> StoredModel:
    if in_memory := loaded.find(name):
        return in_memory if destination.compute_dtype else in_memory.in_float32()
    path = locate(name)
    if not os.fspath(name) or not path.exists():
        return _from_hub(name, destination)
    check_uploaded(path)
    if native.is_native(path):
        return _with_modules(native.read_model(path), native.root_of(path))
    if path.is_dir() and (path / conversion.CONFIG).exists():
        with on_this_machine(path) as folder:
            model = conversion.read_model(folder, str(name), destination)
        return _with_modules(with_library_token_types(model, _finder(path)), path)
    if elmo_hdf5.is_bilm(path):
        with on_this_machine(path) as copy:
            return elmo_hdf5.read_model(copy)
    if not path.is_dir():
        raise ModelError(f"{name} is a file. Name the model's folder, or the zip of an ELMo model.")
    raise ModelError(
        f"{name} is not a model: it has no model.json (jaxemb), config.json (Hugging Face)"
        " or options.json (ELMo)."
    )


def is_vector_file(source: object) -> bool:
    """Whether this names a file of word vectors. The only model that is one file is ELMo's zip."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = locate(source)
    return path.exists() and not path.is_dir() and not elmo_hdf5.is_bilm(path)


def read_config(name: Name) -> tuple[ModelConfig, str]:
    """A model's config and the dtype of its files. A Hugging Face model's weights are not read."""
    path = locate(name)
    if not path.exists() and not loaded.find(name):
        found = conversion.read_description(hub.fetch_config(name), str(name))
    elif not native.is_native(path) and (path / conversion.CONFIG).exists():
        found = conversion.read_description(path / conversion.CONFIG, str(name))
    else:
        return read_model(name).config, "float32"
    return found.config, found.file_dtype


def _from_hub(name: Name, destination: Destination) -> StoredModel:
    described = conversion.read_description(hub.fetch_config(name), str(name))
    destination.check_fits(described.shapes(), described.file_dtype, str(name))
    folder = hub.fetch(name, weights=True)
    model = conversion.read_model(folder, str(name), destination)
    find = hub.file_getter(str(name), folder)
    traits = model.config.traits()
    # Without the hub there are no sentence vectors anyway, and a cached model must still open.
    with contextlib.suppress(ModelError):
        model = with_library_token_types(model, find)
    modules = functools.cache(lambda: read_modules(find, traits, str(name)))
    return dataclasses.replace(model, sentence_modules=modules)


def _finder(folder: epath.Path) -> Find:
    return lambda file: folder / file if (folder / file).exists() else None


def _with_modules(model: StoredModel, folder: epath.Path) -> StoredModel:
    """A run's files have the dense steps that it began with, its checkpoints the trained ones."""
    modules = read_modules(_finder(folder), model.config.traits(), str(folder))
    heads = dict(model.params["heads"])
    trained = heads.pop(STEPS_HEAD, None)
    if trained and isinstance(modules, SentenceModules):
        modules = modules.with_step_params(trained)
    params = model.params | {"heads": heads}
    return dataclasses.replace(model, params=params, sentence_modules=lambda: modules)


def read_any_model(name: Name) -> StoredModel | TaskModel:
    """Like `read_model`, but this also reads a baseline: a task model with no language model."""
    path = locate(name)
    baseline = native.read_baseline(path) if native.is_native(path) else None
    return baseline or read_model(name)


def write_model(model: StoredModel, path: Name, format: ModelFormat) -> None:
    _WRITERS[format](model, path)
