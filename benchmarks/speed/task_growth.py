"""How the time and the peak memory of task jobs grow with their input, with `bert-tiny`.

    python -m benchmarks.speed.task_growth FOLDER CASE

    coreference   predict and evaluate on one long document
    training      a step of coreference on one document
    rows          prepare a table of 60 bytes a row

Numbers after these replace the usual sizes. Each job is a process of its own, so its figures
include starting, and for coreference compiling. The documents are LitBank's, end to end.
"""

import hashlib
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import jaxemb_command

MODEL = "google/bert_uncased_L-2_H-128_A-2"
SHORT_WORDS = 300


def measure(name, *arguments):
    """Runs a command, and prints its CPU seconds and its peak memory."""
    process = subprocess.Popen(jaxemb_command(*map(str, arguments)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed.")
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    print(f"{name}: {seconds:.1f} CPU-seconds, {peak / 1e9:.2f} GB", flush=True)


def joined(documents, size):
    """One document of so many words, with the mentions that lie within it."""
    sentences, clusters, offset = [], [], 0
    for document in documents:
        words = document.text[: size - offset]
        bounds = itertools.pairwise((0, *document.sentence_ends))
        sentences += [words[start:end] for start, end in bounds]
        for entity in document.label:
            inside = [(first, last) for first, last in entity if last < len(words)]
            clusters.append([(offset + first, offset + last) for first, last in inside])
        offset += len(words)
    return {"sentences": list(filter(None, sentences)), "clusters": list(filter(None, clusters))}


def write_documents(folder, sizes):
    from benchmarks.quality.coreference import read_documents, write_splits

    write_splits(folder)
    documents = read_documents(folder / "train.conll")
    openings = [joined([document], SHORT_WORDS) for document in documents]
    (folder / "short.jsonl").write_text("".join(json.dumps(row) + "\n" for row in openings))
    for size in sizes:
        (folder / f"{size}.jsonl").write_text(json.dumps(joined(documents, size)) + "\n")


def in_another_process(function, *arguments):
    """This process must stay small, since a child's peak memory starts from its parent's."""
    with multiprocessing.Pool(1) as pool:
        return pool.apply(function, arguments)


def finetune(name, preset, run, data, *settings):
    shutil.rmtree(run, ignore_errors=True)
    common = f"init_from={MODEL}", f"data.train={data}", "data.holdout=0"
    measure(name, "finetune", preset, "--workdir", run, *common, *settings)


def coreference(folder, sizes=(10_000, 100_000)):
    in_another_process(write_documents, folder, sizes)
    model = folder / "model"
    if not model.exists():
        settings = "train.epochs=2", "optimizer.learning_rate=1e-3"
        finetune("A model to use", "coref", model, folder / "short.jsonl", *settings)
    for size in sizes:
        document, output = folder / f"{size}.jsonl", folder / f"{size}-found.jsonl"
        output.unlink(missing_ok=True)
        measure(f"predict, {size:,} words", "predict", document, "-m", model, "-o", output)
        clusters = json.loads(output.read_text())["clusters"]
        digest = hashlib.sha256(json.dumps(clusters).encode()).hexdigest()
        print(f"  {len(clusters):,} clusters, with the hash {digest[:12]}")
        measure(f"evaluate, {size:,} words", "evaluate", document, "-m", model)


def training(folder, sizes=(10_000, 100_000)):
    in_another_process(write_documents, folder, sizes)
    for size in sizes:
        name, document = f"A step, {size:,} words", folder / f"{size}.jsonl"
        finetune(name, "coref", folder / "step", document, "train.steps=1")


def write_table(path, size):
    generator = random.Random(0)
    words = ["the", "film", "plot", "was", "not", "very", "good", "long", "dull", "and", "it"]
    with path.open("w") as file:
        print("text,label", file=file)
        for _ in range(size):
            text = " ".join(generator.choices(words, k=25))[:55]
            print(text, generator.choice(["pos", "neg"]), sep=",", file=file)


def prepare_rows(table):
    """A run's work before it compiles, whose peak memory varies by more than the rows take."""
    from benchmarks.speed.finetuning import setup
    from jaxemb.tasks.data.datasets import read_task_data
    from jaxemb.tasks.finetune_config import FinetuneConfig

    data = {"train": table, "holdout": 0}
    settings = FinetuneConfig.read("classification", {"init_from": MODEL, "data": data})
    examples = read_task_data(settings)
    _, batches = setup(settings, examples)
    examples.fingerprint()
    batch, _ = batches(0)
    digest = hashlib.sha256(b"".join(batch[name].tobytes() for name in sorted(batch)))
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, digest.hexdigest()[:12]


def rows(folder, sizes=(20_000, 200_000)):
    peaks = []
    for size in sizes:
        write_table(folder / f"{size}.csv", size)
        seconds, peak, digest = in_another_process(prepare_rows, folder / f"{size}.csv")
        peaks.append(peak)
        print(f"{size:,} rows: {seconds:.1f} CPU-seconds, {peak / 1e9:.2f} GB")
        print(f"  The first batch has the hash {digest}", flush=True)
    print(f"{(peaks[-1] - peaks[0]) / (sizes[-1] - sizes[0]):,.0f} bytes for each further row")


def main(folder, name, *sizes):
    Path(folder).mkdir(parents=True, exist_ok=True)
    job = {"coreference": coreference, "training": training, "rows": rows}[name]
    if sizes:
        job(Path(folder), list(map(int, sizes)))
    else:
        job(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
