"""The chart and the table of the runs that measure.py has kept.

python -m benchmarks.learning.report FOLDER CHART
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.learning.recipes import RECIPES

DRAWN = {"adamw": ("AdamW, tuned", "grey"), "recipe": ("The recipe", "C0")}
AXES = {"seconds": ("CPU-seconds", 1), "tokens": ("Millions of tokens", 1e6)}


def runs_of(folder, recipe):
    """One for each seed."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{recipe} seed=*.json"))]


def row(recipe, runs):
    ends = [run["curve"][-1] for run in runs]
    whole = [run["test"] for run in runs if run["test"]]
    return [
        f"`{recipe}`",
        f"{ends[0]['tokens'] / 1e6:.2f}M",
        f"{statistics.fmean(end['seconds'] for end in ends):.0f}",
        f"{statistics.fmean(end['valid'] for end in ends):.3f}",
        ", ".join(f"{end['test']:.3f}" for end in ends),
        f"{statistics.fmean(whole):.3f}" if whole else "",
    ]


def draw(folder, chart):
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained", sharey=True)
    for axes, (key, (title, unit)) in zip(panels, AXES.items(), strict=True):
        for recipe, (label, colour) in DRAWN.items():
            first_masked = 1 if RECIPES[recipe].get("objective.causal_start") else 0
            for seed, run in enumerate(runs_of(folder, recipe)):
                curve = run["curve"][first_masked:]
                points = [point[key] / unit for point in curve], [point["test"] for point in curve]
                axes.plot(*points, "o-", color=colour, markersize=3, label=None if seed else label)
        final = statistics.fmean(run["curve"][-1]["test"] for run in runs_of(folder, "adamw"))
        axes.axhline(final, color="grey", linestyle=":", linewidth=1)
        axes.set(xlabel=title, xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Masked loss on the test set")
    panels[0].legend(frameon=False)
    figure.savefig(chart, dpi=110)


def main(folder, chart):
    print("| Run | Tokens | CPU-seconds | Valid | Test, by seed | Whole test |")
    for recipe in RECIPES:
        if runs := runs_of(Path(folder), recipe):
            print(f"| {' | '.join(row(recipe, runs))} |")
    draw(Path(folder), chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
