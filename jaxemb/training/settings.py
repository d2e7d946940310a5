"""The settings of every run, and of pre-training. docs/configuration.md explains each key."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from jaxemb.config import Config, override, parse_yaml, preset_names, read_preset, with_preset
from jaxemb.data.lines import CorpusOptions
from jaxemb.data.masking import MaskUnit
from jaxemb.data.vocabularies import SubwordAlgorithm
from jaxemb.formats.decoding import read_text
from jaxemb.models.elmo import ElmoConfig
from jaxemb.models.parameters import AnyConfig
from jaxemb.storage.paths import Name, locate

ConfigSource = Name | Mapping[str, Any]
Overrides = Mapping[str, Any] | None
Share = Annotated[float, Field(gt=0, lt=1)]
Factor = Annotated[float, Field(gt=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=5, le=65_536)]
Steps = Annotated[float, Field(ge=0, lt=2**31)]  # below 1, a share of the run's steps
Names = str | tuple[str, ...]
SetName = Annotated[str, Field(pattern=r"^[\w-]+$")]
BatchSize = Annotated[int, Field(ge=1, le=1_048_576)]


def in_steps(amount: float, steps: int) -> int:
    return round(amount * steps if amount < 1 else amount)


class DataConfig(CorpusOptions):
    train: Names | None = None
    weights: tuple[PositiveFloat, ...] | None = None
    eval: Names | dict[SetName, Names] | None = None
    length: Length = 128

    @model_validator(mode="after")
    def _check(self) -> Self:
        count = len(self.train) if isinstance(self.train, tuple) else 1
        if self.weights and len(self.weights) != count:
            raise ValueError(f"there are {len(self.weights)} weights for the {count} in data.train")
        return self

    @property
    def options(self) -> CorpusOptions:
        return CorpusOptions(**self.model_dump(include=set(CorpusOptions.model_fields)))


class VocabularyConfig(Config):
    path: str | None = None
    algorithm: SubwordAlgorithm = "wordpiece"
    size: int = Field(default=30_522, ge=4, le=10_000_000)
    lowercase: bool | None = None
    strip_accents: bool | None = None
    sample: float = Field(default=1.0, gt=0, le=1)
    add: Names | None = None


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
    schedule: Literal["linear", "constant", "cosine", "wsd"] = "linear"
    warmup: Steps = 0.01
    decay: Steps = 0.1
    final_share: float = Field(default=0.0, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: PositiveFloat = 1e-6
    gradient_scale: PositiveFloat = 1.0
    clip_norm: PositiveFloat | None = 1.0


class PhaseConfig(Config):
    start: Annotated[Steps, Field(gt=0)]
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
    keep_every: PositiveInt | None = None
    divergence: Factor | None = None
    profile: bool = False
    wandb: str | None = None


class TrainConfig(LoopConfig):
    phases: tuple[PhaseConfig, ...] = ()
    eval_every: PositiveInt | None = None
    eval_batches: PositiveInt | None = None
    divergence: Factor | None = 1.5
    rewind: dict[NonNegativeInt, Annotated[int, Field(ge=0, lt=2**31)]] = Field(
        default_factory=dict
    )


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
    _own: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def read(cls, config: ConfigSource, overrides: Overrides = None) -> Self:
        """From a preset's name, a YAML file, or a mapping with the content of one."""
        if isinstance(config, Mapping):
            source, own = "The config", config
        elif (source := str(config)) not in preset_names(cls.PRESETS) and locate(config).exists():
            own = parse_yaml(read_text(config), source)
        else:
            read_preset(source, cls.PRESETS)  # which says what is wrong with the name
            own = {"preset": source}
        own = override(override({}, own), overrides or {})
        settings = cls.parse(with_preset(own, cls.PRESETS), source)
        settings._own = own
        return settings

    def given(self, section: str) -> set[str]:
        """The keys of a section that the user set, as against those of a preset."""
        return set(self._own.get(section) or ())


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
        steps = self.train.steps
        starts = [p.start * steps if p.start < 1 else p.start for p in self.train.phases]
        if starts != sorted(set(starts)):
            raise ValueError("train.phases must be in the order of their starts")
        return self

    @property
    def phases(self) -> list[Phase]:
        train = self.train
        later = [
            Phase(
                number, in_steps(p.start, train.steps), p.length, p.batch_size or train.batch_size
            )
            for number, p in enumerate(train.phases, 1)
        ]
        return [Phase(0, 0, self.data.length, train.batch_size), *later]

    def phase_at(self, step: int) -> Phase:
        """The phase of the update that starts from `step` finished ones."""
        return [phase for phase in self.phases if phase.first_step <= step][-1]

    def steps_in_phases(self, steps: int) -> list[tuple[Phase, int]]:
        """How many of a run's first `steps` each phase takes."""
        starts = [min(phase.first_step, steps) for phase in self.phases]
        lengths = [end - start for start, end in itertools.pairwise([*starts, steps])]
        return list(zip(self.phases, lengths, strict=True))
