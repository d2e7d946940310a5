"""The `task` section of a fine-tuning config. A kind of task adds its own keys in a subclass."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, model_validator

from jaxemb.checkpoint import migrations
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.config import Config
from jaxemb.models.architecture import Dropout, Width
from jaxemb.models.heads.bilstm import BiLSTMConfig
from jaxemb.models.heads.window import WindowConfig


class TaskConfig(Config):
    kind: str
    method: Literal["full", "features", "window"] = "full"
    metric: str = "auto"
    dropout: Dropout | None = None
    add_markers: bool = False
    lm_weight: NonNegativeFloat = 0.0
    concat_pooling: bool = False
    head_width: Width | None = None
    bilstm: BiLSTMConfig = BiLSTMConfig()
    window: WindowConfig = WindowConfig()

    @model_validator(mode="before")
    @classmethod
    def _without_unset_keys_of_other_kinds(cls, settings: object) -> object:
        if not isinstance(settings, dict):
            return settings
        return migrations.without_keys_of_other_kinds(settings, set(cls.model_fields))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method != "features" and self.bilstm != BiLSTMConfig():
            raise ValueError("task.bilstm needs task.method=features")
        if self.method != "window" and self.window != WindowConfig():
            raise ValueError("task.window needs task.method=window")
        if self.method != "full" and (self.add_markers or self.lm_weight):
            raise ValueError("task.add_markers and task.lm_weight need task.method=full")
        if self.method != "full" and self.concat_pooling:
            raise ValueError("task.concat_pooling needs task.method=full")
        if self.head_width and not self.concat_pooling:
            raise ValueError("task.head_width needs task.concat_pooling=true")
        return self

    @classmethod
    def stored_in(cls, spec: TaskSpec) -> Self:
        """A kind's own settings, read back from a model. The others are left at their defaults."""
        own = cls.model_fields.keys() - TaskConfig.model_fields.keys()
        stored = {key: value for key, value in spec if key in own} | (spec.model_extra or {})
        return cls.parse({"kind": spec.kind, **stored}, "The model's task")

    def own_settings(self) -> dict[str, object]:
        """The keys that a kind adds. They are stored with the model, in its `TaskSpec`."""
        return {key: value for key, value in self if key not in TaskConfig.model_fields}
