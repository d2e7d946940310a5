"""The result of fine-tuning with several seeds: each one's scores, with the mean and spread."""

import html

import numpy as np

from jaxemb.errors import ConfigError
from jaxemb.formats.results import Table, cell_text, html_table
from jaxemb.training.config_changes import Changes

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


def check_comparable(changes: Changes, folder: object) -> None:
    for key, (old, new) in changes.items():
        if key.startswith(_SHARED):
            raise ConfigError(
                f"The run in {folder} has {key}={old}, not {new}. A mean over seeds needs the same"
                " settings for all: use that value, or another folder."
            )
