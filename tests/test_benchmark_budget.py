"""The runner of benchmarks/gpu.py, with plain Python programs for cases."""

import fcntl
import json
import sys
import time

from benchmarks.budget import Command, run_all

SLEEP = "import time; time.sleep(30)"


def command(name, code, seconds=30):
    return Command(name, [sys.executable, "-S", "-u", "-c", code], seconds)


def endings(path):
    return {row["case"]: row for row in map(json.loads, path.read_text().splitlines())}


def test_a_case_that_hangs_or_fails_is_recorded_at_once_and_stops_no_other(tmp_path):
    out = tmp_path / "out.jsonl"
    commands = [
        command("hangs", SLEEP, seconds=0.2),
        command("fails", "print('x' * 9999); raise ValueError('the cause')"),
        command("works", f"assert len(open({str(out)!r}).readlines()) == 2"),
    ]
    run_all(commands, 60, out, least=1)
    rows = endings(out)
    assert [row["status"] for row in rows.values()] == ["timed out", "failed", "done"]
    assert rows["hangs"]["seconds"] < 10
    assert rows["fails"]["output"].endswith("ValueError: the cause\n")
    assert len(rows["fails"]["output"]) < 9999


def test_the_budget_cuts_a_case_short_and_skips_the_rest(tmp_path):
    out = tmp_path / "out.jsonl"
    run_all([command("slow", SLEEP), command("late", "")], 0.5, out, least=0.1)
    assert [row["status"] for row in endings(out).values()] == ["timed out", "skipped"]


def test_what_a_case_started_ends_with_it(tmp_path):
    out, lock = tmp_path / "out.jsonl", tmp_path / "lock"
    holds = f"import fcntl, os; file = open({str(lock)!r}, 'w'); fcntl.flock(file, fcntl.LOCK_EX)"
    run_all([command("forks", f"{holds}\nif not os.fork(): exec({SLEEP!r})")], 60, out, least=1)
    assert endings(out)["forks"]["status"] == "done"
    started = time.monotonic()
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # waits for as long as the child lives
    assert time.monotonic() - started < 10
