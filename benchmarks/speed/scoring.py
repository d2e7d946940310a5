"""`jaxemb.score` beside minicons, on minimal pairs.

    pip install minicons
    python -m benchmarks.speed.scoring distilbert/distilgpt2 distilbert/distilbert-base-uncased

A pair is a sentence of UD English train, and a copy with one verb in the wrong number.
"""

import argparse
import gzip
import math
import sys

import numpy as np

from benchmarks.harness import DATA, Worker, compete, serve

SWAPS = {"is": "are", "was": "were", "has": "have", "does": "do"}
SWAPS |= {plural: singular for singular, plural in SWAPS.items()}


def minimal_pairs(count):
    """Each good sentence, followed by its bad one."""
    with gzip.open(DATA / "ud_ewt/en_ewt-ud-train.conllu.gz", "rt", encoding="utf-8") as file:
        lines = [line.removeprefix("# text = ") for line in file if line.startswith("# text =")]
    texts = []
    for words in map(str.split, dict.fromkeys(lines)):
        verbs = [index for index, word in enumerate(words) if word in SWAPS]
        if verbs and 4 <= len(words) <= 12 and all(len(word) < 20 for word in words):
            wrong = [*words[: verbs[0]], SWAPS[words[verbs[0]]], *words[verbs[0] + 1 :]]
            texts += [" ".join(words), " ".join(wrong)]
    assert len(texts) >= 2 * count, f"There are only {len(texts) // 2} pairs."
    return texts[: 2 * count]


def with_jaxemb(name, batch_size):
    import jaxemb

    model = jaxemb.load(name)
    return lambda texts: [row["bits"] for row in jaxemb.score(texts, model)]


def with_minicons(name, batch_size):
    from minicons import scorer

    is_causal = "gpt" in name
    model = (scorer.IncrementalLMScorer if is_causal else scorer.MaskedLMScorer)(name, "cpu")
    # minicons 0.3.39 calls this by a name that transformers 5 has dropped.
    model.tokenizer.batch_encode_plus = model.tokenizer.__call__
    options = {"bos_token": True} if is_causal else {}

    def bits(logs):
        return -logs.sum().item() / math.log(2)

    def score(texts):
        batches = (texts[start : start + batch_size] for start in range(0, len(texts), batch_size))
        return [each for batch in batches for each in model.sequence_score(batch, bits, **options)]

    return score


def make_task(contender, name, pairs, batch_size):
    score = {"jaxemb": with_jaxemb, "minicons": with_minicons}[contender](name, batch_size)
    texts = minimal_pairs(pairs)
    waiting = [texts[:200]]  # the first run only warms up
    return lambda: score(waiting.pop() if waiting else texts)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=32, help="of minicons")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    for name in options.models:
        settings = {"name": name, "pairs": options.pairs, "batch_size": options.batch_size}
        workers = {
            c: Worker(__spec__.name, contender=c, **settings) for c in ("jaxemb", "minicons")
        }
        results = compete(workers, options.rounds).values()
        ours, theirs = (result["seconds"] for result in results)
        bits = np.reshape([result["checks"][0] for result in results], (2, -1, 2))
        verdicts = bits[..., 0] < bits[..., 1]
        print(
            f"{name}: {ours:.1f} s, and {theirs:.1f} s in minicons ({theirs / ours:.2f}x)."
            f" {(verdicts[0] == verdicts[1]).sum()} of {options.pairs} verdicts agree, and"
            f" {verdicts[0].sum()} are right. The largest gap is {np.ptp(bits, axis=0).max():.1e}"
            " bits.",
            flush=True,
        )


if __name__ == "__main__":
    serve(make_task) if "--worker" in sys.argv else main()
