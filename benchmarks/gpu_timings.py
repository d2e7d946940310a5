"""What gpu.py times. Each function yields a result for each of its contenders.

An estimate is a result of its own, which comes after the timing, so that it cannot hold that up.
JAX and PyTorch are imported late, so that each case's process loads only what it needs.
"""

import collections
import importlib.metadata
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.generated import BERT, SMALL, sentences, wordpiece
from benchmarks.harness import take_step
from benchmarks.speed import contenders, finetuning, training

DTYPE = "bfloat16"
ROUNDS, STEPS = 5, 10
LONG_ROWS = {"data.length": 512, "train.batch_size": 64}  # as many tokens as at length 128
MODERN_ROWS = {"data.length": 1024, "train.batch_size": 32, "train.accumulation": 1}  # the same
MODERN_ROWS |= {"optimizer.name": "adamw"}  # which PyTorch's step has too
MODERN_LONG_ROWS = MODERN_ROWS | {"data.length": 8192, "train.batch_size": 4}
REHEARSED_LENGTH = 512  # at most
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


def _mesh_to_estimate(inputs):
    """The card itself, if `plan` knows it. A rehearsal describes an H100, if it can."""
    from jaxemb.devices import sharding
    from jaxemb.devices.cuda_plugin import has_cuda_plugin
    from jaxemb.planning.cards import find_card
    from jaxemb.planning.topologies import described_mesh

    if inputs.rehearse:
        return described_mesh("h100-1") if has_cuda_plugin() else None
    return sharding.make_mesh() if find_card(jax_device(inputs)) else None


def _step_seconds(trainer, batch) -> float:
    from jaxemb.planning.estimates import estimate
    from jaxemb.planning.topologies import compiling_for

    with compiling_for(trainer.mesh):
        return estimate(trainer.trace(batch), trainer.mesh, flops=0).seconds


def _pretraining(preset, settings, inputs):
    """A trainer with the preset's own settings, a batch, and the work of `STEPS` steps."""
    smaller = SMALL[preset] | {"train.batch_size": 2} if inputs.rehearse else {}
    settings = {"train.phases": []} | settings | smaller
    if inputs.rehearse and "data.length" in settings:
        settings["data.length"] = min(settings["data.length"], REHEARSED_LENGTH)
    trainer, make_batch = training.setup(inputs.corpus(preset), settings, preset)
    length, steps = trainer.config.data.length, 1 if inputs.rehearse else STEPS
    tokens = steps * trainer.config.train.batch_size * length
    work = tokens, "tokens", trainer.objective.flops_per_token(length)
    return (trainer, make_batch(0), steps), work


def pretrain(preset, settings, inputs):
    from jaxemb.planning.plan import planned_trainer

    device = jax_device(inputs)
    job, work = _pretraining(preset, settings, inputs)
    yield timed("jaxemb", device, training.ours(*job), *work)
    mesh = _mesh_to_estimate(inputs)
    if mesh:
        trainer, batch, steps = job
        seconds = steps * _step_seconds(planned_trainer(trainer.config, mesh), batch)
        yield {"estimated_rate": work[0] / seconds}


def torch_pretrain(preset, settings, inputs):
    device = torch_device(inputs)
    job, work = _pretraining(preset, settings, inputs)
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
    mesh = _mesh_to_estimate(inputs)
    if mesh:
        trainer, _ = finetuning.setup(settings, data, mesh)
        counts = collections.Counter(batches(step)[0]["segment_ids"].shape for step in range(steps))
        seconds = sum(counts[shape] * _step_seconds(trainer, shapes[shape]) for shape in shapes)
        yield {"estimated_rate": len(data.train) / seconds}


def torch_finetune(inputs):
    device = torch_device(inputs)
    settings, data = _finetuning(inputs)
    for name, compiled in PEERS.items():
        epoch = finetuning.pytorch(settings, data, compiled)
        yield timed(name, device, epoch, len(data.train), "pairs")


def _texts(inputs):
    return sentences(24 if inputs.rehearse else 10_240)


def _embedding(embed_texts, inputs):
    """The task of giving a vector to each word, from text to NumPy, and its work."""
    texts = _texts(inputs)
    return lambda: embed_texts(texts)[-1].sum(), len(texts), "sentences"


def embed(preset, inputs, name="jaxemb", **options):
    device = jax_device(inputs)
    embed_texts = contenders.ours(inputs.model(preset), DTYPE, **options)
    yield timed(name, device, *_embedding(embed_texts, inputs))


def embed_bert(inputs):
    """The estimate is for the layers alone, on full rows: not for the host's work, or pooling."""
    from jaxemb.planning.cards import CARDS
    from jaxemb.planning.plan import plan_embedding

    yield from embed(BERT, inputs)
    mesh = _mesh_to_estimate(inputs)
    if mesh:
        card = next(name for name in CARDS if CARDS[name].name == mesh.devices.item().device_kind)
        texts = _texts(inputs)
        tokenized = wordpiece(30_522).tokenize([" ".join(words) for words in texts])
        tokens = sum(len(pieces.ids) + 2 for pieces in tokenized)
        (call,) = plan_embedding(inputs.model(BERT), f"{card}-1", tokens, 128, DTYPE).phases
        seconds = call.estimate.seconds * tokens / (call.batch_size * call.length)
        yield {"estimated_rate": len(texts) / seconds}


def embed_reference(inputs):
    """Beside the default, this shows what flash attention gains."""
    return embed(BERT, inputs, "jaxemb, reference attention", attention="reference")


def torch_embed(inputs):
    device, size = torch_device(inputs), 8 if inputs.rehearse else 256
    for name, compiled in PEERS.items():
        embed_texts = contenders.pytorch(inputs.model(BERT), DTYPE, size, True, compiled)
        yield timed(name, device, *_embedding(embed_texts, inputs))
