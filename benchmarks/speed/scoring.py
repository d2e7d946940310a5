"""`jaxemb.evaluate` beside minicons, on the first pairs of each of BLiMP's 67 paradigms.

python -m benchmarks.speed.scoring distilbert/distilgpt2
python -m benchmarks.speed.scoring distilbert/distilbert-base-uncased --pairs 3
"""

import argparse
import gzip
import json
import operator
import sys

import numpy as np

from benchmarks.harness import DATA, Worker, compete, serve

PAIRS_OF_A_PARADIGM = 100


def minimal_pairs(count):
    """Each is its own phenomenon, so that its verdict shows."""
    with gzip.open(DATA / "blimp/sample.jsonl.gz", "rt", encoding="utf-8") as file:
        pairs = [json.loads(line) | {"linguistics_term": f"{n:05}"} for n, line in enumerate(file)]
    return [pair for n, pair in enumerate(pairs) if n % PAIRS_OF_A_PARADIGM < count]


def with_jaxemb(name, batch_size):
    import jaxemb

    model = jaxemb.load(name)

    def verdicts(pairs):
        sections = jaxemb.evaluate(pairs, model)["sections"]
        return [bool(section["accuracy"]) for section in sections.values()]

    return verdicts


def with_minicons(name, batch_size):
    from minicons import scorer

    is_causal = "bert" not in name.rpartition("/")[2]
    kind = scorer.IncrementalLMScorer if is_causal else scorer.MaskedLMScorer
    model = kind(name, "cpu", dtype="float32")
    # minicons 0.3.39 calls this by a name that transformers 5 has dropped.
    model.tokenizer.batch_encode_plus = model.tokenizer.__call__
    options = {"bos_token": True} if is_causal else {}

    def scores(texts):
        for start in range(0, len(texts), batch_size):
            batch = texts[start : start + batch_size]
            yield from model.sequence_score(batch, lambda logs: logs.sum().item(), **options)

    def verdicts(pairs):
        good, bad = (scores([pair[f"sentence_{key}"] for pair in pairs]) for key in ("good", "bad"))
        return list(map(operator.gt, good, bad))

    return verdicts


def make_task(contender, name, pairs, batch_size):
    verdicts = {"jaxemb": with_jaxemb, "minicons": with_minicons}[contender](name, batch_size)
    waiting = [minimal_pairs(1)]  # the first run only warms up
    timed = minimal_pairs(pairs)
    return lambda: verdicts(waiting.pop() if waiting else timed)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--pairs", type=int, default=PAIRS_OF_A_PARADIGM, help="of each")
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
        verdicts = np.array([result["checks"][0] for result in results])
        print(
            f"{name}: {ours:.1f} s, and {theirs:.1f} s in minicons ({theirs / ours:.2f}x)."
            f" {(verdicts[0] == verdicts[1]).sum():,} of {len(verdicts[0]):,} verdicts agree."
            f" The accuracy is {verdicts[0].mean():.4f}.",
            flush=True,
        )


if __name__ == "__main__":
    serve(make_task) if "--worker" in sys.argv else main()
