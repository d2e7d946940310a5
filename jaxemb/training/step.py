"""The training step."""

from typing import NamedTuple

import optax

from jaxemb.models.architecture import Params
from jaxemb.training.loss import Carry


class State(NamedTuple):
    """All that changes in a run, but the step's number. Each field is an item of a checkpoint."""

    params: Params
    optimizer: optax.OptState
    rows: dict[str, Carry]
    """What each row of the batch carries from step to step, under "carry"."""
