"""Sending a run's rows to Weights & Biases."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jaxemb.errors import ConfigError, first_line, needs_extra
from jaxemb.training.job_config import JobConfig
from jaxemb.training.run_folder import RunFolder


@contextlib.contextmanager
def tracker(config: JobConfig, run: RunFolder) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function to give each row to. A run that resumes keeps its W&B run."""
    if not config.train.wandb:
        yield lambda row: None
        return
    with needs_extra("wandb"):
        import wandb
    try:
        tracked = wandb.init(
            project=config.train.wandb,
            name=run.root.name,
            id=run.identity(),
            resume="allow",
            config=config.model_dump(mode="json"),
            allow_val_change=True,
            dir=run.local,
        )
    except wandb.Error as error:
        raise ConfigError(f"train.wandb: {first_line(error)}.") from None
    with tracked:
        # W&B's own step cannot decrease, and a resumed run repeats the steps since its checkpoint.
        tracked.define_metric("*", step_metric="step")
        yield tracked.log
