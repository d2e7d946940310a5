"""A run's record: metrics.jsonl, and the same numbers for TensorBoard."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxemb.formats.results import Table
from jaxemb.storage.paths import Name, locate
from jaxemb.storage.writing import write_files, writing

# tensorboardX sets this variable when it is imported, and a library leaves its process alone.
_had_crc_mode = "CRC32C_SW_MODE" in os.environ
from tensorboardX.event_file_writer import EventsWriter  # noqa: E402
from tensorboardX.proto.event_pb2 import Event  # noqa: E402

if not _had_crc_mode:
    os.environ.pop("CRC32C_SW_MODE", None)

METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"


def read_metrics(folder: Name) -> Table:
    return read_rows(locate(folder) / METRICS)


def read_rows(name: Name) -> Table:
    """The whole rows of a run's JSON Lines file. A kill can leave the last one cut short."""
    rows = []
    path = locate(name)
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return Table(row for row in rows if isinstance(row, dict) and "step" in row)


class MetricsLog:
    def __init__(self, folder: Path, step: int, track: Callable[[dict[str, Any]], None]):
        """Forget what was logged after `step`, since those steps will run again."""
        self._track = track
        self._path = folder / METRICS
        self._board_folder = folder / TENSORBOARD
        kept = [json.dumps(row) + "\n" for row in read_metrics(folder) if row["step"] <= step]
        write_files(folder, {METRICS: "".join(kept)})
        # SummaryWriter is not used, since its thread would die unseen on a full disk.
        with writing(self._board_folder):
            self._board_folder.mkdir(exist_ok=True)
            self._board = EventsWriter(str(self._board_folder / "events"), f".{os.getpid()}")
        self._add_event(step + 1, session_log={"status": "START"})

    def _add_event(self, step: int, **content: Any) -> None:
        with writing(self._board_folder):
            self._board.write_event(Event(wall_time=time.time(), step=step, **content))
            self._board.flush()  # Otherwise TensorBoard would lag.

    def write(self, step: int, values: dict[str, float]) -> None:
        # JSON has no NaN.
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with writing(self._path), self._path.open("a") as file:
            file.write(json.dumps({"step": step, **row, "time": round(time.time(), 3)}) + "\n")
        self._track({"step": step, **row})
        scalars = [{"tag": k, "simple_value": v} for k, v in row.items() if v is not None]
        self._add_event(step, summary={"value": scalars})

    def flush(self) -> None:
        with writing(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        with writing(self._board_folder):
            self._board.close()
