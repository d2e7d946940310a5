"""What gpu.py times. Each function yields a result for each of its contenders.

JAX and PyTorch are imported late, so that each case's process loads only what it needs.
"""

import importlib.metadata
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.generated import BERT, SMALL, sentences
from benchmarks.harness import take_step
from benchmarks.speed import contenders, finetuning, training

DTYPE = "bfloat16"
ROUNDS, STEPS = 5, 10
LONG_ROWS = {"data.length": 512, "train.batch_size": 64}  # as many tokens as at length 128
PEERS = {"torch, eager": False, "torch.compile": True}
NO_GPU = "{} finds no GPU. Install its build for CUDA, or try the cases with --rehearse."


def keep_jax_on_the_cpu() -> None:
    """Call this before JAX is imported."""
    os.environ["JAX_PLATFORMS"] = "cpu"


def jax_device(inputs) -> str:
    import jax

    if not inputs.rehearse and jax.default_backend() != "gpu":
        sys.exit(NO_GPU.format("JAX"))
    return jax.devices()[0].device_kind


def torch_device(inputs) -> str:
    """jaxemb still makes the peer's inputs, and must not take the GPU's memory to do so."""
    import torch

    keep_jax_on_the_cpu()
    if not inputs.rehearse and not torch.cuda.is_available():
        sys.exit(NO_GPU.format("PyTorch"))
    return "cpu" if inputs.rehearse else torch.cuda.get_device_name()


def timed(contender, device, task, amount, unit, flops=0, compile_ahead=lambda: None) -> dict:
    """Time a task that does `amount` of work, at `flops` for each unit.

    The task returns numbers that it has fetched from the device, so the device has finished.
    """
    from jaxemb.devices.chips import find_chip

    def seconds_of(function) -> tuple[float, object]:
        started = time.perf_counter()
        result = function()
        return time.perf_counter() - started, result

    print(f"Compiling and warming up: {contender}")
    warm_up = seconds_of(compile_ahead)[0] + seconds_of(task)[0]
    print(f"That took {warm_up:.0f} s. Timing")
    rounds, results = zip(*(seconds_of(task) for _ in range(ROUNDS)), strict=True)
    if not np.isfinite(results).all():
        sys.exit(f"{contender} gave a result that is not finite.")
    seconds, chip = statistics.median(rounds), find_chip(device)
    libraries = {"jax", "torch", "transformers"} & sys.modules.keys()
    return {
        "contender": contender,
        "rate": amount / seconds,
        "unit": unit,
        "mfu": amount * flops / seconds / (chip.teraflops * 1e12) if chip and flops else None,
        "compile_seconds": max(warm_up - seconds, 0),
        "rounds": rounds,
        "device": device,
        "versions": {name: importlib.metadata.version(name) for name in sorted(libraries)},
    }


def _pretraining(preset, settings, inputs):
    """A trainer with the preset's own settings, a batch, and the work of `STEPS` steps."""
    smaller = SMALL[preset] | {"train.batch_size": 2} if inputs.rehearse else {}
    settings = {"train.phases": []} | settings | smaller
    trainer, make_batch = training.setup(inputs.corpus(preset), settings, preset)
    length, steps = trainer.config.data.length, 1 if inputs.rehearse else STEPS
    tokens = steps * trainer.config.train.batch_size * length
    work = tokens, "tokens", trainer.objective.flops_per_token(length)
    return (trainer, make_batch(0), steps), work


def pretrain(preset, settings, inputs):
    device = jax_device(inputs)
    job, work = _pretraining(preset, settings, inputs)
    yield timed("jaxemb", device, training.ours(*job), *work)


def torch_pretrain(settings, inputs):
    device = torch_device(inputs)
    job, work = _pretraining(BERT, settings, inputs)
    for name, compiled in PEERS.items():
        yield timed(name, device, training.pytorch(*job, compiled), *work)


def _finetuning(inputs):
    """The config and the examples of a task."""
    count = finetuning.BATCH * (2 if inputs.rehearse else 20)
    return finetuning.read(inputs.model(BERT), inputs.pairs(count), count, DTYPE)


def finetune(inputs):
    device = jax_device(inputs)
    settings, data = _finetuning(inputs)
    trainer, batches = finetuning.setup(settings, data)
    steps = len(data.train) // finetuning.BATCH
    shapes = {batch["segment_ids"].shape: batch for batch, _ in map(batches, range(steps))}

    def compile_ahead():
        """A run compiles a step for each shape as it meets it. Here there is no time for that."""
        states = [trainer.init() for _ in shapes]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda *given: take_step(trainer, *given, 0), states, shapes.values()))

    epoch = finetuning.our_epoch(trainer, batches, steps)
    result = timed("jaxemb", device, epoch, len(data.train), "pairs", compile_ahead=compile_ahead)
    yield result | {"shapes": list(shapes)}


def torch_finetune(inputs):
    device = torch_device(inputs)
    settings, data = _finetuning(inputs)
    for name, compiled in PEERS.items():
        epoch = finetuning.pytorch(settings, data, compiled)
        yield timed(name, device, epoch, len(data.train), "pairs")


def _embedding(embed_texts, inputs):
    """The task of giving a vector to each word, from text to NumPy, and its work."""
    texts = sentences(24 if inputs.rehearse else 10_240)
    return lambda: embed_texts(texts)[-1].sum(), len(texts), "sentences"


def embed(preset, inputs, name="jaxemb", **options):
    device = jax_device(inputs)
    embed_texts = contenders.ours(inputs.model(preset), DTYPE, **options)
    yield timed(name, device, *_embedding(embed_texts, inputs))


def embed_fused(inputs):
    """A CPU has no fused kernel, so a rehearsal puts the reference attention in its place."""
    attention = "reference" if inputs.rehearse else "fused"
    return embed(BERT, inputs, f"jaxemb, {attention}", attention=attention)


def torch_embed(inputs):
    device, size = torch_device(inputs), 8 if inputs.rehearse else 256
    for name, compiled in PEERS.items():
        embed_texts = contenders.pytorch(inputs.model(BERT), DTYPE, size, True, compiled)
        yield timed(name, device, *_embedding(embed_texts, inputs))
