"""What a fine-tuning config can say. docs/reference/configuration.md explains each key."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from jaxemb.checkpoint.loaded import ModelName
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.checkpoint.task_spec import LabelType
from jaxemb.config import OneOf, override
from jaxemb.formats.reading import RecordOptions
from jaxemb.models.heads.window import WindowConfig
from jaxemb.tasks.contrastive.vector_config import VECTOR_CONFIGS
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
_MAX_SEEDS = 1000
# Saving more often than this would take longer than training.
_MIN_STEPS_BETWEEN_CHECKPOINTS = 20
# The usual learning rate is for BERT-base. A narrower model hardly moves under it.
_BASE_WIDTH, _WIDTH_EXPONENT, _MAX_LEARNING_RATE = 768, 1.5, 5e-4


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


def _task_configs() -> dict[str, type[TaskConfig]]:
    return {name: kind.Config for name, kind in KINDS.items()} | VECTOR_CONFIGS


class FinetuneConfig(JobConfig):
    PRESETS: ClassVar[str] = "tasks"

    seeds: int | tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] | None = None
    init_from: ModelName | None = "google-bert/bert-base-uncased"
    task: Annotated[TaskConfig, OneOf("kind", _task_configs)]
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
    def _check_seeds(cls, seeds: int | tuple[int, ...] | None) -> object:
        if isinstance(seeds, tuple) and len(set(seeds)) < len(seeds):
            raise ValueError("a seed is repeated")
        count = len(seeds) if isinstance(seeds, tuple) else seeds
        if count is not None and not 2 <= count <= _MAX_SEEDS:
            raise ValueError(
                f"expected a number of runs from 2 to {_MAX_SEEDS:,}, or a list of their seeds."
                " For a single run, set seed"
            )
        return seeds

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_method(cls, settings: object) -> object:
        if not isinstance(settings, dict) or not isinstance(settings.get("task", {}), dict):
            return settings
        method = settings.get("task", {}).get("method", "full")
        defaults = _METHOD_DEFAULTS.get(str(method), {})
        return override({"task": {"kind": DEFAULT_KIND}, **defaults}, settings)

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        bilstm = self.task.bilstm
        if not (self.init_from or bilstm.word_width or bilstm.characters or bilstm.vectors):
            raise ValueError("with no init_from, words, characters or vectors, there is no input")
        if self.init_from and self.task.window.word_width != WindowConfig().word_width:
            raise ValueError(
                "init_from's vectors have their own width: unset task.window.word_width"
            )
        return self


def resolve_defaults(
    settings: FinetuneConfig,
    asked: FinetuneConfig,
    tuned: StoredModel | None,
    steps_per_epoch: float,
    learning_rate_factor: float = 1,
) -> FinetuneConfig:
    """The settings with a number of steps and a learning rate that suit the data and the model.

    `asked` is the config as it was read, which knows the keys that the user gave. Those stand.
    `tuned` is the language model, unless it is frozen.
    """
    task, train, optimizer = settings.task, settings.train, settings.optimizer
    adapts = not settings.legacy.fixed_finetuning_defaults

    steps = math.ceil(train.epochs * steps_per_epoch)
    if adapts and "epochs" not in asked.given("train"):
        steps = max(steps, min(task.MIN_STEPS, math.ceil(task.MAX_EPOCHS * steps_per_epoch)))
    checkpoint_every = max(math.ceil(steps_per_epoch), _MIN_STEPS_BETWEEN_CHECKPOINTS)
    defaults = {"steps": steps, "checkpoint_every": checkpoint_every}
    unset = {key: value for key, value in defaults.items() if key not in train.model_fields_set}

    # A preset's learning rate stands too, and shows by not being the default.
    is_default = asked.optimizer.learning_rate == FinetuneConfig.read({}).optimizer.learning_rate
    may_scale = adapts and is_default and "learning_rate" not in asked.given("optimizer")
    if may_scale and tuned:
        narrowness = max(_BASE_WIDTH / tuned.config.traits().dim, 1)
        scaled = optimizer.learning_rate * learning_rate_factor * narrowness**_WIDTH_EXPONENT
        rounded = float(f"{min(scaled, _MAX_LEARNING_RATE):.2g}")
        optimizer = optimizer.replace(learning_rate=rounded)
    return settings.replace(train=train.replace(**unset), optimizer=optimizer)
