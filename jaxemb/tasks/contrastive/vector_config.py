"""The `task` section for training vectors. docs/reference/configuration.md explains each key."""

from typing import ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxemb.checkpoint.sentence_modules import Role
from jaxemb.tasks.task_config import TaskConfig

_FOR_HEADS = ("method", "add_markers", "lm_weight", "concat_pooling")


class VectorConfig(TaskConfig):
    # With no new head to learn, fewer steps will do, and many epochs only overfit.
    MIN_STEPS: ClassVar[int] = 50
    MAX_EPOCHS: ClassVar[int] = 10

    @model_validator(mode="after")
    def _check_has_no_head(self) -> Self:
        for key in _FOR_HEADS:
            if getattr(self, key) != TaskConfig.model_fields[key].default:
                raise ValueError(f"task.{key} is for a task with a head, and {self.kind} has none")
        return self


class SentenceConfig(VectorConfig):
    temperature: PositiveFloat = 0.05
    matryoshka: tuple[PositiveInt, ...] = ()


class ContrastiveConfig(SentenceConfig):
    prompts: dict[Role, str] = Field(default_factory=dict)


class MirrorConfig(SentenceConfig):
    masked_characters: NonNegativeInt = 5


class WicConfig(VectorConfig):
    margin: float = Field(default=0.5, gt=0, le=2)


VECTOR_CONFIGS: dict[str, type[TaskConfig]] = {
    "contrastive": ContrastiveConfig,
    "mirror": MirrorConfig,
    "wic": WicConfig,
}
