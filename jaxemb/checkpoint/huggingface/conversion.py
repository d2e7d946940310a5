"""Hugging Face folders, read and written through a family's table of names."""

import fnmatch
import itertools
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
from jaxemb.checkpoint.stored import StoredModel, aligned_empty, check_tensors
from jaxemb.checkpoint.vocabulary_reading import read_tokenizer
from jaxemb.errors import ModelError
from jaxemb.formats.decoding import read_json
from jaxemb.models.architecture import Params
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.registry import param_shapes
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import new_folder, write_files
from jaxemb.text.tokenizers import Tokenizer

_LEAVES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "bias": "bias"}
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}
_TIED_HEADS = ("masked_word", "target_piece")  # Ours share their weights with the embeddings.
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
    """A link for each of their tensors. `shapes` has our arrays, or just their shapes, by path."""
    for path, leaf in shapes.items():
        section, *modules, leaf_name = path.split("/")
        table = family.weights if section == "model" else family.heads
        theirs = table["/".join(modules)]
        if isinstance(theirs, BareTensor):
            names = [theirs.name]
            transposed = theirs.transposed
        else:
            their_modules = [theirs] if isinstance(theirs, str) else theirs
            names = [f"{module}.{_LEAVES[leaf_name]}" for module in their_modules]
            transposed = family.transposed and leaf_name == "kernel"
        # Our layers are stacked on the first axis. Query, key and value share the last one.
        layers = range(leaf.shape[0]) if modules[0] == "layers" else [None]
        width = leaf.shape[-1] // len(names)
        for layer, (position, name) in itertools.product(layers, enumerate(names)):
            if name.format(layer) in family.absent:
                continue
            if section == "model" or name.startswith("."):
                name = prefix + name.removeprefix(".")
            columns = slice(position * width, (position + 1) * width)
            index = (..., columns) if layer is None else (layer, ..., columns)
            link = _Link(name.format(layer), path, index, transposed)
            shape = link.view(np.broadcast_to(0, leaf.shape)).shape
            if isinstance(theirs, BareTensor):
                shape = theirs.shape(shape, config)
            yield link._replace(shape=shape)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _modern(name: str) -> str:
    """The first BERT files call a norm's weight and bias "gamma" and "beta"."""
    module, dot, leaf = name.rpartition(".")
    return module + dot + _OLD_LEAVES.get(leaf, leaf)


def read_model(folder: Path, source: str) -> StoredModel:
    settings = read_json(folder / CONFIG)
    family = find_family(settings, source)
    config = family.read_config(settings, f"{source}: {CONFIG}")
    tokenizer = read_tokenizer(folder, source)
    tensors = open_tensors(folder, source)
    renamed = {_modern(name): tensor for name, tensor in tensors.items()}
    params = _read_params(family, config, renamed, source)
    task, heads = head_tensors.read_head(family, config, settings, tensors, source)
    params["heads"] |= heads
    if settings.get("tie_word_embeddings") is False:
        for head in _TIED_HEADS:
            params["heads"].pop(head, None)
    rows = config.traits().vocab_size or 0
    if len(tokenizer) > rows:
        raise ModelError(
            f"{source}: the tokenizer has {len(tokenizer):,} pieces, but the model has rows for"
            f" {rows:,}. They are not of the same model."
        )
    return StoredModel(config, params, tokenizer, task)


def _without_absent_heads(
    links: list[_Link], heads: Iterable[str], tensors: dict[str, Tensor], ignored: Iterable[str]
) -> list[_Link]:
    """A file may lack a pre-training head, but only as a whole."""
    for head in heads:
        own = [link for link in links if link.path.startswith(f"heads/{head}/")]
        # A task's head may share names with it, so the ignored names do not show that it is there.
        distinctive = [link for link in own if not _matches(link.name, ignored)] or own
        if not any(link.name in tensors for link in distinctive):
            links = [link for link in links if link not in own]
    return links


def _allocate(family: Family, links: list[_Link], shapes: Params) -> dict[str, np.ndarray]:
    """Our arrays, with their axes in the file's order, which needs no copy and suits a CPU."""
    # In a model of one layer, an array whose tensor the first layer lacks has no link.
    is_transposed = {path: False for path in shapes if path.startswith("model/")}
    is_transposed |= {link.path: link.transposed for link in links}
    params = {}
    for path, transposed in is_transposed.items():
        shape = shapes[path].shape
        if transposed:
            params[path] = aligned_empty((*shape[:-2], shape[-1], shape[-2])).swapaxes(-1, -2)
        else:
            params[path] = aligned_empty(shape)
        if family.absent and path.endswith(("/scale", "/bias")):  # No tensor fills an absent norm.
            params[path].fill(1 if path.endswith("/scale") else 0)
    return params


def _read_params(
    family: Family, config: ModelConfig, tensors: dict[str, Tensor], source: str
) -> Params:
    prefix = family.prefix if any(name.startswith(family.prefix) for name in tensors) else ""
    heads = family.head_names
    if config.traits().tied_output:
        heads -= {"next_piece"}  # which is then a copy of the embeddings
    ignored = (*_IGNORED, *family.ignored)
    shapes = flatten_dict(param_shapes(config, sorted(heads)), sep="/")
    links = list(_links(family, config, shapes, prefix))
    links = _without_absent_heads(links, heads, tensors, ignored)

    needed = {link.name: link.shape for link in links}
    kept = (name for name in tensors if name in needed or not _matches(name, ignored))
    check_tensors(source, {name: tensors[name] for name in kept}, needed)
    params = _allocate(family, links, shapes)

    def copy(link: _Link) -> None:
        view = link.view(params[link.path])
        view[...] = tensors[link.name].read().reshape(view.shape)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(copy, links))
    return {"heads": {}, **unflatten_dict(params, sep="/")}


def write_model(model: StoredModel, path: Name) -> None:
    config = model.config
    traits = config.traits()
    family = family_for(config)
    if not family:
        raise ModelError(
            f"No architecture of transformers matches this model ({traits.name})."
            " Use the jaxemb format, or for ELMo the bilm format."
        )
    tokenizer = cast(Tokenizer, model.vocabulary)
    exported = set() if model.task else family.head_names
    heads = {name: head for name, head in model.params["heads"].items() if name in exported}
    params = flatten_dict({"model": model.params["model"], "heads": heads}, sep="/")
    class_heads = next(needed for needed in family.architectures if needed <= heads.keys())
    prefix = family.prefix if class_heads or model.task else ""
    tensors = {
        link.name: np.ascontiguousarray(link.view(params[link.path])).reshape(link.shape)
        for link in _links(family, config, params, prefix)
    }
    settings = {"architectures": [family.architectures[class_heads]], **family.write_config(config)}
    settings |= tokenizer.special_token_settings()
    for key, value in family.required.items():
        if settings[key] != value:
            raise ModelError(
                f"transformers needs {key}={value} for {family.model_type}, and this model's"
                f" vocabulary has {settings[key]}. Use the jaxemb format."
            )
    if model.task:
        head, described = head_tensors.write_head(family, config, model.task, model.params["heads"])
        tensors |= head
        settings |= described
    files = tokenizer.export_files(traits.max_length, has_types=traits.num_types > 1)
    with new_folder(path) as folder:
        write_files(folder, files | {CONFIG: json.dumps(settings, indent=2) + "\n"})
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"}))
        write_modules(model, folder)
