"""Skip-gram's speed beside gensim's on the same cores, and its step with a larger vocabulary.

    python -m benchmarks.speed.word2vec_speed

Both are timed over five epochs of WikiText-2 train, after they have their vocabularies. jaxemb's
time has all that a run does from there: compiling, making batches, logging and the checkpoint.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import jaxemb
from benchmarks.harness import take_step
from benchmarks.quality.word_vectors import TRAIN, gensim_model, lines_of
from benchmarks.speed import training
from jaxemb.pretraining.prepare import prepare

EPOCHS = 5


def seconds_of(task):
    started = time.perf_counter()
    task()
    return time.perf_counter() - started


def step_seconds(corpus, size):
    trainer, make_batch = training.setup(corpus, {"vocabulary.size": size}, "word2vec")
    state, times = trainer.init(), []
    for step in range(100):
        batch = make_batch(step)
        # Spread over the whole table, as the words of so large a vocabulary would be.
        batch |= {name: batch[name] * (size // 24_000) for name in ("words", "noise")}
        started = time.perf_counter()
        state, report = take_step(trainer, state, batch, step)
        float(report["loss"])
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main():
    lines, cores = lines_of(TRAIN), len(os.sched_getaffinity(0))
    words = EPOCHS * sum(map(len, lines))
    with tempfile.TemporaryDirectory() as folder:
        corpus = str(Path(folder, "corpus"))
        prepare("word2vec", corpus, {"data.train": TRAIN, "data.pretokenized": True})
        settings = {"data.train": corpus}
        ours = seconds_of(lambda: jaxemb.pretrain("word2vec", Path(folder, "run"), settings))
        peer = gensim_model("word2vec", None, 0, cores)
        peer.build_vocab(lines)
        theirs = seconds_of(lambda: peer.train(lines, total_examples=len(lines), epochs=EPOCHS))
        print(f"Words/s: {words / ours:,.0f}; gensim {words / theirs:,.0f} ({theirs / ours:.2f}x)")
        for size in (24_000, 240_000, 2_400_000):
            print(f"A vocabulary of {size:,}: {1000 * step_seconds(corpus, size):.1f} ms a step")


if __name__ == "__main__":
    main()
