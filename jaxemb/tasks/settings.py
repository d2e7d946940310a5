"""What a fine-tuning config can say. docs/configuration.md explains each key."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jaxemb.checkpoint.task_spec import TaskKind
from jaxemb.config import Config, override
from jaxemb.formats.records import RecordOptions
from jaxemb.models.base import Dropout
from jaxemb.models.bilstm import BiLSTMConfig
from jaxemb.training.settings import JobConfig, LoopConfig

_METHOD_DEFAULTS = {
    "full": {"optimizer": {"learning_rate": 3e-5, "warmup": 0.1}, "train": {"epochs": 3}},
    "features": {"optimizer": {"learning_rate": 2e-3, "warmup": 0.05}, "train": {"epochs": 10}},
}


class TaskConfig(Config):
    kind: TaskKind = "classification"
    method: Literal["full", "features"] = "full"
    labels: tuple[str, ...] = ()
    metric: Literal[
        "accuracy", "f1", "macro_f1", "matthews", "pearson", "spearman", "exact_match", "auto"
    ] = "auto"
    predicates: bool = False
    crf: bool = False
    no_answer: bool = False
    dropout: Dropout | None = None
    bilstm: BiLSTMConfig = BiLSTMConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        needs = {
            "predicates": ("tagging",),
            "crf": ("tagging",),
            "no_answer": ("question_answering",),
            "labels": ("classification", "tagging"),
        }
        for key, kinds in needs.items():
            if getattr(self, key) and self.kind not in kinds:
                raise ValueError(f"task.{key} is for {' and '.join(kinds)}, not {self.kind}")
        if self.method == "full" and self.bilstm != BiLSTMConfig():
            raise ValueError("task.bilstm needs task.method=features")
        return self


class ExampleConfig(RecordOptions):
    length: int | None = Field(default=None, ge=8, le=65_536)

    @property
    def options(self) -> RecordOptions:
        return RecordOptions(**self.model_dump(include=set(RecordOptions.model_fields)))


class TaskDataConfig(ExampleConfig):
    train: str | tuple[str, ...] | None = None
    eval: str | tuple[str, ...] | None = None
    holdout: float = Field(default=0.1, ge=0, lt=1)
    limit: PositiveInt | None = None


class TaskLoopConfig(LoopConfig):
    epochs: PositiveFloat = 3
    log_every: PositiveInt = 10
    keep_checkpoints: PositiveInt = 1


class FinetuneConfig(JobConfig):
    PRESETS: ClassVar[str] = "tasks"

    init_from: str | None = "google-bert/bert-base-uncased"
    task: TaskConfig = TaskConfig()
    data: TaskDataConfig = TaskDataConfig()
    train: TaskLoopConfig = TaskLoopConfig()

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_method(cls, settings: Any) -> Any:
        task = settings.get("task", {}) if isinstance(settings, dict) else None
        if not isinstance(task, dict):
            return settings
        return override(_METHOD_DEFAULTS.get(str(task.get("method", "full")), {}), settings)

    @model_validator(mode="after")
    def _check(self) -> Self:
        bilstm = self.task.bilstm
        if not self.init_from and self.task.method == "full":
            raise ValueError("with no init_from, a baseline needs task.method=features")
        if not (self.init_from or bilstm.word_width or bilstm.characters or bilstm.vectors):
            raise ValueError("with no init_from, words, characters or vectors, there is no input")
        return self
