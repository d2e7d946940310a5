"""The ELMo paper's claim: the same BiLSTM, with and without a language model under it.

python -m benchmarks.quality.with_and_without_elmo FOLDER ELMO [TASK...]
"""

import statistics
import sys
from pathlib import Path

import jaxemb
from benchmarks.harness import DATA

TASKS = {
    "pos": ("ud_ewt/en_ewt-ud-train.conllu.gz", "ud_ewt/en_ewt-ud-dev.conllu.gz", 1000, "accuracy"),
    "ner": ("conll2003/eng.train.gz", "conll2003/eng.testa.gz", 1000, "f1"),
    # All of it: the file is in order of sentiment.
    "sst5": ("sst5/train.txt.gz", "sst5/dev.txt.gz", None, "accuracy"),
}
SETTINGS = {
    "task": {"method": "features", "bilstm": {"width": 100}},
    "optimizer.learning_rate": 5e-3,
    "train": {"steps": 300, "checkpoint_every": 300},  # so that no checkpoint is picked on dev
}


def main(folder, elmo, *tasks):
    for task in tasks or TASKS:
        train, held_out, limit, metric = TASKS[task]
        data = {"train": DATA / train, "eval": DATA / held_out, "limit": limit}
        for title, model in (("without", None), ("with", elmo)):
            scores = []
            for seed in range(3 if task == "pos" else 1):
                settings = SETTINGS | {"data": data, "init_from": model, "seed": seed}
                rows = jaxemb.finetune(task, Path(folder, f"{task}-{title}-{seed}"), settings)
                scores.append(rows[-1][f"eval_{metric}"])
            each = " ".join(f"{score:.4f}" for score in scores)
            print(f"{task} {title}: {metric} {statistics.mean(scores):.4f} ({each})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
