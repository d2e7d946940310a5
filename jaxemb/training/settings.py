"""The settings of every run, and of pre-training. docs/configuration.md explains each key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxemb.config import Config, override, parse_yaml, preset_names, read_preset
from jaxemb.data.masking import MaskUnit
from jaxemb.data.prepare import CorpusOptions
from jaxemb.data.vocabularies import SubwordAlgorithm
from jaxemb.formats.decoding import read_text
from jaxemb.models.elmo import ElmoConfig
from jaxemb.models.parameters import AnyConfig

ConfigSource = str | Path | Mapping[str, Any]
Overrides = Mapping[str, Any] | None
Share = Annotated[float, Field(gt=0, lt=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=5, le=65_536)]
BatchSize = Annotated[int, Field(ge=1, le=1_048_576)]


class DataConfig(CorpusOptions):
    train: str | tuple[str, ...] | None = None
    eval: str | tuple[str, ...] | None = None
    length: Length = 128

    @property
    def options(self) -> CorpusOptions:
        return CorpusOptions(**self.model_dump(include=set(CorpusOptions.model_fields)))


class VocabularyConfig(Config):
    path: str | None = None
    algorithm: SubwordAlgorithm = "wordpiece"
    size: int = Field(default=30_522, ge=4, le=10_000_000)
    lowercase: bool | None = None
    strip_accents: bool | None = None


class MaskingConfig(Config):
    mask_rate: Share = 0.15
    mask_unit: MaskUnit = "piece"


class MaskedLMConfig(MaskingConfig):
    name: Literal["masked_lm"] = "masked_lm"
    pairs: Literal["next_sentence", "sentence_order", "none"] = "next_sentence"
    span_boundary: bool = False


class ReplacedTokensConfig(MaskingConfig):
    name: Literal["replaced_tokens"] = "replaced_tokens"
    generator_share: float = Field(0.25, gt=0, le=1)
    detection_weight: PositiveFloat = 50.0


class DistillationConfig(MaskingConfig):
    name: Literal["distillation"] = "distillation"
    teacher: str
    temperature: PositiveFloat = 2.0
    teacher_weight: NonNegativeFloat = 5.0
    masked_word_weight: NonNegativeFloat = 2.0
    cosine_weight: NonNegativeFloat = 1.0


class CausalLMConfig(Config):
    name: Literal["causal_lm"] = "causal_lm"


class BiLMConfig(Config):
    name: Literal["bilm"] = "bilm"
    negatives: PositiveInt = 8192


ObjectiveConfig = Annotated[
    MaskedLMConfig | ReplacedTokensConfig | DistillationConfig | CausalLMConfig | BiLMConfig,
    Field(discriminator="name"),
]


class OptimizerConfig(Config):
    name: Literal["adamw", "lamb", "adagrad"] = "adamw"
    learning_rate: PositiveFloat = 1e-4
    schedule: Literal["linear", "constant"] = "linear"
    warmup: NonNegativeFloat = 0.01
    weight_decay: NonNegativeFloat = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: PositiveFloat = 1e-6
    gradient_scale: PositiveFloat = 1.0
    clip_norm: PositiveFloat = 1.0


class PhaseConfig(Config):
    start: Share
    length: Length
    batch_size: BatchSize | None = None


class LoopConfig(Config):
    steps: int = Field(default=1000, ge=1, lt=2**31)
    batch_size: BatchSize = 32
    accumulation: PositiveInt = 1
    sharding: Literal["replicated", "fsdp"] = "replicated"
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: bool = False
    attention: Literal["reference", "fused"] = "reference"
    log_every: PositiveInt = 100
    checkpoint_every: PositiveInt = 1000
    keep_checkpoints: PositiveInt = 3
    profile: bool = False


class TrainConfig(LoopConfig):
    phases: tuple[PhaseConfig, ...] = ()
    eval_every: PositiveInt | None = None
    eval_batches: PositiveInt | None = None


class Phase(NamedTuple):
    """A stretch of the run with one shape of batch."""

    number: int
    first_step: int
    length: int
    batch_size: int


class JobConfig(Config):
    """What the step and the loop read, whether they pre-train or fine-tune."""

    PRESETS: ClassVar[str] = ""

    seed: int = Field(0, ge=0, lt=2**32)
    init_from: str | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    train: LoopConfig = LoopConfig()

    @classmethod
    def read(cls, config: ConfigSource, overrides: Overrides = None) -> Self:
        """From a preset's name, a YAML file, or a mapping with the content of one."""
        if isinstance(config, Mapping):
            source, settings = "The config", dict(config)
            if "preset" in settings:
                settings = override(read_preset(settings.pop("preset"), cls.PRESETS), settings)
        else:
            source, path = str(config), Path(config).expanduser()
            if source not in preset_names(cls.PRESETS) and path.exists():
                settings = parse_yaml(read_text(path), source, cls.PRESETS)
            else:
                settings = read_preset(source, cls.PRESETS)
        return cls.parse(override(settings, overrides or {}), source)


class RunConfig(JobConfig):
    model: AnyConfig
    vocabulary: VocabularyConfig = VocabularyConfig()
    objective: ObjectiveConfig
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()

    @model_validator(mode="before")
    @classmethod
    def _default_kinds(cls, settings: Any) -> Any:
        if not isinstance(settings, dict) or isinstance(settings.get("model"), Config):
            return settings
        settings = override({"model": {"kind": "encoder"}}, settings)
        is_elmo = isinstance(settings["model"], dict) and settings["model"]["kind"] == "elmo"
        return override({"objective": {"name": "bilm" if is_elmo else "masked_lm"}}, settings)

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_elmo = isinstance(self.model, ElmoConfig)
        if is_elmo != isinstance(self.objective, BiLMConfig):
            raise ValueError(
                f"the objective '{self.objective.name}' cannot train an {self.model.kind} model"
            )
        if is_elmo and self.train.phases:
            raise ValueError("train.phases is for encoders: ELMo's rows carry state between steps")
        starts = [phase.start for phase in self.train.phases]
        if starts != sorted(set(starts)):
            raise ValueError("train.phases must be in the order of their starts")
        return self

    @property
    def phases(self) -> list[Phase]:
        train = self.train
        later = [
            Phase(number, round(p.start * train.steps), p.length, p.batch_size or train.batch_size)
            for number, p in enumerate(train.phases, 1)
        ]
        return [Phase(0, 0, self.data.length, train.batch_size), *later]

    def phase_at(self, step: int) -> Phase:
        """The phase of the update that starts from `step` finished ones."""
        return [phase for phase in self.phases if phase.first_step <= step][-1]
