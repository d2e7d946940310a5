"""How much a recipe learns from its compute: held-out masked loss, against CPU-seconds and tokens.

    python -m benchmarks.learning.measure FOLDER RECIPE... [--set KEY=VALUE...] [--seeds 0 1]

A recipe is a name in recipes.py. Each run trains on WikiText-2 on one core, and its curve is kept
in FOLDER. Every run has the same vocabulary, and is scored on the same rows with the same masks.
"""

import argparse
import json
import math
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import DATA, take_step
from benchmarks.learning.recipes import BASELINE, RECIPES

TEXTS = {
    "train": "wikitext2/wiki.train.shuffled.tokens.gz",
    "valid": "wikitext2/wiki.valid.tokens.gz",
    "test": "wikitext2/wiki.test.raw.gz",
}
VOCABULARY = {"algorithm": "wordpiece", "size": 4096, "lowercase": False}
MEASURE = {"objective.mask_rate": 0.15, "objective.mask_unit": "piece", "data.length": 64}
ROWS_PER_BATCH = 32
POINTS = 5
SAMPLE = 8  # Each point of a curve scores one batch in so many. The last score has them all.


def prepare_corpora(folder: Path) -> None:
    from jaxemb.pretraining.prepare import prepare

    for name, path in TEXTS.items():
        vocabulary = VOCABULARY if name == "train" else {"path": str(folder / "train")}
        if not (folder / name).exists():
            settings = {"data.train": DATA / path, "vocabulary": vocabulary}
            prepare("modernbert-base", folder / name, settings)


def make_trainer(settings: dict):
    from jaxemb.devices import sharding
    from jaxemb.pretraining.corpus_trainer import CorpusTrainer
    from jaxemb.pretraining.run_config import RunConfig

    size = VOCABULARY["size"]
    config = RunConfig.read("modernbert-base", settings | {"model.vocab_size": size})
    return CorpusTrainer(config, size, sharding.make_mesh())


class HeldOut:
    """Scores a recipe's model on rows that the baseline's settings alone decide."""

    def __init__(self, folder: Path, settings: dict):
        from jaxemb.devices import sharding

        self._folder = folder
        self._masking = make_trainer(BASELINE | MEASURE).objective
        objective = make_trainer(settings | MEASURE).objective
        self._losses = sharding.jit(lambda *inputs: objective(*inputs, None).losses)

    def loss(self, params: dict, name: str, every: int = 1) -> float:
        from jaxemb.batching.sampling import Rows
        from jaxemb.pretraining.corpus.token_shards import Corpus

        corpus, length = Corpus(self._folder / name), MEASURE["data.length"]
        count = math.ceil(self._masking.count_evaluation_rows(corpus, length) / ROWS_PER_BATCH)
        total = weight = 0.0
        for step in range(0, count, every):
            rows = Rows((0,), step, ROWS_PER_BATCH, range(ROWS_PER_BATCH), training=False)
            batch = self._masking.batch(corpus, rows, length)
            score = self._losses(params, None, batch)["masked_word_loss"]
            total += float(score.total)
            weight += float(score.weight)
        return total / weight


def train(folder: Path, settings: dict, core: int, brief: bool) -> dict:
    """The time is that of making batches and taking steps, without compilation or scoring.

    A `brief` run is scored only at its end, and only on the samples.
    """
    os.sched_setaffinity(0, {core})
    import jax

    from jaxemb.pretraining.corpus.token_shards import Corpus

    corpus = Corpus(folder / "train")
    trainer = make_trainer(settings)
    feed = trainer.feed([corpus], {})
    held_out = HeldOut(folder, settings)
    for phase in trainer.config.phases:  # This compiles each shape of batch.
        batch, _ = feed.batch(phase.first_step)
        jax.block_until_ready(take_step(trainer, trainer.init(), batch, 0))

    state, steps = trainer.init(), trainer.config.train.steps
    state = state._replace(params=trainer.objective.with_corpus_statistics(state.params, [corpus]))
    points = 1 if brief else POINTS
    seconds, curve = 0.0, []
    for point in range(points):
        end = steps * (point + 1) // points
        started = time.process_time()
        for step in range(steps * point // points, end):
            batch, _ = feed.batch(step)
            state, _ = jax.block_until_ready(take_step(trainer, state, batch, step))
        seconds += time.process_time() - started
        params = trainer.as_stored(state).params
        losses = {each: held_out.loss(params, each, SAMPLE) for each in ("valid", "test")}
        curve.append({"seconds": seconds, "tokens": feed.position(end)["tokens"], **losses})

    return {"curve": curve, "test": None if brief else held_out.loss(params, "test")}


def run(folder: Path, name: str, settings: dict, core: int, brief: bool) -> dict:
    """In a new process, since JAX counts its cores as it starts."""
    path = folder / f"{name}.json"
    if not path.exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(train, folder, settings, core, brief).result()
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("recipes", nargs="*", help=", ".join(RECIPES))
    parser.add_argument("--set", nargs="+", default=[], help="such as optimizer.beta2=0.95")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--core", type=int, default=0)
    options = parser.parse_args()

    from jaxemb.cli import arguments

    prepare_corpora(options.folder)
    for recipe in options.recipes:
        for seed in options.seeds:
            name = " ".join([recipe, *options.set, f"seed={seed}"])
            settings = RECIPES[recipe] | arguments.settings(options.set) | {"seed": seed}
            brief = recipe not in ("adamw", "recipe") or bool(options.set)
            curve = run(options.folder, name, settings, options.core, brief)["curve"]
            losses = " ".join(f"{point['valid']:.3f}" for point in curve)
            print(f"{name}: {curve[-1]['seconds']:.0f} CPU-seconds, valid {losses}", flush=True)


if __name__ == "__main__":
    main()
