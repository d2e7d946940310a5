"""Draw the loss curves of finished runs, each beside the unigram entropy of its held-out text.

python -m benchmarks.quality.curves CHART RUN...
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from jaxemb.pretraining.corpus.token_shards import FLAG_BITS, Corpus
from jaxemb.training.monitoring.metrics import read_metrics


def unigram_entropy(corpus):
    ids = corpus.tokens(np.arange(corpus.size)) >> FLAG_BITS
    shares = np.unique(np.minimum(ids, len(corpus.vocabulary)), return_counts=True)[1] / corpus.size
    return -(shares * np.log(shares)).sum()


def main(chart, *runs):
    figure, panels = plt.subplots(
        1, len(runs), figsize=(4.5 * len(runs), 3.2), layout="constrained", squeeze=False
    )
    for axes, run in zip(panels[0], map(Path, runs), strict=True):
        rows, entropy = read_metrics(run), unigram_entropy(Corpus(run / "corpus" / "eval"))
        print(f"{run.name}: unigram entropy {entropy:.2f}")
        is_masked = "masked_word_loss" in rows[0]
        # ELMo's training loss is a sampled one, which does not compare with the others.
        names = (
            ["masked_word_loss", "eval_masked_word_loss"]
            if is_masked
            else ["eval_forward_loss", "eval_backward_loss"]
        )
        for name in names:
            points = [(row["step"], row[name]) for row in rows if name in row]
            axes.plot(
                *zip(*points, strict=True),
                "o-" if "eval" in name else "-",
                label=name,
                markersize=3,
                linewidth=1,
            )
        axes.axhline(entropy, color="grey", linestyle="--", linewidth=1, label="unigram entropy")
        axes.set(title=run.name, xlabel="step", ylabel="nats", ylim=(None, entropy + 1.2))
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(chart, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
