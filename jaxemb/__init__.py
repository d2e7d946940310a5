"""Contextual word embeddings in JAX and Flax.

    model = jaxemb.load("google-bert/bert-base-uncased")
    model.embed("We sat on the bank.").vectors

The names in __init__.pyi and in `jaxemb.sklearn` are the public interface.
Each is imported when first used.
"""

import importlib
from typing import Any

import lazy_loader

from jaxemb.devices import cuda_plugin as _cuda_plugin

_cuda_plugin.skip_cuda_checks_without_a_card()
_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("jaxemb")
    return _import_name(name)
