"""A short real run of each way of pre-training, and a student with and without its teacher.

    python -m benchmarks.quality.objectives FOLDER TEACHER

Each preset is shrunk to two layers of width 64. TEACHER is a finished bert-mini run, whose
prepared corpora all the runs use.
"""

import sys
from pathlib import Path

import jaxemb

PRESETS = (
    "roberta-base",
    "albert-base",
    "spanbert-base",
    "electra-small",
    "gpt2-small",
    "distilbert-base",
)
SMALL = {
    "model": {
        "width": 64,
        "num_layers": 2,
        "num_heads": 2,
        "mlp_width": 256,
        "dropout": 0,
        "attention_dropout": 0,
    },
    "optimizer": {"name": "adamw", "learning_rate": 2e-3, "warmup": 0.05},
    "train": {
        "steps": 300,
        "batch_size": 16,
        "accumulation": 1,
        "dtype": "float32",
        "remat": False,
    },
    "train.eval_every": 50,
    "train.eval_batches": 20,
    "data.length": 64,
}


def main(folder, teacher):
    corpora = {split: Path(teacher, "corpus", split) for split in ("train", "eval")}
    common = SMALL | {f"data.{split}": path for split, path in corpora.items()}
    for preset in PRESETS:
        settings = common | ({"objective.teacher": teacher} if "distil" in preset else {})
        rows = jaxemb.pretrain(preset, Path(folder, preset), settings)
        first, *_, last = (row["eval_loss"] for row in rows if "eval_loss" in row)
        print(f"{preset}: held-out loss {first:.2f} at step 50, {last:.2f} at 300", flush=True)

    untaught = {"objective": {"teacher": teacher, "teacher_weight": 0, "cosine_weight": 0}}
    jaxemb.pretrain("distilbert-base", Path(folder, "alone"), common | untaught)
    for student in ("distilbert-base", "alone"):
        scores = jaxemb.evaluate(corpora["eval"], Path(folder, student), {"train.eval_batches": 20})
        print(f"{student}: divergence from the teacher {scores['teacher_loss']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
