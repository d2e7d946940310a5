"""Time an epoch of fine-tuning beside transformers with dynamic padding.

    python -m benchmarks.speed.finetuning [--model NAME] [--examples N]

Both train on the first N pairs of MRPC, in shuffled batches of 32, with dropout, clipping and
AdamW. The timed epochs follow one that compiles. Texts are tokenized beforehand.
"""

import argparse
import sys

from benchmarks.harness import DATA, Worker, compete, find_platform, serve, take_step, torch_step

BATCH = 32


def read(model, file, examples, dtype):
    from jaxemb.tasks.data.datasets import read_task_data
    from jaxemb.tasks.finetune_config import FinetuneConfig

    data = {"train": file, "holdout": 0, "limit": examples}
    settings = FinetuneConfig.read("mrpc", {"init_from": model, "data": data, "train.dtype": dtype})
    return settings, read_task_data(settings)


def setup(settings, data, mesh=None):
    from jaxemb.devices import sharding
    from jaxemb.tasks.head_tuning import TaskBatches
    from jaxemb.tasks.starting_model import starting_model
    from jaxemb.tasks.task_network import TaskNetwork
    from jaxemb.training.trainer import Trainer

    mesh = mesh or sharding.make_mesh()
    network = TaskNetwork(starting_model(settings, data), mesh, settings.train)
    batches = TaskBatches(settings, network, network.prepare(data.train, True, False))
    return Trainer(settings, network, mesh), batches


def our_epoch(trainer, batches, steps):
    from jaxemb.training.loop import prefetched

    state = [trainer.init()]

    def epoch():
        for step, (batch, _) in enumerate(prefetched(batches, range(steps))):
            state[0], report = take_step(trainer, state[0], batch, step)
        return float(report["loss"])

    return epoch


def ours(settings, data):
    return our_epoch(*setup(settings, data), len(data.train) // BATCH)


def pytorch(settings, data, compiled=False):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.init_from)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(
        settings.init_from, attn_implementation="sdpa"
    )
    step = torch_step(network, settings.train.dtype, 3e-5)
    if compiled:
        network.compile(dynamic=True)
    rows = [
        {**tokenizer(e.text, e.others[0], truncation=True, max_length=128), "label": int(e.label)}
        for e in data.train
    ]
    padding = transformers.DataCollatorWithPadding(tokenizer)
    loader = torch.utils.data.DataLoader(rows, BATCH, True, collate_fn=padding, drop_last=True)

    def epoch():
        for batch in loader:
            loss = step(batch)
        return loss.item()

    return epoch


def make_task(contender, model, examples, dtype):
    return globals()[contender](*read(model, DATA / "glue/MRPC/train.tsv.gz", examples, dtype))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--examples", type=int, default=640)
    settings = vars(parser.parse_args()) | {"dtype": find_platform()[1]}
    contenders = {"jaxemb": "ours", "transformers": "pytorch"}
    workers = {
        name: Worker(__spec__.name, contender=function, **settings)
        for name, function in contenders.items()
    }
    seconds = {name: result["seconds"] for name, result in compete(workers, 3).items()}
    figures = ", ".join(f"{name} {time:.2f} s" for name, time in seconds.items())
    print(f"An epoch: {figures}: {seconds['transformers'] / seconds['jaxemb']:.2f}x")


if __name__ == "__main__":
    if "--worker" in sys.argv:
        serve(make_task)
    else:
        main()
