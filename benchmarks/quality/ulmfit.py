"""ULMFiT on 500 labelled TREC questions, beside the same classifier from scratch.

    python -m benchmarks.quality.ulmfit FOLDER [VARIANT...]

ulmfit     pre-trained on WikiText-2, then adapted to unlabelled questions
scratch    the same model and vocabulary, from random weights
own-words  from random weights too, with only the words that the 500 questions use twice

The development questions choose each variant's learning rate and dropout, with seed 0, and each
run's checkpoint. The test questions are only scored. Neither set is in the adaptation text. A
rerun resumes.
"""

import functools
import gzip
import random
import statistics
import sys
from pathlib import Path

import jaxemb
from benchmarks.harness import DATA

SEEDS = 0, 1, 2
# Random layers gain nothing from being frozen or slowed, and need longer.
FROM_SCRATCH = {"optimizer": {"layer_decay": 1, "unfreezing": 0}, "train.epochs": 32}


def pretrain_on_wikitext(folder):
    """Two epochs of `awd-lstm-tiny` on WikiText-2, or the rest of them. Returns the log's rows."""
    data = {
        "train": DATA / "wikitext2/wiki.train.shuffled.tokens.gz",
        "eval": DATA / "wikitext2/wiki.valid.tokens.gz",
        "pretokenized": True,
    }
    train = {"epochs": 2, "log_every": 50, "eval_every": 2000}
    return jaxemb.pretrain("awd-lstm-tiny", folder, {"data": data, "train": train})


@functools.cache
def questions():
    """The distinct questions, with their six coarse labels. The labelled are among the domain's."""
    with gzip.open(DATA / "trec/train_5500.label.gz", "rt") as lines:
        labels = {text: label for label, text in (line.strip().split(" ", 1) for line in lines)}
    rows = [{"text": text, "label": label.partition(":")[0]} for text, label in labels.items()]
    random.Random(0).shuffle(rows)
    test, dev, domain = rows[:1000], rows[1000:1500], rows[1500:]
    return {"test": test, "dev": dev, "domain": domain, "labelled": domain[:500]}


def language_model(folder, part, settings):
    """A run on the text of one part of the questions."""
    data = {"train": questions()[part], "column": "text", "pretokenized": True}
    common = {"data": data, "vocabulary.size": 20_000}
    jaxemb.pretrain("awd-lstm-tiny", folder, common | settings)
    return folder


def adapted(root):
    pretrain_on_wikitext(root / "wikitext")
    settings = {"init_from": root / "wikitext", "train.epochs": 6}
    return language_model(root / "adapted", "domain", settings)


def untrained(folder, part, **settings):
    """Its one step has a learning rate of zero."""
    still = {"train.steps": 1, "optimizer": {"warmup": 1, "initial_share": 0}}
    return language_model(folder, part, still | settings)


# How to make the model to start from; the learning rates and dropouts to try; other settings.
# A dropout of None keeps the language model's.
VARIANTS = {
    "ulmfit": (adapted, [(0.01, None), (0.03, None), (0.03, 0.2)], {}),
    "scratch": (
        lambda root: untrained(root / "random", "domain", vocabulary={"path": adapted(root)}),
        [(0.001, None), (0.003, None), (0.003, 0.2), (0.01, 0.2)],
        FROM_SCRATCH,
    ),
    "own-words": (
        lambda root: untrained(root / "random-own-words", "labelled"),
        [(0.003, 0.2), (0.01, 0.2)],
        FROM_SCRATCH,
    ),
}


def compare(root, name):
    make_start, choices, settings = VARIANTS[name]
    data = {"train": questions()["labelled"], "eval": questions()["dev"], "pretokenized": True}
    data["length"] = 32  # so that no longer rows are compiled
    train = {"batch_size": 32, "checkpoint_every": 50}
    settings = {"init_from": make_start(root), "data": data, "train": train} | settings

    @functools.cache
    def run(rate, dropout, seed):
        folder = root / name / f"rate-{rate}-dropout-{dropout}-seed-{seed}"
        chosen = {"optimizer.learning_rate": rate, "task.dropout": dropout, "seed": seed}
        rows = jaxemb.finetune("ulmfit", folder, settings | chosen)
        best = max(rows, key=lambda row: row.get("eval_accuracy", 0))
        print(
            f"{name}, {folder.name}: development {best['eval_accuracy']:.3f} at step"
            f" {best['step']} of {rows[-1]['step']}",
            flush=True,
        )
        return best["eval_accuracy"], folder

    choice = max(choices, key=lambda choice: run(*choice, SEEDS[0])[0])
    scores = [jaxemb.evaluate(questions()["test"], run(*choice, n)[1])["accuracy"] for n in SEEDS]
    print(
        f"{name}: test accuracy {statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"
        f" ({', '.join(f'{score:.3f}' for score in scores)})",
        flush=True,
    )


def main(folder, *names):
    for name in names or VARIANTS:
        compare(Path(folder), name)


if __name__ == "__main__":
    main(*sys.argv[1:])
