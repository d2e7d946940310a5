"""The training step with what pre-training adds: phases, and batches from a corpus."""

import functools
from typing import Any

from jax.sharding import Mesh

from jaxemb import sharding
from jaxemb.data.corpus import Corpus
from jaxemb.data.sampling import Batch, Rows
from jaxemb.errors import ConfigError
from jaxemb.training.evaluation import Evaluator
from jaxemb.training.loop import Feed
from jaxemb.training.objectives import make_objective
from jaxemb.training.objectives.base import Objective
from jaxemb.training.settings import Phase, RunConfig
from jaxemb.training.step import Trainer


class Pretrainer(Trainer):
    config: RunConfig
    objective: Objective

    def __init__(self, config: RunConfig, vocab_size: int, mesh: Mesh):
        parts = mesh.size * config.train.accumulation
        for phase in config.phases:
            if phase.batch_size % parts:
                raise ConfigError(
                    f"A batch of {phase.batch_size} does not split over {mesh.size} device(s) and"
                    f" {config.train.accumulation} accumulation step(s)."
                    f" Make train.batch_size a multiple of {parts}."
                )
        super().__init__(config, make_objective(config, vocab_size, mesh), mesh)

    def trace_phase(self, phase: Phase) -> Any:
        return self.trace(self.objective.blank_batch(phase.batch_size, phase.length))

    def feed(self, train: Corpus, eval: Corpus | None = None) -> Feed:
        config, loop, evaluate = self.config, self.config.train, None
        if eval:
            batch_size = loop.batch_size // loop.accumulation
            evaluator = Evaluator(self.objective, self.mesh, eval, batch_size, config.data.length)
            evaluate = functools.partial(evaluator, max_batches=loop.eval_batches)

        def batch(step: int) -> tuple[Batch, int]:
            number, first_step, length, size = config.phase_at(step)
            within = sharding.local_rows(self.mesh, size)
            rows = Rows((config.seed, number), step - first_step, size, within)
            return self.objective.batch(train, rows, length), length

        description = f"a vocabulary of {len(train.vocabulary):,}, {train.size:,} tokens of text"
        return Feed(batch, description, evaluate, loop.eval_every or loop.checkpoint_every)
