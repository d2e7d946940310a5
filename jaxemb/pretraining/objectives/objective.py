"""What pre-training needs from an objective."""

import abc
import copy
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import numpy as np

from jaxemb.batching.sampling import Rows
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.config import Config
from jaxemb.models.architecture import ModelModule, Params
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.registry import architecture_of, init_params, kind_of
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.training.loss import B, Execution, Loss, Outcome, Score

RowShapes = dict[str, tuple[int, ...]]
# Any other array of a batch is int32.
_DTYPES = {
    "weights": "float32",
    "shares": "float32",
    "batch_centres": "float32",
    "characters": "int16",
}


class ObjectiveConfig(Config):
    name: str
    """The objective's key in `OBJECTIVES`."""

    def vocabularies(self) -> dict[str, str]:
        """By key, the other models whose vocabulary the run must share."""
        return {}


class Setup(NamedTuple):
    """What an objective is given to train."""

    module: ModelModule
    vocab_size: int
    """How many entries are predicted. The model's embedding table may have more rows."""
    longest_row: int
    overlapping_rows: bool = False
    """Whether to draw rows as a run of format 1 or 2 does. See `Legacy`."""


class Objective(Loss[B]):
    """A way to pre-train: a loss, and its batches from a corpus."""

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    kinds: ClassVar[tuple[str, ...] | None] = None
    """The only architectures that it can train, if it needs more than their `layers_at`."""
    needed_heads: ClassVar[tuple[str, ...]] = ()
    main_term: ClassVar[str | None] = None
    """The term of the loss whose accuracy and perplexity an evaluation reports."""
    usual_length: ClassVar[int] = 128
    carries_state = False
    """Whether a row continues the same row of the step before."""
    reads_pairs: ClassVar[bool] = False
    """Whether its corpus is of sentences and their translations."""
    fixed: tuple[str, ...] = ()
    """The paths of parameters that are saved with the rest, but never updated."""

    def __init__(self, config: ObjectiveConfig, setup: Setup):
        self.config = config
        self.module = setup.module
        self.model: ModelConfig = setup.module.config
        self.dtype = setup.module.dtype
        self.traits = self.model.traits()
        self.heads = list(architecture_of(self.model).heads)
        self.vocab_size = setup.vocab_size
        self.overlapping_rows = setup.overlapping_rows

    def with_execution(self, execution: Execution) -> Self:
        other = copy.copy(self)
        other.module = execution.applied_to(self.module)
        return other

    @classmethod
    def can_train(cls, model: ModelConfig) -> bool:
        has_heads = all(head in architecture_of(model).heads for head in cls.needed_heads)
        return has_heads and (cls.kinds is None or kind_of(model) in cls.kinds)

    def init(self, key: jax.Array) -> Params:
        return init_params(self.model, self.heads, self.vocab_size, key)

    def initial_model(self, vocabulary: Vocabulary) -> StoredModel | None:
        """A better start than random values, for a run that has no `init_from`."""
        return None

    def with_given_values(self, params: Params, vocabulary: Vocabulary) -> Params:
        """A new run's parameters, with any that the objective's settings supply."""
        return params

    def with_corpus_statistics(self, params: Params, corpora: Sequence[Corpus]) -> Params:
        """Random parameters, with any that can be read off the training text."""
        return params

    @abc.abstractmethod
    def batch(self, corpus: Corpus, rows: Rows, length: int) -> B: ...

    @abc.abstractmethod
    def row_shapes(self, length: int) -> RowShapes:
        """The shape of each array of a batch, without its first axis."""

    def blank_batch(self, batch_size: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        """A batch's shapes and types, for compiling without a corpus."""
        return {
            name: jax.ShapeDtypeStruct((batch_size, *shape), _DTYPES.get(name, "int32"))
            for name, shape in self.row_shapes(length).items()
        }

    @abc.abstractmethod
    def count_rows(self, corpus: Corpus, length: int) -> float:
        """How many rows make one pass over a corpus."""

    def count_evaluation_rows(self, corpus: Corpus, length: int) -> float:
        return self.count_rows(corpus, length)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """An evaluation's report, from the means of the losses and the metrics."""
        loss = sum(weight * means[name] for name, weight in self.loss_weights.items())
        report = {"loss": loss, **means}
        if self.main_term:
            report["accuracy"] = means[f"{self.main_term}_accuracy"]
            report["perplexity"] = float(np.exp(means[f"{self.main_term}_loss"]))
        return report


def outcome_of(scores: dict[str, tuple[Score, Score]]) -> Outcome:
    """Name the loss and the accuracy that `classify` gave for each term."""
    return Outcome(
        {f"{name}_loss": loss for name, (loss, _) in scores.items()},
        {f"{name}_accuracy": accuracy for name, (_, accuracy) in scores.items()},
    )
