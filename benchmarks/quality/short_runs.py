"""Short fine-tuning runs of a small model, each beside a rule that needs no training.

python -m benchmarks.quality.short_runs FOLDER [TASK...]
"""

import sys
import time
from collections import Counter
from pathlib import Path

import jaxemb
from benchmarks.harness import DATA
from jaxemb.tasks.data.datasets import read_task_data
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.metrics.scores import answer_scores, f_score
from jaxemb.tasks.metrics.tag_schemes import to_spans
from jaxemb.text.words import split_sentences

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def neighbours_are_arguments(data):
    """The word before the predicate is its ARG0, and the word after is its ARG1."""
    found, wanted = set(), set()
    for index, example in enumerate(data.held_out):
        at = example.predicate
        found |= {(index, "ARG0", at - 1, at), (index, "ARG1", at + 1, at + 2)}
        wanted |= {(index, *span) for span in to_spans(example.label)}
    return f_score(len(found & wanted), len(found), len(wanted))["f1"]


def commonest_label(data):
    ((label, _),) = Counter(example.label for example in data.train).most_common(1)
    return sum(example.label == label for example in data.held_out) / len(data.held_out)


def rest_of_the_nearest_sentence(data):
    """The sentence that shares most words with the question, without those words."""

    def answer(example):
        asked = set(example.text.lower().rstrip("? ").split())
        sentences = [sentence.lower().split() for sentence in split_sentences(example.others[0])]
        nearest = max(sentences, key=lambda words: len(asked.intersection(words)))
        return " ".join(word for word in nearest if word not in asked)

    gold = [[truth.text for truth in example.label] for example in data.held_out]
    contexts = [example.others[0] for example in data.held_out]
    return answer_scores(list(map(answer, data.held_out)), gold, contexts)["f1"]


TASKS = {
    "srl": (
        {"train": DATA / "up_ewt/en_ewt-up-dev.conllu.gz"},
        {"epochs": 2, "batch_size": 16},
        "f1",
        neighbours_are_arguments,
    ),
    "sst5": (
        {"train": DATA / "sst5/train.txt.gz", "eval": DATA / "sst5/dev.txt.gz"},
        {"epochs": 1},
        "accuracy",
        commonest_label,
    ),
    "squad": (
        {"train": DATA / "squad/dev-v1.1.json.gz"},
        {"steps": 200, "batch_size": 8},
        "f1",
        rest_of_the_nearest_sentence,
    ),
}


def main(folder, *tasks):
    for task in tasks or TASKS:
        data, train, metric, rule = TASKS[task]
        settings = {"init_from": MODEL, "data": data, "train": train}
        trivial = rule(read_task_data(FinetuneConfig.read(task, settings)))
        started = time.perf_counter()
        settings["optimizer.learning_rate"] = 2e-4
        score = jaxemb.finetune(task, Path(folder, task), settings)[-1][f"eval_{metric}"]
        seconds = time.perf_counter() - started
        print(f"{task}: {metric} {score:.4f} in {seconds:.0f} s; by rule {trivial:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
