"""Running commands one at a time, each within its own time and all within a total."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

GRACE = 5  # seconds for a killed process to go. One that is stuck in a driver may never do so
TAIL = 3000  # bytes of a failed command's output that are kept


class Command(NamedTuple):
    name: str
    arguments: list[str]
    seconds: float


def append(path: Path, row: dict) -> None:
    with path.open("a") as file:
        print(json.dumps(row), file=file)


def run_one(arguments: list[str], seconds: float) -> dict:
    """How a command ended. Whatever it started is killed too, however it ended."""
    started = time.monotonic()
    # A pipe would stay open for as long as any of the command's children lived.
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(arguments, start_new_session=True, **streams)
        try:
            code = process.wait(seconds)
            ending = {"status": "failed", "exit_code": code} if code else {"status": "done"}
        except subprocess.TimeoutExpired:
            ending = {"status": "timed out"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        if ending["status"] != "done":
            log.seek(max(log.seek(0, os.SEEK_END) - TAIL, 0))
            ending["output"] = log.read().decode(errors="replace")
    return ending | {"seconds": round(time.monotonic() - started, 1)}


def run_all(commands: list[Command], budget: float, out: Path, least: float) -> None:
    """Append each command's ending to `out`. None starts with less than `least` seconds left."""
    deadline = time.monotonic() + budget
    for name, arguments, seconds in commands:
        left = deadline - time.monotonic()
        skipped = {"status": "skipped", "seconds": 0}
        ending = run_one(arguments, min(seconds, left)) if left >= least else skipped
        append(out, {"case": name, **ending})
        print(f"{name}: {ending['status']}, {ending['seconds']:.0f} s", flush=True)
