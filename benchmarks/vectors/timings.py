"""A contrastive step, `bertscore` and `align` beside PyTorch, and how memory and time grow.

python -m benchmarks.vectors.timings [step bertscore align batch_memory search_growth]
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import DATA, Worker, compete, jaxemb_command, serve, time_command
from benchmarks.vectors.scores import (
    BERT,
    MINILM,
    MULTILINGUAL,
    lines_of,
    parallel_words,
    stsb_sides,
)

CAPTIONS = "multi30k/caption_pairs.jsonl.gz"
BATCH_SIZE, STEPS = 128, 2
TORCH_BATCH = 64
ROUNDS = 3


def caption_pairs():
    return [json.loads(line) for line in lines_of(CAPTIONS)[: BATCH_SIZE * STEPS]]


def step_in_jaxemb():
    """Both sides tokenize, embed, take the loss, clip and update, with the model's own dropout."""
    import jax

    from jaxemb.tasks.contrastive.vector_tuning import VectorTuning
    from jaxemb.tasks.finetune_config import FinetuneConfig

    data = {"train": caption_pairs(), "holdout": 0}
    settings = FinetuneConfig.read("contrastive", {"init_from": MINILM, "data": data})
    tuning = VectorTuning(settings)
    trainer, feed = tuning.set_up(settings, settings, None)
    state = trainer.init()._replace(params=jax.device_put(tuning.pretrained_params()))

    def steps():
        nonlocal state
        for step in range(STEPS):
            batch, _ = feed.batch(step)
            stop = np.zeros(len(batch["rows"]["tokens"]), np.int32)
            state, report = trainer.step(state, batch, stop, np.int32(step))
        return float(report["loss"])

    return steps


def step_in_torch():
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model, pairs = SentenceTransformer(MINILM, device="cpu").train(), caption_pairs()
    loss_of = MultipleNegativesRankingLoss(model)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)

    def steps():
        for start in range(0, len(pairs), BATCH_SIZE):
            batch = pairs[start : start + BATCH_SIZE]
            columns = [[pair[name] for pair in batch] for name in ("anchor", "positive")]
            optimizer.zero_grad()
            loss = loss_of(list(map(model.preprocess, columns)), None)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return loss.item()

    return steps


def bertscore_in_jaxemb():
    import jaxemb

    model, sides = jaxemb.load(BERT), stsb_sides(200)
    return lambda: float(np.mean([row["f1"] for row in jaxemb.bertscore(*sides, model)]))


def bertscore_in_torch():
    from bert_score import BERTScorer

    scorer, sides = BERTScorer(BERT, num_layers=9, nthreads=0), stsb_sides(200)
    return lambda: scorer.score(*sides)[2].mean().item()


def alignment_sides():
    return [side[::3] for side in parallel_words("enfr")]


def align_in_jaxemb():
    import jaxemb

    model, sides = jaxemb.load(MULTILINGUAL), alignment_sides()
    return lambda: sum(len(row["links"]) for row in jaxemb.align(*sides, model))


def align_in_torch():
    """Pairs go in padded batches, in their order, through just the eight layers that are needed."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MULTILINGUAL)
    network = AutoModel.from_pretrained(MULTILINGUAL, num_hidden_layers=8, add_pooling_layer=False)
    sides = alignment_sides()

    def pieces(texts):
        """Each text's vectors, and the word of each."""
        for start in range(0, len(texts), TORCH_BATCH // 2):
            own = texts[start : start + TORCH_BATCH // 2]
            batch = tokenizer(own, is_split_into_words=True, padding=True, return_tensors="pt")
            for row, states in enumerate(network(**batch).last_hidden_state):
                words = [word for word in batch.word_ids(row) if word is not None]
                yield states[1 : 1 + len(words)], words

    @torch.inference_mode()
    def align():
        count = 0
        for (source, firsts), (target, seconds) in zip(*map(pieces, sides), strict=True):
            scores = source @ target.T
            is_linked = (scores.softmax(0) > 1e-3) & (scores.softmax(1) > 1e-3)
            count += len({(firsts[i], seconds[j]) for i, j in is_linked.nonzero().tolist()})
        return count

    return align


def race(name):
    sides = "jaxemb", "torch"
    workers = {side: Worker(__spec__.name, task=f"{name}_in_{side}") for side in sides}
    ours, theirs = compete(workers, ROUNDS).values()
    print(
        f"{name}: {ours['seconds']:.2f} s, and {theirs['seconds']:.2f} s in PyTorch"
        f" ({theirs['seconds'] / ours['seconds']:.2f}x). Results: {ours['checks'][0]:.5g} and"
        f" {theirs['checks'][0]:.5g}",
        flush=True,
    )


def batch_memory(folder):
    for size in (128, 2048):
        settings = f"init_from={MINILM}", f"data.train={DATA / CAPTIONS}", "data.holdout=0"
        one_step = f"train.batch_size={size}", "train.steps=1"
        run = "finetune", "contrastive", "--workdir", folder / str(size)
        _, peak = time_command(*jaxemb_command(*run, *settings, *one_step))
        print(f"A batch of {size:,}: a peak of {peak / 1e6:,.0f} MB", flush=True)


def search_growth(folder):
    """Ten vectors show what start-up takes."""
    for count in (10, 10, 100_000, 1_000_000):  # The first search compiles.
        path = folder / "vectors.npy"
        vectors = np.lib.format.open_memmap(path, "w+", np.float32, (count, 384))
        for seed, block in zip(itertools.count(), np.array_split(vectors, 10), strict=False):
            block[:] = np.random.default_rng(seed).random(block.shape, np.float32) - 0.5
        vectors.flush()
        command = jaxemb_command("search", "a dog in the snow", "--corpus", path, "-m", MINILM)
        seconds, peak = time_command(*command)
        print(f"{count:,} vectors: {seconds:.1f} s, and a peak of {peak / 1e6:,.0f} MB", flush=True)


def main():
    growth = {"batch_memory": batch_memory, "search_growth": search_growth}
    for name in sys.argv[1:] or ["step", "bertscore", "align", *growth]:
        with tempfile.TemporaryDirectory() as folder:
            growth[name](Path(folder)) if name in growth else race(name)


if __name__ == "__main__":
    serve(lambda task: globals()[task]()) if "--worker" in sys.argv else main()
