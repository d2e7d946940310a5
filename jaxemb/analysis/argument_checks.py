"""Checks of the arguments that several analyses take."""

import numpy as np

from jaxemb.errors import InputError


def check_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise InputError(f"{name} must be a whole number from 1, not {number!r}.")


def check_one_layer(layer: int) -> None:
    if not isinstance(layer, int | np.integer):
        raise InputError(f"layer must be the number of one layer, not {layer!r}.")
