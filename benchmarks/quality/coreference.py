"""Coreference on LitBank's first split: span ranking over frozen DistilBERT, and a string rule.

python -m benchmarks.quality.coreference FOLDER [key=value...]

Dev chooses the checkpoint, and test is scored only at the end. The rule puts mentions with equal
strings, whatever their case, in one cluster. It cannot find mentions itself, so it is given the
model's, and then the right ones.
"""

import sys
import tarfile
import time
from collections import defaultdict
from pathlib import Path

import jaxemb
from benchmarks.harness import DATA
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.config import parse_assignments
from jaxemb.formats.reading import RecordOptions
from jaxemb.tasks.data.cluster_reader import ClusterReader
from jaxemb.tasks.kinds.coreference import in_characters
from jaxemb.tasks.metrics.scores import coreference_scores

SETTINGS = {
    "init_from": "distilbert/distilbert-base-uncased",
    "task.method": "features",
    "task.bilstm.layers": [3, 4, 5],
    "task.bilstm.dropout": 0.3,
    "task.spans_per_word": 0.25,  # LitBank has 0.14 mentions a word
    "task.rounds": 1,
    "train.epochs": 5,
}


def write_splits(folder):
    """Each split's documents in one file."""
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(DATA / "litbank/coref_conll.tar.gz") as archive:
        texts = {Path(m.name).stem: archive.extractfile(m).read() for m in archive if m.isfile()}
    for split in ("train", "dev", "test"):
        names = (DATA / f"litbank/split0/{split}.ids").read_text().split()
        (folder / f"{split}.conll").write_bytes(b"\n".join(texts[Path(n).stem] for n in names))


def by_string(text, clusters):
    same = defaultdict(list)
    for start, end in (mention for cluster in clusters for mention in cluster):
        same[text[start:end].casefold()].append((start, end))
    return list(same.values())


def read_documents(file):
    reader = ClusterReader(TaskSpec(length=128), RecordOptions(), labelled=True)
    return list(reader.read([str(file)]))


def report(file, run):
    gold = [in_characters(example.label, example.text) for example in read_documents(file)]
    predictions = jaxemb.predict(file, run)
    texts = [found["text"] for found in predictions]
    said = [
        [[(mention["start"], mention["end"]) for mention in own] for own in found["clusters"]]
        for found in predictions
    ]
    systems = {
        "span ranking": said,
        "equal strings, on the model's mentions": list(map(by_string, texts, said)),
        "equal strings, on the right mentions": list(map(by_string, texts, gold)),
    }
    for name, clusters in systems.items():
        scores = coreference_scores(clusters, gold)
        print(f"{file.stem}, {name}")
        for ending in ("with_singletons", "without_singletons"):
            metrics = ("muc", "b_cubed", "ceaf_e", "mentions")
            each = [f"{m} {scores.metrics[f'{m}_{ending}']['f1']:.4f}" for m in metrics]
            mean = scores.overall[f"mean_f1_{ending}"]
            print(f"  {ending}: mean F1 {mean:.4f} ({', '.join(each)})", flush=True)


def main(folder, *arguments):
    data, run, started = Path(folder, "data"), Path(folder, "run"), time.perf_counter()
    write_splits(data)
    files = {"data.train": data / "train.conll", "data.eval": data / "dev.conll"}
    jaxemb.finetune("coref", run, SETTINGS | files | parse_assignments(arguments))
    print(f"Trained in {(time.perf_counter() - started) / 60:.1f} minutes.", flush=True)
    for split in ("dev", "test"):
        report(data / f"{split}.conll", run)


if __name__ == "__main__":
    main(*sys.argv[1:])
