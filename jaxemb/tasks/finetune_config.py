"""What a fine-tuning config can say. docs/reference/configuration.md explains each key."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from jaxemb.checkpoint.loaded import ModelName
from jaxemb.checkpoint.task_spec import LabelType
from jaxemb.config import OneOf, override
from jaxemb.formats.reading import RecordOptions
from jaxemb.models.heads.window import WindowConfig
from jaxemb.tasks.kinds import DEFAULT_KIND, KINDS
from jaxemb.tasks.task_config import TaskConfig
from jaxemb.training.job_config import JobConfig, LoopConfig, Sources

_METHOD_DEFAULTS: dict[str, dict[str, object]] = {
    "full": {"optimizer": {"learning_rate": 3e-5, "warmup": 0.1}, "train": {"epochs": 3}},
    "features": {"optimizer": {"learning_rate": 2e-3, "warmup": 0.05}, "train": {"epochs": 10}},
    "window": {
        "init_from": None,
        "optimizer": {"learning_rate": 4e-3, "warmup": 0.05},
        "train": {"epochs": 3},
    },
}
_MOST_SEEDS = 1000


class ExampleConfig(RecordOptions):
    length: int | None = Field(default=None, ge=8, le=65_536)
    label_type: LabelType | None = None

    @property
    def options(self) -> RecordOptions:
        return RecordOptions(**self.model_dump(include=set(RecordOptions.model_fields)))


class TaskDataConfig(ExampleConfig):
    train: Sources | None = None
    eval: Sources | None = None
    holdout: float = Field(default=0.1, ge=0, lt=1)
    limit: PositiveInt | None = None


class TaskLoopConfig(LoopConfig):
    epochs: PositiveFloat = 3
    log_every: PositiveInt = 10
    keep_checkpoints: PositiveInt = 1


class FinetuneConfig(JobConfig):
    PRESETS: ClassVar[str] = "tasks"

    seeds: int | tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] | None = None
    init_from: ModelName | None = "google-bert/bert-base-uncased"
    task: Annotated[TaskConfig, OneOf("kind", lambda: {n: k.Config for n, k in KINDS.items()})]
    data: TaskDataConfig = TaskDataConfig()
    train: TaskLoopConfig = TaskLoopConfig()

    @property
    def all_seeds(self) -> Sequence[int]:
        """A number of seeds counts up from `seed`."""
        if isinstance(self.seeds, int):
            return [(self.seed + number) % 2**32 for number in range(self.seeds)]
        return self.seeds or ()

    @field_validator("seeds")
    @classmethod
    def _several(cls, seeds: int | tuple[int, ...] | None) -> object:
        if isinstance(seeds, tuple) and len(set(seeds)) < len(seeds):
            raise ValueError("a seed is repeated")
        count = len(seeds) if isinstance(seeds, tuple) else seeds
        if count is not None and not 2 <= count <= _MOST_SEEDS:
            raise ValueError(
                f"expected a number of runs from 2 to {_MOST_SEEDS:,}, or a list of their seeds."
                " For a single run, set seed"
            )
        return seeds

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_method(cls, settings: object) -> object:
        if not isinstance(settings, dict) or not isinstance(task := settings.get("task", {}), dict):
            return settings
        defaults = _METHOD_DEFAULTS.get(str(task.get("method", "full")), {})
        return override({"task": {"kind": DEFAULT_KIND}, **defaults}, settings)

    @model_validator(mode="after")
    def _check(self) -> Self:
        bilstm = self.task.bilstm
        if not (self.init_from or bilstm.word_width or bilstm.characters or bilstm.vectors):
            raise ValueError("with no init_from, words, characters or vectors, there is no input")
        if self.init_from and self.task.window.word_width != WindowConfig().word_width:
            raise ValueError(
                "init_from's vectors have their own width: unset task.window.word_width"
            )
        return self
