"""How a model's computation is laid out for a device. No choice here changes the mathematics.

Like sharding, it is decided outside the models: whoever traces a program says what it is for.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar

import flax.linen as nn
import jax

Recomputed = Literal["nothing", "between products", "layers"]
"""What the backward pass computes again, and so need not keep. The fastest is first."""

MOST_UNROLLED = 32  # layers. The time to compile grows with each

M = TypeVar("M", bound=type[nn.Module])


class Arrangement(NamedTuple):
    platform: str
    recomputed: Recomputed = "between products"

    def unrolled(self, num_layers: int) -> int:
        """How many layers one turn of a scan runs.

        A scan copies all that a layer keeps into a stack, and each layer's weights out of one.
        So where nothing is recomputed, the layers are compiled one after another instead.
        """
        return num_layers if self.recomputed == "nothing" and num_layers <= MOST_UNROLLED else 1


_CURRENT = contextvars.ContextVar[Arrangement | None]("arrangement", default=None)


def arrangement() -> Arrangement:
    return _CURRENT.get() or Arrangement(jax.default_backend())


@contextlib.contextmanager
def arranged(chosen: Arrangement) -> Iterator[None]:
    """For the programs that are traced meanwhile."""
    token = _CURRENT.set(chosen)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def recomputing(layer: M, remat: bool, static_argument: int) -> M:
    """A layer for a scan, which keeps what the arrangement says. With `remat`, only its input."""
    recomputed = "layers" if remat else arrangement().recomputed
    if recomputed == "nothing":
        return layer
    products = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    kept = products if recomputed == "between products" else None
    return nn.remat(layer, prevent_cse=False, static_argnums=(static_argument,), policy=kept)
