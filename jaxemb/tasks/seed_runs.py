"""One fine-tuning with several seeds: a run for each, and the mean and spread of their scores."""

import html
import json
from collections.abc import Callable, Sequence

import numpy as np

from jaxemb.devices import hosts
from jaxemb.errors import ConfigError
from jaxemb.formats.results import Table, cell_text, html_table
from jaxemb.progress import say
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import check_unused, write_files
from jaxemb.training.config_changes import Changes
from jaxemb.training.run_folder import MANIFEST, RunFolder

SUMMARY = "seeds.json"
_NOT_SCORES = ("seed", "step", "folder")
# All seeds must share these keys. The last decides how many checkpoints the best is picked from.
_SHARED = ("optimizer.", "train.steps", "train.dtype", "train.checkpoint_every")


class Seeds(Table):
    """A row for each seed: its best checkpoint's `step` and scores, and its `folder`."""

    @property
    def mean(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self._scores().items()}

    @property
    def std(self) -> dict[str, float]:
        """The sample standard deviation, which divides by one less than the number of seeds."""
        return {name: float(values.std(ddof=1)) for name, values in self._scores().items()}

    def _scores(self) -> dict[str, np.ndarray]:
        names = [name for name in self[0] if name not in _NOT_SCORES]
        return {name: np.array([row[name] for row in self], np.float64) for name in names}

    def with_summary(self) -> list[dict[str, object]]:
        """The rows, and then one for the mean and one for the spread."""
        blank = dict.fromkeys(self[0], "")
        return [*self, {**blank, "seed": "mean", **self.mean}, {**blank, "seed": "std", **self.std}]

    def _repr_html_(self) -> str:
        if len(self) < 2:
            return super()._repr_html_()
        rows = self.with_summary()
        cells = ([html.escape(cell_text(value)) for value in row.values()] for row in rows)
        return html_table(list(rows[0]), cells, len(rows))


def run_seeds(
    seeds: Sequence[int], workdir: Name, train: Callable[[int, RunFolder], dict[str, float]]
) -> Seeds:
    """`train` finishes the run for a seed, and gives its best step and the scores there."""
    # Marked as a job of its own, so that a single run and a set of seeds never share a folder.
    parent = RunFolder(workdir, "finetune seeds=N")
    runs = {seed: RunFolder(parent.root / f"seed-{seed}", "finetune") for seed in seeds}
    with parent.locked():
        if hosts.is_leader() and not (parent.root / MANIFEST).exists():
            check_unused(parent.root / SUMMARY)
            parent.begin()
        # Runs that have begun go first, so that a changed setting is refused before any training.
        order = sorted(seeds, key=lambda seed: not runs[seed].has_checkpoint)
        scores = {}
        for number, seed in enumerate(order, 1):
            if hosts.is_leader():
                say(f"Seed {seed} ({number} of {len(seeds)}), in {runs[seed].root}.")
            scores[seed] = train(seed, runs[seed])
        table = Seeds({"seed": s, **scores[s], "folder": str(runs[s].root)} for s in seeds)
        if hosts.is_leader():
            summary = {"runs": table, "mean": table.mean, "std": table.std}
            write_files(parent.root, {SUMMARY: json.dumps(summary, indent=2) + "\n"})
    return table


def check_comparable(changes: Changes, folder: object) -> None:
    for key, (old, new) in changes.items():
        if key.startswith(_SHARED):
            raise ConfigError(
                f"The run in {folder} has {key}={old}, not {new}. A mean over seeds needs the same"
                " settings for all: use that value, or another folder."
            )
