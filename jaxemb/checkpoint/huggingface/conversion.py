"""Hugging Face folders, read and written through a family's table of names."""

import fnmatch
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple, cast

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.checkpoint.families import Family, family_for, find_family
from jaxemb.checkpoint.families.family import BareTensor
from jaxemb.checkpoint.huggingface import head_tensors
from jaxemb.checkpoint.huggingface.hub import CONFIG
from jaxemb.checkpoint.huggingface.sentence_folder import write_modules
from jaxemb.checkpoint.huggingface.tensors import WEIGHTS, Tensor, open_tensors
from jaxemb.checkpoint.stored import StoredModel, aligned_empty, check_shape
from jaxemb.checkpoint.vocabulary_reading import read_tokenizer
from jaxemb.errors import ModelError
from jaxemb.formats.decoding import read_json
from jaxemb.models.architecture import ModelConfig, Params
from jaxemb.models.registry import param_shapes
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import new_folder, write_files
from jaxemb.text.tokenizers import Tokenizer

_LEAVES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "bias": "bias"}
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}
_TIED_HEADS = ("masked_word", "target_piece")  # ours score through the embeddings
_IGNORED = (
    "*embeddings.position_ids",
    "*embeddings.token_type_ids",
    # The heads of fine-tuned models, which head_tensors.py reads if it knows their task.
    "classifier.*",
    "pre_classifier.*",
    "qa_outputs.*",
    "score.*",
    "sequence_summary.*",
)


class _Link(NamedTuple):
    """One tensor of theirs, and the part of an array of ours that it is."""

    name: str
    path: str
    part: tuple[int | slice | EllipsisType, ...]
    transposed: bool
    shape: tuple[int, ...] = ()
    """Of their tensor."""

    def view(self, array: np.ndarray) -> np.ndarray:
        return array[self.part].T if self.transposed else array[self.part]


def _links(family: Family, config: ModelConfig, shapes: Params, prefix: str) -> Iterator[_Link]:
    for path, leaf in shapes.items():
        part, *modules, leaf_name = path.split("/")
        table = family.weights if part == "model" else family.heads
        theirs = table["/".join(modules)]
        bare = theirs if isinstance(theirs, BareTensor) else None
        if bare:
            names, transposed = [bare.name], bare.transposed
        else:
            joined = (theirs,) if isinstance(theirs, str) else theirs
            names = [f"{name}.{_LEAVES[leaf_name]}" for name in joined]
            transposed = family.transposed and leaf_name == "kernel"
        step = leaf.shape[-1] // len(names)
        for layer in range(leaf.shape[0]) if modules[0] == "layers" else [None]:
            for position, name in enumerate(names):
                if part == "model" or name.startswith("."):
                    name = prefix + name.removeprefix(".")
                columns = slice(position * step, (position + 1) * step)
                index = (..., columns) if layer is None else (layer, ..., columns)
                link = _Link(name.format(layer), path, index, transposed)
                shape = link.view(np.broadcast_to(0, leaf.shape)).shape
                if link.name.removeprefix(prefix) not in family.absent:
                    yield link._replace(shape=bare.shape(shape, config) if bare else shape)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _modern(name: str) -> str:
    module, dot, leaf = name.rpartition(".")
    return module + dot + _OLD_LEAVES.get(leaf, leaf)


def read_model(folder: Path, source: str) -> StoredModel:
    settings = read_json(folder / CONFIG)
    family = find_family(settings, source)
    config = family.read_config(settings, f"{source}: {CONFIG}")
    tokenizer = read_tokenizer(folder, source)
    with open_tensors(folder, source) as tensors:
        params = _read_params(family, config, {_modern(k): v for k, v in tensors.items()}, source)
        task, heads = head_tensors.read_head(family, config, settings, tensors, source)
    params["heads"] |= heads
    for head in _TIED_HEADS if settings.get("tie_word_embeddings") is False else ():
        params["heads"].pop(head, None)
    if len(tokenizer) > (rows := config.traits().vocab_size or 0):
        raise ModelError(
            f"{source}: the tokenizer has {len(tokenizer):,} pieces, but the model has rows for"
            f" {rows:,}. They are not of the same model."
        )
    return StoredModel(config, params, tokenizer, task)


def _read_params(
    family: Family, config: ModelConfig, tensors: dict[str, Tensor], source: str
) -> Params:
    prefix = family.prefix if any(name.startswith(family.prefix) for name in tensors) else ""
    heads = {module.partition("/")[0] for module in family.heads}
    heads -= {"next_piece"} if config.traits().tied_output else set()  # it is then a copy
    ignored = (*_IGNORED, *family.ignored)
    shapes = flatten_dict(param_shapes(config, sorted(heads)), sep="/")
    links = list(_links(family, config, shapes, prefix))
    for head in heads:  # a head may be absent, but only as a whole
        own = [link for link in links if link.path.startswith(f"heads/{head}/")]
        # A task's head may share names with it, so those that are ignored prove nothing.
        telling = [link for link in own if not _matches(link.name, ignored)] or own
        if not any(link.name in tensors for link in telling):
            links = [link for link in links if link not in own]

    for link in links:
        if link.name not in tensors:
            raise ModelError(f"{source}: the weights lack the tensor '{link.name}'.")
        check_shape(source, link.name, tensors[link.name].shape, link.shape)
    for name in sorted(tensors.keys() - {link.name for link in links}):
        if not _matches(name, ignored):
            raise ModelError(
                f"{source}: the weights hold '{name}', which {CONFIG} does not explain."
            )

    # In the file's own order of axes, which takes no transposing copy, and suits a CPU.
    params = {link.path: _empty(shapes[link.path].shape, link.transposed) for link in links}
    # In a model of one layer, a tensor that the first layer lacks has no link at all.
    unlinked = [path for path in shapes if path.startswith("model/") and path not in params]
    params |= {path: aligned_empty(shapes[path].shape) for path in unlinked}
    for path in params if family.absent else ():
        if path.endswith("/scale"):
            params[path].fill(1)
        elif path.endswith("/bias"):
            params[path].fill(0)

    def copy(link: _Link) -> None:
        view = link.view(params[link.path])
        view[...] = tensors[link.name].read().reshape(view.shape)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(copy, links))
    return {"heads": {}, **unflatten_dict(params, sep="/")}


def _empty(shape: tuple[int, ...], transposed: bool) -> np.ndarray:
    if not transposed:
        return aligned_empty(shape)
    return aligned_empty((*shape[:-2], shape[-1], shape[-2])).swapaxes(-1, -2)


def write_model(model: StoredModel, path: Name) -> None:
    config, tokenizer = model.config, cast(Tokenizer, model.vocabulary)
    family, traits = family_for(config), config.traits()
    if not family:
        raise ModelError(
            f"No architecture of transformers matches this model ({traits.name})."
            " Use the jaxemb format, or for ELMo the bilm format."
        )
    heads = {name: head for name, head in model.params["heads"].items() if _has_place(family, name)}
    heads = {} if model.task else heads
    params = flatten_dict({"model": model.params["model"], "heads": heads}, sep="/")
    needed, architecture = next(
        entry for entry in family.architectures.items() if entry[0] <= set(heads)
    )
    tensors = {
        link.name: np.ascontiguousarray(link.view(params[link.path])).reshape(link.shape)
        for link in _links(family, config, params, family.prefix if needed or model.task else "")
    }
    settings = {"architectures": [architecture], **family.write_config(config)}
    settings |= tokenizer.special_token_settings()
    if clash := [key for key, value in family.required.items() if settings[key] != value]:
        raise ModelError(
            f"transformers needs {clash[0]}={family.required[clash[0]]} for {family.model_type},"
            f" and this model's vocabulary has {settings[clash[0]]}. Use the jaxemb format."
        )
    if model.task:
        head, described = head_tensors.write_head(family, config, model.task, model.params["heads"])
        tensors, settings = tensors | head, settings | described
    files = tokenizer.export_files(traits.max_length, has_types=traits.num_types > 1)
    with new_folder(path) as folder:
        write_files(folder, files | {CONFIG: json.dumps(settings, indent=2) + "\n"})
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"}))
        write_modules(model, folder)


def _has_place(family: Family, head: str) -> bool:
    return any(module.partition("/")[0] == head for module in family.heads)
