"""Scoring a language model on held-out text."""

import math

import jax
import numpy as np
from jax.sharding import Mesh

from jaxemb.devices import sharding
from jaxemb.models.architecture import Params
from jaxemb.pretraining.corpus.prepared import Corpus
from jaxemb.pretraining.data.sampling import Rows
from jaxemb.pretraining.objectives.objective import Objective
from jaxemb.progress import Progress
from jaxemb.training.loss import Batch, Carry, Score
from jaxemb.training.rematerialization import execution_on


class Evaluator:
    """One pass over a corpus, always with the same masks. Rows past its end weigh nothing."""

    def __init__(self, objective: Objective, mesh: Mesh, batch_size: int, length: int):
        self._objective = objective.with_execution(execution_on(mesh))
        self._mesh = mesh
        self._batch_size, self._length = batch_size, length
        rows = sharding.by_rows(mesh)
        self._init_carry = sharding.jit(
            lambda: objective.init_carry(batch_size), out_shardings=rows
        )
        self._step = sharding.jit(self._score, out_shardings=(sharding.replicated(mesh), rows))

    def _score(self, params: Params, carry: Carry, batch: Batch) -> tuple[dict[str, Score], Carry]:
        outcome = self._objective(params, carry, batch, None)
        return outcome.losses | outcome.metrics, outcome.carry

    def __call__(
        self,
        params: Params,
        corpus: Corpus,
        max_batches: int | None = None,
        show_progress: bool = False,
    ) -> dict[str, float]:
        row_count = self._objective.count_evaluation_rows(corpus, self._length)
        count = math.ceil(row_count / self._batch_size)
        count = min(count, max_batches or count)
        within = sharding.local_rows(self._mesh, self._batch_size)
        carry = self._init_carry()
        sums: dict[str, np.ndarray] = {}
        with Progress("Evaluating", count, show=show_progress) as progress:
            for step in range(count):
                rows = Rows((0,), step, self._batch_size, within, training=False)
                batch = self._objective.batch(corpus, rows, self._length)
                scores, carry = self._step(params, carry, sharding.place_rows(self._mesh, batch))
                for name, score in jax.device_get(scores).items():
                    sums[name] = sums.get(name, 0) + np.array(score, np.float64)
                progress.advance()
        means = {name: float(total / max(weight, 1)) for name, (total, weight) in sums.items()}
        return self._objective.summarize(means)
