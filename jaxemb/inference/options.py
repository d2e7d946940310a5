"""What a user asks of `embed` and `embed_sentences`. No JAX, so mistakes are reported at once."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from jaxemb.errors import InputError, check_choice

Input = str | Sequence[str]
"""A text: a string, or a list of words."""
Layers = int | Sequence[int] | Literal["all"]
Combine = Literal["mean", "sum", "concat"]
Pooling = Literal["mean", "first", "last", "max"]
Unit = Literal["word", "piece", "sentence"]
Attention = Literal["reference", "fused"]


@dataclass(frozen=True)
class EmbedOptions:
    layers: Layers = -1
    combine: Combine | None = None
    pooling: Pooling = "mean"
    unit: Unit = "word"

    def __post_init__(self) -> None:
        if self.combine is not None:
            check_choice("combine", self.combine, get_args(Combine))
        check_choice("pooling", self.pooling, get_args(Pooling))
        check_choice("unit", self.unit, get_args(Unit))

    @property
    def is_one_layer(self) -> bool:
        return not hasattr(self.layers, "__iter__")

    def layer_numbers(self, count: int) -> list[int]:
        """The layers asked for, numbered from 0, in a model that has `count`."""
        if isinstance(self.layers, str) and self.layers == "all":
            return list(range(count))
        try:
            given = [self.layers] if self.is_one_layer else self.layers
            numbers = list(map(operator.index, given))  # type: ignore[arg-type]
        except TypeError:
            numbers = []
        if not numbers:
            raise InputError(
                f'layers must be a number, a list of them or "all", not {self.layers!r}.'
            )
        for number in numbers:
            if not -count <= number < count:
                raise InputError(
                    f"There is no layer {number}: this model has 0 (the input layer) to"
                    f" {count - 1}, and -1 is the last."
                )
        return [number % count for number in numbers]


class SentenceUnit(EmbedOptions):
    """The unit "sentence" with nothing else chosen, so a sentence model gives its own vector."""


def embed_options(
    layers: Layers | None = None,
    layer: int | None = None,
    combine: Combine | None = None,
    pooling: Pooling | None = None,
    unit: Unit = "word",
) -> EmbedOptions:
    """From a user's arguments, of which None are those not given."""
    if layers is not None and layer is not None:
        raise InputError("Give layer or layers, not both.")
    layers = layer if layers is None else layers
    if unit == "sentence" and layers is None and pooling is None:
        return SentenceUnit(combine=combine, unit=unit)
    layers = -1 if layers is None else layers
    return EmbedOptions(layers, combine, "mean" if pooling is None else pooling, unit)


@dataclass(frozen=True)
class SentenceOptions:
    """None leaves a choice to the model's folder."""

    normalize: bool | None = None
    prompt: str | None = None

    def __post_init__(self) -> None:
        if self.normalize not in (None, True, False):
            raise InputError(f"normalize must be True, False or None, not {self.normalize!r:.80}.")
        if not isinstance(self.prompt, str | None):
            raise InputError(f"prompt must be a string or None, not {self.prompt!r:.80}.")


Options = EmbedOptions | SentenceOptions
