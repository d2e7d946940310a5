"""Whether presets learn from a small table, on data that their defaults were not chosen on.

    python -m benchmarks.quality.small_tables FOLDER ulmfit|multilabel [VARIANT...]

ulmfit       the genre of a sentence of UD English EWT, from 500 labelled ones
multilabel   the types of entity that a sentence of CoNLL-2003 names, from 200, with `bert-tiny`

The defaults were chosen on TREC's questions. Here nothing is chosen: each run is scored once, at
its last step, on the data set's development file. A rerun resumes.
"""

import gzip
import random
import sys
from collections import Counter
from pathlib import Path

import jaxemb
from benchmarks.harness import DATA

SEEDS = 3
LONGEST = 30  # words, so that few shapes are compiled


def blocks(name):
    """Each sentence's lines."""
    with gzip.open(DATA / name, "rt") as file:
        return [block.splitlines() for block in file.read().strip().split("\n\n")]


def shuffled(rows):
    short = [row for row in rows if len(row["text"].split()) <= LONGEST]
    random.Random(0).shuffle(short)
    return short


def genres(split):
    rows = []
    for lines in blocks(f"ud_ewt/en_ewt-ud-{split}.conllu.gz"):
        name = next(line.split()[-1] for line in lines if line.startswith("# sent_id"))
        words = [line.split("\t")[1] for line in lines if line.split("\t")[0].isdigit()]
        rows.append({"text": " ".join(words), "label": name.partition("-")[0]})
    return shuffled(rows)


def entity_types(split):
    rows = []
    for lines in blocks(f"conll2003/eng.{split}.gz"):
        words, *_, tags = zip(*map(str.split, lines), strict=True)
        if words[0] != "-DOCSTART-":
            types = {tag[2:] for tag in tags if tag != "O"}
            rows.append({"text": " ".join(words), "labels": sorted(types)})
    return shuffled(rows)


def compare(preset, folder, metric, common, variants, names):
    only_at_the_end = {"seeds": SEEDS, "train.checkpoint_every": 10_000, "train.log_every": 10_000}
    for name in names or variants:
        found = jaxemb.finetune(preset, folder / name, only_at_the_end | common | variants[name])
        each = ", ".join(f"{row[metric]:.3f}" for row in found)
        print(f"{name}: {metric} {found.mean[metric]:.3f} ± {found.std[metric]:.3f} ({each})")


def language_models(folder, domain, labelled):
    """One that is pre-trained and then adapted, and one of random weights."""
    wikitext = {
        "train": DATA / "wikitext2/wiki.train.shuffled.tokens.gz",
        "eval": DATA / "wikitext2/wiki.valid.tokens.gz",
        "pretokenized": True,
    }
    short_run = {"steps": 800, "log_every": 50, "eval_every": 2000}
    if not (folder / "wikitext").exists():
        jaxemb.pretrain(
            "awd-lstm-tiny", folder / "wikitext", {"data": wikitext, "train": short_run}
        )
    adapting = {"data.train": domain, "init_from": folder / "wikitext", "train.epochs": 1}
    # The only step has a learning rate of zero.
    untrained = {"data.train": labelled, "train.steps": 1}
    untrained["optimizer"] = {"warmup": 1, "initial_share": 0}
    common = {"data.column": "text", "data.pretokenized": True, "vocabulary.size": 12_000}
    for name, settings in {"adapted": adapting, "random": untrained}.items():
        if not (folder / name).exists():
            jaxemb.pretrain("awd-lstm-tiny", folder / name, common | settings)
    return folder / "adapted", folder / "random"


def ulmfit(folder, names):
    domain, test = genres("train"), genres("dev")
    labelled = domain[:500]
    ((commonest, _),) = Counter(row["label"] for row in labelled).most_common(1)
    share = sum(row["label"] == commonest for row in test) / len(test)
    print(f"{len(test):,} test sentences. The commonest label: accuracy {share:.3f}", flush=True)
    adapted, untrained = language_models(folder, domain, labelled)
    data = {"train": labelled, "eval": test, "pretokenized": True, "length": 32}
    variants = {
        "preset": {},
        "paper": {
            "optimizer.learning_rate": 0.01,
            "task.dropout": None,
            "train.batch_size": 64,
            "train.epochs": 16,
        },
        # The best settings from random weights in ulmfit.py.
        "scratch": {
            "init_from": untrained,
            "optimizer": {"learning_rate": 0.003, "layer_decay": 1, "unfreezing": 0},
            "train.epochs": 32,
        },
    }
    compare("ulmfit", folder, "accuracy", {"data": data, "init_from": adapted}, variants, names)


def multilabel(folder, names):
    labelled, test = entity_types("train")[:200], entity_types("testa")
    counts = Counter(name for row in test for name in row["labels"])
    always = 2 * counts.total() / (counts.total() + len(counts) * len(test))
    print(f"{len(test):,} test sentences. Every label for each: f1 {always:.3f}", flush=True)
    common = {
        "init_from": "google/bert_uncased_L-2_H-128_A-2",
        "data": {"train": labelled, "eval": test},
    }
    variants = {"preset": {}, "paper": {"optimizer.learning_rate": 3e-5, "train.epochs": 3}}
    compare("multilabel", folder, "f1", common, variants, names)


def main(folder, preset, *names):
    {"ulmfit": ulmfit, "multilabel": multilabel}[preset](Path(folder), names)


if __name__ == "__main__":
    main(*sys.argv[1:])
