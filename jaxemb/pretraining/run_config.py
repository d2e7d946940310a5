"""The settings of pre-training. docs/reference/configuration.md explains each key."""

import itertools
from typing import Annotated, Any, NamedTuple, Self

from jax.sharding import Mesh
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxemb.checkpoint.loaded import ModelName
from jaxemb.config import Config, override
from jaxemb.errors import ConfigError
from jaxemb.formats.reading import RecordOptions
from jaxemb.models.attention_choice import module_for_devices
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.registry import ARCHITECTURES, DEFAULT_KIND, AnyConfig, kind_of
from jaxemb.models.transformer.encoder_config import EncoderConfig
from jaxemb.pretraining.corpus.raw_text import CorpusOptions
from jaxemb.pretraining.corpus.translations import PairOptions
from jaxemb.pretraining.corpus.vocabulary_training import SubwordAlgorithm
from jaxemb.pretraining.objectives import OBJECTIVES, AnyObjective
from jaxemb.pretraining.objectives.causal_start import CausalStart
from jaxemb.pretraining.objectives.masked_lm import MaskedLMConfig
from jaxemb.pretraining.objectives.objective import Objective, Setup
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.training.job_config import BatchSize, Factor, JobConfig, LoopConfig, Names, Sources
from jaxemb.training.optimizers import Steps, in_steps

Length = Annotated[int, Field(ge=5, le=65_536)]
BatchCount = Annotated[int, Field(ge=0, lt=2**31)]
SetName = Annotated[str, Field(pattern=r"^[\w-]+$")]


class DataConfig(CorpusOptions):
    train: Sources | None = None
    weights: tuple[PositiveFloat, ...] | None = None
    eval: Sources | dict[SetName, Sources] | None = None
    length: Length = 128
    pair_column: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        count = len(self.train) if isinstance(self.train, tuple) else 1
        if self.weights and len(self.weights) != count:
            raise ValueError(f"there are {len(self.weights)} weights for the {count} in data.train")
        return self


class VocabularyConfig(Config):
    path: ModelName | None = None
    algorithm: SubwordAlgorithm = "wordpiece"
    size: int = Field(default=30_522, ge=4, le=10_000_000)
    lowercase: bool | None = None
    strip_accents: bool | None = None
    min_count: PositiveInt = 1
    sample: float = Field(default=1.0, gt=0, le=1)
    add: Names | None = None


class PhaseConfig(Config):
    start: Annotated[Steps, Field(gt=0)]
    length: Length
    batch_size: BatchSize | None = None


class TrainConfig(LoopConfig):
    epochs: PositiveFloat | None = None
    phases: tuple[PhaseConfig, ...] = ()
    eval_every: PositiveInt | None = None
    eval_batches: PositiveInt | None = None
    divergence: Factor | None = 1.5
    rewind: dict[NonNegativeInt, BatchCount] = Field(default_factory=dict)


class TaggerProbeConfig(RecordOptions):
    train: Sources
    eval: Sources
    limit: PositiveInt = 3000


class ProbesConfig(Config):
    pos: TaggerProbeConfig | None = None
    similarity: Sources | None = None


class Phase(NamedTuple):
    """A span of steps with one shape of batch."""

    number: int
    """Phases of the same number read on through the same order of rows."""
    first_step: int
    length: int
    batch_size: int
    is_causal: bool = False
    """Whether this is the `causal_start` of a masked objective."""


class RunConfig(JobConfig):
    model: AnyConfig
    vocabulary: VocabularyConfig = VocabularyConfig()
    objective: AnyObjective
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    probes: ProbesConfig = ProbesConfig()

    @model_validator(mode="before")
    @classmethod
    def _default_kinds(cls, settings: object) -> object:
        if not isinstance(settings, dict) or not isinstance(settings.get("model", {}), dict):
            return settings
        model = {"kind": DEFAULT_KIND, **settings.get("model", {})}
        usual = ARCHITECTURES.get(str(model["kind"]), ARCHITECTURES[DEFAULT_KIND]).objective
        return override({"objective": {"name": usual}}, {**settings, "model": model})

    @model_validator(mode="after")
    def _check(self) -> Self:
        objective = OBJECTIVES[self.objective.name]
        kind = kind_of(self.model)
        if not objective.can_train(self.model):
            name = self.objective.name
            raise ValueError(f"the objective '{name}' cannot train a model of the kind {kind}")
        if self.data.pair_column and not objective.reads_pairs:
            raise ValueError("data.pair_column is for translation, and this model reads plain text")
        if objective.carries_state and self.train.phases:
            raise ValueError("train.phases is not for a model whose rows carry state between steps")
        if self.train.epochs and self.train.phases:
            raise ValueError("with train.phases, give train.steps and not train.epochs")
        steps = self.train.steps
        starts = [p.start * steps if p.start < 1 else p.start for p in self.train.phases]
        if starts != sorted(set(starts)):
            raise ValueError("train.phases must be in the order of their starts")
        return self

    @classmethod
    def _completed(cls, layer: dict[str, Any]) -> dict[str, Any]:
        """`train.epochs` decides the steps, so a layer that gives only the steps unsets it."""
        if isinstance(layer.get("model"), dict):
            layer = layer | {"model": EncoderConfig.with_short_keys(layer["model"])}
        train = layer.get("train")
        has_steps = isinstance(train, dict) and "steps" in train
        return override({"train": {"epochs": None}}, layer) if has_steps else layer

    @property
    def reading(self) -> CorpusOptions:
        options = self.data.model_dump(include=set(CorpusOptions.model_fields))
        if OBJECTIVES[self.objective.name].reads_pairs:
            del options["split_sentences"]
            return PairOptions(**options, pair_column=self.data.pair_column)
        return CorpusOptions(**options)

    @property
    def phases(self) -> list[Phase]:
        train = self.train
        phases = [Phase(0, 0, self.data.length, train.batch_size)]
        for number, phase in enumerate(train.phases, 1):
            start = in_steps(phase.start, train.steps)
            phases.append(Phase(number, start, phase.length, phase.batch_size or train.batch_size))
        first, *later = phases
        if not self.causal_steps:
            return phases
        return [
            first._replace(is_causal=True),
            first._replace(first_step=self.causal_steps),
            *later,
        ]

    @property
    def causal_steps(self) -> int:
        """A model from `init_from` has learnt to look both ways, and must not unlearn it."""
        if self.init_from or not isinstance(self.objective, MaskedLMConfig):
            return 0
        return in_steps(self.objective.causal_start, self.train.steps)

    def check_causal_start(self) -> None:
        train = self.train
        end = in_steps(train.phases[0].start, train.steps) if train.phases else train.steps
        if self.causal_steps and self.causal_steps >= end:
            raise ConfigError(
                f"objective.causal_start is {self.causal_steps:,} steps, which leaves none of the"
                f" first {end:,} for masking. Give fewer, or a share of the run, such as 0.3."
            )

    def phase_at(self, step: int) -> Phase:
        """The phase of the update that starts from `step` finished ones."""
        return [phase for phase in self.phases if phase.first_step <= step][-1]

    def steps_in_phases(self, steps: int) -> list[tuple[Phase, int]]:
        """How many of a run's first `steps` each phase takes."""
        starts = [min(phase.first_step, steps) for phase in self.phases]
        lengths = [end - start for start, end in itertools.pairwise([*starts, steps])]
        return list(zip(self.phases, lengths, strict=True))

    def other_effects(self, before: Self, step: int) -> list[str]:
        old = before.phase_at(min(step, before.train.steps - 1))
        new = self.phase_at(step)
        if old.length == new.length:
            return []
        return [f"The rows' length moves from {old.length} to {new.length}."]

    def rewind_settings(self, step: int, batches: int = 0) -> list[str]:
        # A skip holds only within its own phase, and replaces any earlier one at the same step.
        at = max(step, self.phase_at(step + batches - 1).first_step) if batches else step
        return [f"train.rewind.{at}={step + batches - at + self.train.rewind.get(at, 0)}"]


def make_objective(config: RunConfig, vocab_size: int, mesh: Mesh) -> Objective:
    lengths = [phase.length for phase in config.phases]
    limit = config.model.traits().max_length
    if max(lengths) > limit:
        raise ConfigError(
            f"Rows of {max(lengths)} pieces (data.length or train.phases) are longer than the"
            f" {limit} that the model has positions for (model.num_positions)."
        )
    return OBJECTIVES[config.objective.name](
        config.objective, _setup(config, config.model, vocab_size, mesh)
    )


def make_causal_start(config: RunConfig, vocab_size: int, mesh: Mesh) -> Objective:
    assert isinstance(config.objective, MaskedLMConfig)
    causal = config.model.replace(causal=True)
    return CausalStart(config.objective, _setup(config, causal, vocab_size, mesh))


def _setup(config: RunConfig, model: ModelConfig, vocab_size: int, mesh: Mesh) -> Setup:
    train = config.train
    lengths = [phase.length for phase in config.phases]
    module = module_for_devices(
        model, train.dtype, train.attention, mesh, training=True, lengths=lengths
    )
    return Setup(module, vocab_size, max(lengths), config.legacy.overlapping_rows)


def count_predicted(vocabulary: Vocabulary | None) -> int:
    """How many entries a model chooses among: for translation, those of the target language."""
    return len(vocabulary.target or vocabulary) if vocabulary else 1
