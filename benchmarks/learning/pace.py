"""The CPU-seconds of whole runs, from steps that take turns, so that a machine's drift cancels.

python -m benchmarks.learning.pace FOLDER adamw recipe
"""

import os
import sys
import time
from pathlib import Path

from benchmarks.harness import take_step
from benchmarks.learning.measure import make_trainer
from benchmarks.learning.recipes import RECIPES

TURNS = 60


def step_seconds(recipe, corpus):
    """Yields an equal share of the run's time, from each of some evenly spaced steps."""
    import jax

    trainer = make_trainer(RECIPES[recipe])
    feed, state, steps = trainer.feed([corpus], {}), trainer.init(), trainer.config.train.steps

    def take(step):
        batch, _ = feed.batch(step)
        return jax.block_until_ready(take_step(trainer, state, batch, step))[0]

    for phase in trainer.config.phases:  # This compiles each shape of batch.
        state = take(phase.first_step)
    for turn in range(TURNS):
        started = time.process_time()
        state = take(steps * turn // TURNS)
        yield (time.process_time() - started) * steps / TURNS


def main(folder, *recipes):
    os.sched_setaffinity(0, {0})
    from jaxemb.pretraining.corpus.token_shards import Corpus

    corpus = Corpus(Path(folder, "train"))
    turns = list(zip(*(step_seconds(recipe, corpus) for recipe in recipes), strict=True))
    for recipe, shares in zip(recipes, zip(*turns, strict=True), strict=True):
        print(f"{recipe}: {sum(shares):.0f} CPU-seconds")


if __name__ == "__main__":
    main(*sys.argv[1:])
