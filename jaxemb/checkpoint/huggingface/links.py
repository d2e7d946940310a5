"""Which part of which of our arrays each tensor of a Hugging Face folder is."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxemb.checkpoint.huggingface.family import BareTensor, Family
from jaxemb.models.architecture import Params
from jaxemb.models.model_config import ModelConfig

_LEAVES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "bias": "bias"}


class Link(NamedTuple):
    """Our layers are stacked on an array's first axis. Query, key and value share its last one."""

    name: str
    """Of their tensor."""
    path: str
    """Of our array."""
    layer: int | None
    columns: slice
    transposed: bool
    shape: tuple[int, ...] = ()
    """Of their tensor."""

    def view(self, array: np.ndarray) -> np.ndarray:
        part = (array if self.layer is None else array[self.layer])[..., self.columns]
        return part.T if self.transposed else part

    def shape_in(self, array_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.view(np.broadcast_to(0, array_shape)).shape


def make_links(family: Family, config: ModelConfig, shapes: Params, prefix: str) -> Iterator[Link]:
    """A link for each of their tensors. `shapes` has our arrays, or just their shapes, by path."""
    for path, leaf in shapes.items():
        section, *modules, leaf_name = path.split("/")
        module = "/".join(modules)
        theirs = (family.weights if section == "model" else family.heads)[module]
        if isinstance(theirs, BareTensor):
            names = [theirs.name]
            transposed = theirs.transposed
        else:
            their_modules = [theirs] if isinstance(theirs, str) else theirs
            names = [f"{their_module}.{_LEAVES[leaf_name]}" for their_module in their_modules]
            transposed = family.transposed and leaf_name == "kernel"
        widths = family.widths(config).get(module, [leaf.shape[-1] // len(names)] * len(names))
        bounds = itertools.pairwise([0, *itertools.accumulate(widths)])
        parts = zip(names, itertools.starmap(slice, bounds), strict=True)
        layers = range(leaf.shape[0]) if modules[0] == "layers" else [None]
        for layer, (name, columns) in itertools.product(layers, parts):
            if name.format(layer) in family.absent:
                continue
            if section == "model" or name.startswith("."):
                name = prefix + name.removeprefix(".")
            link = Link(name.format(layer), path, layer, columns, transposed)
            shape = link.shape_in(leaf.shape)
            if isinstance(theirs, BareTensor):
                shape = theirs.shape(shape, config)
            yield link._replace(shape=shape)
