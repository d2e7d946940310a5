"""A run's record: metrics.jsonl, and the same numbers for TensorBoard and Weights & Biases."""

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxemb.errors import ConfigError, first_line, needs_extra
from jaxemb.formats.results import Table
from jaxemb.storage.paths import Name, locate
from jaxemb.storage.writing import write_files, writing
from jaxemb.training.job_config import JobConfig
from jaxemb.training.run_folder import METRICS, TENSORBOARD, RunFolder, read_rows


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    """tensorboardX would set a variable, and spend seconds importing PyTorch for an annotation."""
    had_crc_mode = "CRC32C_SW_MODE" in os.environ
    hides_torch = "torch" not in sys.modules
    if hides_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hides_torch:
            del sys.modules["torch"]
        if not had_crc_mode:
            os.environ.pop("CRC32C_SW_MODE", None)


with _without_side_effects():
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event


def read_metrics(folder: Name) -> Table:
    return read_rows(locate(folder) / METRICS)


class MetricsLog:
    def __init__(self, folder: Path, step: int, track: Callable[[dict[str, Any]], None]):
        """Forget what was logged after `step`, since those steps will run again."""
        self._track = track
        self._path = folder / METRICS
        self._board_folder = folder / TENSORBOARD
        earlier = read_metrics(folder) if step else []
        kept = [json.dumps(row) + "\n" for row in earlier if row["step"] <= step]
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


@contextlib.contextmanager
def tracker(config: JobConfig, run: RunFolder) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function to give each row to. A run that resumes keeps its W&B run."""
    if not config.train.wandb:
        yield lambda row: None
        return
    with needs_extra("wandb"):
        import wandb
    try:
        tracked = wandb.init(
            project=config.train.wandb,
            name=run.root.name,
            id=run.identity(),
            resume="allow",
            config=config.model_dump(mode="json"),
            allow_val_change=True,
            dir=run.local,
        )
    except wandb.Error as error:
        raise ConfigError(f"train.wandb: {first_line(error)}.") from None
    with tracked:
        # W&B's own step cannot decrease, and a resumed run repeats the steps since its checkpoint.
        tracked.define_metric("*", step_metric="step")
        yield tracked.log
