"""What pre-training needs from an objective."""

import abc

import jax

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.data.corpus import Corpus
from jaxemb.data.sampling import Batch, Rows
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.training.loss import Loss, Outcome, Score


class Objective(Loss):
    """A way to pre-train: a loss, and its batches from a corpus."""

    carries_state = False
    """Whether a row goes on from the same row of the step before."""

    def head_start(self, vocabulary: Vocabulary) -> StoredModel | None:
        """A better start than random values, for a run that has no `init_from`."""
        return None

    @abc.abstractmethod
    def batch(self, corpus: Corpus, rows: Rows, length: int) -> Batch: ...

    @abc.abstractmethod
    def blank_batch(self, batch_size: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes of a batch, for compiling without a corpus."""

    @abc.abstractmethod
    def count_rows(self, corpus: Corpus, length: int) -> float:
        """How many rows make one pass over a corpus."""

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """An evaluation's report, from the means of the losses and the metrics."""
        loss = sum(weight * means[name] for name, weight in self.loss_weights.items())
        return {"loss": loss, **means}


def outcome_of(scores: dict[str, tuple[Score, Score]]) -> Outcome:
    """From what `classify` gave for each term of the loss."""
    return Outcome(
        {f"{name}_loss": loss for name, (loss, _) in scores.items()},
        {f"{name}_accuracy": accuracy for name, (_, accuracy) in scores.items()},
    )
