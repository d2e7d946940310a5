"""The arguments that several analyses take: numbers, and corpora of files, tables or texts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxemb.errors import InputError
from jaxemb.formats.inputs import Data, find_inputs

Corpora = Data | Mapping[Any, Data]
"""One corpus, or several to compare, each under its name."""


def check_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise InputError(f"{name} must be a whole number from 1, not {number!r}.")


def check_one_layer(layer: int) -> None:
    if not isinstance(layer, int | np.integer):
        raise InputError(f"layer must be the number of one layer, not {layer!r}.")


def find_corpus(corpus: Data) -> list[str]:
    """Its sources. A lone string names a file, and the strings of a list are texts."""
    return find_inputs(corpus, "files" if isinstance(corpus, str) else "texts")


def find_corpora(corpora: Corpora) -> dict[Any, list[str]]:
    """The sources of each by its name, which for a lone corpus is None."""
    if not isinstance(corpora, Mapping):
        return {None: find_corpus(corpora)}
    if not corpora or None in corpora:
        raise InputError("To compare corpora, give each a name: {'old': 'a.txt', 'new': 'b.txt'}.")
    return {name: find_corpus(corpus) for name, corpus in corpora.items()}
