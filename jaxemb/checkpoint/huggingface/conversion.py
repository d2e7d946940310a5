"""Hugging Face folders, read and written through a family's table of names."""

import fnmatch
import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, cast

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.checkpoint.families import Family, family_for, find_family
from jaxemb.checkpoint.huggingface import head_tensors
from jaxemb.checkpoint.huggingface.destination import Destination
from jaxemb.checkpoint.huggingface.family import Settings
from jaxemb.checkpoint.huggingface.hub import CONFIG
from jaxemb.checkpoint.huggingface.links import Link, make_links
from jaxemb.checkpoint.huggingface.sentence_folder import write_modules
from jaxemb.checkpoint.huggingface.tensors import WEIGHTS, Tensor, open_tensors
from jaxemb.checkpoint.stored import StoredModel, check_tensors
from jaxemb.checkpoint.vocabulary_reading import read_tokenizer
from jaxemb.errors import ModelError
from jaxemb.formats.decoding import read_json
from jaxemb.models.architecture import Params
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.registry import param_shapes
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import new_folder, write_files
from jaxemb.text.tokenizers import Tokenizer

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


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _modern(name: str) -> str:
    """The first BERT files call a norm's weight and bias "gamma" and "beta"."""
    module, dot, leaf = name.rpartition(".")
    return module + dot + _OLD_LEAVES.get(leaf, leaf)


class Description(NamedTuple):
    """What config.json says, which is enough to know what the weights take."""

    family: Family
    config: ModelConfig
    settings: Settings

    @property
    def file_dtype(self) -> str:
        return str(self.settings.get("dtype") or self.settings.get("torch_dtype") or "float32")

    def shapes(self) -> Params:
        """Our arrays by path, with those of every head that the file may have."""
        heads = self.family.head_names
        if self.config.traits().tied_output:
            heads -= {"next_piece"}  # which is then a copy of the embeddings
        return _shapes(self.config, tuple(sorted(heads)))


@functools.lru_cache(1)
def _shapes(config: ModelConfig, heads: tuple[str, ...]) -> Params:
    """A model from the hub needs these twice, and finding them traces all of it."""
    return flatten_dict(param_shapes(config, heads), sep="/")


def read_description(path: Path | epath.Path, source: str) -> Description:
    settings = read_json(path)
    family = find_family(settings, source)
    return Description(family, family.read_config(settings, f"{source}: {CONFIG}"), settings)


def read_model(folder: Path, source: str, destination: Destination) -> StoredModel:
    description = read_description(folder / CONFIG, source)
    tokenizer = read_tokenizer(folder, source)
    tensors = open_tensors(folder, source)
    family, config, settings = description = _untied_if_different(description, tensors)
    renamed = {_modern(name): tensor for name, tensor in tensors.items()}
    params = _read_params(description, renamed, source, destination)
    task, heads = head_tensors.read_head(family, config, settings, tensors, tokenizer, source)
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


def _untied_if_different(description: Description, tensors: dict[str, Tensor]) -> Description:
    """As in transformers, an output table that differs from the embeddings overrules the config."""
    family, config, _ = description
    output = tensors.get(f"{family.heads.get('next_piece')}.weight")
    name = f"{family.weights['embeddings/pieces']}.weight"
    table = tensors.get(family.prefix + name) or tensors.get(name)
    if not (output and table and config.traits().tied_output):
        return description
    if np.array_equal(output.read(), table.read()):
        return description
    return description._replace(config=config.replace(tied_output=False))


def _without_absent_heads(
    links: list[Link], heads: Iterable[str], tensors: dict[str, Tensor], ignored: Iterable[str]
) -> list[Link]:
    """A file may lack a pre-training head, but only as a whole."""
    for head in heads:
        own = [link for link in links if link.path.startswith(f"heads/{head}/")]
        # A task's head may share names with it, so the ignored names do not show that it is there.
        distinctive = [link for link in own if not _matches(link.name, ignored)] or own
        if not any(link.name in tensors for link in distinctive):
            links = [link for link in links if link not in own]
    return links


def _read_params(
    description: Description, tensors: dict[str, Tensor], source: str, destination: Destination
) -> Params:
    family, config, _ = description
    prefixes = [family.prefix, *(head.prefix for head in family.task_heads.values())]
    used = (each for each in prefixes if each and any(name.startswith(each) for name in tensors))
    ignored = (*_IGNORED, *family.ignored)
    shapes = description.shapes()
    links = list(make_links(family, config, shapes, prefix=next(used, "")))
    links = _without_absent_heads(links, family.head_names, tensors, ignored)

    needed = {link.name: link.shape for link in links}
    kept = (name for name in tensors if name in needed or not _matches(name, ignored))
    check_tensors(source, {name: tensors[name] for name in kept}, needed)

    # In a model of one layer, an array whose tensor the first layer lacks has no link.
    linked = {link.path for link in links}
    shapes = {
        path: leaf for path, leaf in shapes.items() if path in linked or path.startswith("model/")
    }
    params = destination.read(shapes, links, tensors, source)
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
    params = flatten_dict(jax.device_get({"model": model.params["model"], "heads": heads}), sep="/")
    has_tied_output = traits.tied_output and "next_piece" in exported
    available = heads.keys() | ({"next_piece"} if has_tied_output else set())
    class_heads = next(needed for needed in family.architectures if needed <= available)
    prefix = family.prefix if class_heads else ""
    if model.task:
        prefix = head_tensors.prefix_under(family, model.task)
    tensors = {
        link.name: np.ascontiguousarray(link.view(params[link.path])).reshape(link.shape)
        for link in make_links(family, config, params, prefix)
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
        if head_tensors.ends_with_padding(config, model.task, tokenizer, settings):
            settings["pad_token_id"] = None  # transformers then reads the last token, as we do.
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    settings["dtype"] = next(iter(tensors.values())).dtype.name
    files = tokenizer.export_files(traits.max_length, has_types=traits.num_types > 1)
    with new_folder(path) as folder:
        write_files(folder, files | {CONFIG: json.dumps(settings, indent=2) + "\n"})
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"}))
        write_modules(model, folder)
