"""What the job of fine-tuning needs from whatever it trains: a task's head, or vectors."""

import abc

from jaxemb.models.architecture import Params
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.training.loop import Feed
from jaxemb.training.run_folder import RunFolder
from jaxemb.training.trainer import Trainer


class Tuning(abc.ABC):
    """Its examples are read once, and serve the run of each seed in turn."""

    has_held_out: bool

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A hash of the examples, which must not change while a run lasts."""

    @abc.abstractmethod
    def set_up(
        self, settings: FinetuneConfig, asked: FinetuneConfig, resumed: RunFolder | None
    ) -> tuple[Trainer, Feed]:
        """Open the model, from `init_from` or from a run. `asked` is the config as it was read."""

    @abc.abstractmethod
    def describe_in(self, run: RunFolder) -> None:
        """Write all that a new run's model has besides its checkpoints. Every host calls this."""

    @abc.abstractmethod
    def pretrained_params(self) -> Params:
        """Those of a new run's parameters that are not random."""

    def remarks(self, run: RunFolder) -> list[str]:
        """What to tell the user of a finished run, besides its score."""
        return []
