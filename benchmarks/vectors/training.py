"""What `finetune mirror`, `contrastive` and `wic` gain, with their presets as they are.

python -m benchmarks.vectors.training FOLDER mirror|contrastive|wic MODEL
"""

import statistics
import sys

import jaxemb
from benchmarks.harness import DATA

STSB = DATA / "sts/stsb-test.csv.gz"
SIMILARITY_SETS = [
    *(DATA / f"sts/sts{year}.jsonl.gz" for year in range(12, 17)),
    STSB,
    DATA / "sts/SICK_test_annotated.txt.gz",
]


def mirror(folder, start):
    settings = {"init_from": start, "data.train": DATA / "sts/mirror_sentences.txt.gz"}
    jaxemb.finetune("mirror", folder, settings)
    model, scores = jaxemb.load(folder), []
    for path in SIMILARITY_SETS:
        scores.append(jaxemb.evaluate(path, model)["spearman"])
        print(f"{path.name}: {scores[-1]:.4f}", flush=True)
    print(f"Mean: {statistics.fmean(scores):.4f}")


def contrastive(folder, start):
    settings = {"init_from": start, "data.train": DATA / "multi30k/caption_pairs.jsonl.gz"}
    jaxemb.finetune("contrastive", folder, settings)
    before, after = (jaxemb.evaluate(STSB, model)["spearman"] for model in (start, folder))
    print(f"STS-B test: from {before:.4f} to {after:.4f}")


def wic(folder, start):
    """The dev set has no part in the run, which holds out some training pairs."""
    train, dev = (DATA / f"mcl_wic/{split}.en-en.data.gz" for split in ("training", "dev"))
    jaxemb.finetune("wic", folder, {"init_from": start, "data.train": train})
    before, after = (jaxemb.evaluate(dev, model)["accuracy"] for model in (start, folder))
    print(f"MCL-WiC dev: from {before:.3f} to {after:.3f}")


if __name__ == "__main__":
    folder, preset, start = sys.argv[1:]
    {"mirror": mirror, "contrastive": contrastive, "wic": wic}[preset](folder, start)
