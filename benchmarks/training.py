"""Time BERT's pre-training step beside transformers, and the input pipeline on its own.

python benchmarks/training.py [--corpus FILE]
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import DATA, Worker, compete, jaxemb_command, serve, time_command

LENGTH = 128
COMMON = {
    "train.dtype": "float32",
    "train.remat": False,
    "train.phases": [],
    "model.vocab_size": 30_522,
}
SIZES = {
    "4 x 256": {
        "model.num_layers": 4,
        "model.width": 256,
        "model.num_heads": 4,
        "model.mlp_width": 1024,
        "train.batch_size": 32,
    },
    "BERT-base": {"train.batch_size": 8},
}


def setup(corpus, settings):
    from jaxemb import sharding
    from jaxemb.data.corpus import Corpus
    from jaxemb.data.sampling import Rows
    from jaxemb.training.plan import planned_trainer
    from jaxemb.training.settings import RunConfig

    trainer = planned_trainer(RunConfig.read("bert-base", COMMON | settings), sharding.make_mesh())
    size, opened = trainer.config.train.batch_size, Corpus(Path(corpus))
    return trainer, lambda step: trainer.objective.batch(
        opened, Rows((0,), step, size, range(size)), LENGTH
    )


def ours(corpus, settings):
    trainer, make_batch = setup(corpus, settings)
    state, batch = [trainer.init()], make_batch(0)

    def step():
        state[0], report = trainer.step(
            state[0], batch, np.zeros(len(batch["targets"]), np.int32), np.int32(1)
        )
        return float(report["loss"])

    return step


def pytorch(corpus, settings):
    import torch
    import transformers

    from jaxemb.checkpoint.families.bert import BERT

    trainer, make_batch = setup(corpus, settings)
    batch, device = make_batch(0), "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.for_model(**BERT.write_config(trainer.config.model))
    model = transformers.BertForPreTraining(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    labels = np.full(batch["piece_ids"].shape, -100)
    np.put_along_axis(
        labels, batch["positions"], np.where(batch["weights"], batch["targets"], -100), 1
    )
    names = {
        "input_ids": "piece_ids",
        "attention_mask": "segment_ids",
        "token_type_ids": "type_ids",
        "next_sentence_label": "pair_labels",
    }
    arrays = {theirs: batch[name] for theirs, name in names.items()} | {"labels": labels}
    inputs = {name: torch.tensor(array, device=device).long() for name, array in arrays.items()}

    def step():
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def steps(corpus, rounds):
    for title, settings in SIZES.items():
        contenders = {"jaxemb": "ours", "transformers": "pytorch"}
        workers = {
            name: Worker(Path(__file__), contender=c, corpus=str(corpus), settings=settings)
            for name, c in contenders.items()
        }
        results = compete(workers, rounds)
        rates = {
            name: settings["train.batch_size"] * LENGTH / r["seconds"]
            for name, r in results.items()
        }
        figures = ", ".join(f"{name} {rate:,.0f} tokens/s" for name, rate in rates.items())
        print(f"{title}: {figures}: {rates['jaxemb'] / rates['transformers']:.2f}x", flush=True)


def waiting(corpus, folder):
    import jaxemb

    settings = (
        COMMON | SIZES["4 x 256"] | {"data.train": corpus, "train.steps": 30, "train.log_every": 10}
    )
    waits = [
        row["input_wait"] for row in jaxemb.pretrain("bert-base", folder / "run", settings)[1:]
    ]
    print(f"The loop waits on input for {statistics.mean(waits):.2%} of its time (4 x 256)")


def supply(corpus):
    from jaxemb.training.loop import prefetched

    for title, objective in {
        "pairs": {},
        "packed whole words": {"pairs": "none", "mask_unit": "word"},
    }.items():
        _, make_batch = setup(corpus, {"train.batch_size": 256, "objective": objective})
        started = time.perf_counter()
        tokens = sum(batch["piece_ids"].size for batch in prefetched(make_batch, range(400)))
        rate = tokens / (time.perf_counter() - started)
        print(f"Input pipeline, {title}: {rate / 1e6:.1f} million tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--corpus", type=Path, default=DATA / "wikitext2/wiki.train.shuffled.tokens.gz"
    )
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for copies in (1, 10):
            text = f"data.train={[str(options.corpus)] * copies}"
            command = jaxemb_command(
                "prepare", "bert-base", "-o", folder / str(copies), text, "vocabulary.size=8000"
            )
            seconds, peak = time_command(*command)
            print(
                f"Preparing {copies} x the corpus: {seconds:.0f} s, {peak / 2**20:,.0f} MiB",
                flush=True,
            )
        steps(folder / "1", options.rounds)
        waiting(folder / "1", folder)
        supply(folder / "10")


if __name__ == "__main__":
    if "--worker" in sys.argv:
        serve(lambda contender, **settings: globals()[contender](**settings))
    else:
        main()
