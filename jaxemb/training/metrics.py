"""A run's record: metrics.jsonl, and the same numbers for TensorBoard."""

import json
import math
import os
from pathlib import Path

from jaxemb.formats.results import Table
from jaxemb.formats.storage import write_files, writing

METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"


def read_metrics(folder: Path) -> Table:
    """The rows that are whole. A kill can tear the last."""
    rows = []
    path = folder / METRICS
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return Table(row for row in rows if isinstance(row, dict) and "step" in row)


class MetricsLog:
    def __init__(self, folder: Path, step: int):
        """Forget what was logged after `step`, since those steps will run again."""
        from tensorboardX import SummaryWriter

        self._path = folder / METRICS
        kept = [json.dumps(row) + "\n" for row in read_metrics(folder) if row["step"] <= step]
        write_files(folder, {METRICS: "".join(kept)})
        with writing(folder / TENSORBOARD):
            self._board = SummaryWriter(
                str(folder / TENSORBOARD), purge_step=step + 1, filename_suffix=f".{os.getpid()}"
            )

    def write(self, step: int, values: dict[str, float]) -> None:
        # JSON has no NaN.
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with writing(self._path), self._path.open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        for name, value in row.items():
            if value is not None:
                self._board.add_scalar(name, value, step)

    def flush(self) -> None:
        with writing(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())
            self._board.flush()

    def close(self) -> None:
        with writing(self._path.parent / TENSORBOARD):
            self._board.close()
