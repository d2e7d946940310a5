"""What the models' configs have in common."""

from typing import Annotated, Any, Self

from pydantic import Field

from jaxemb.config import Config, read_preset

Params = dict[str, Any]

# Limits well above any published model, so that a damaged config cannot exhaust memory.
Width = Annotated[int, Field(ge=1, le=65_536)]
Depth = Annotated[int, Field(ge=1, le=512)]
TableRows = Annotated[int, Field(ge=1, le=10_000_000)]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class ModelConfig(Config):
    @classmethod
    def preset(cls, name: str) -> Self:
        """The architecture of a preset, such as "bert-base" or "elmo-original"."""
        preset = read_preset(name)
        settings = preset["model"]
        if "vocab_size" in cls.model_fields:
            settings = {"vocab_size": preset["vocabulary"]["size"], **settings}
        return cls.parse(settings, name)
