"""A checkpoint leaves the host program's logging as it was, whether or not it fails."""

import logging
import subprocess
import sys
import threading
import warnings

import pytest
from etils import epath

import jaxemb
from jaxemb.checkpoint import arrays, orbax_logs

LOGGERS = [logging.getLogger(name) for name in ("absl", "asyncio")]


def fail_to_load(folder):
    arrays.load_trees(folder, {"params": None})


def fail_to_start(folder):
    (folder / "file").touch()
    arrays.Checkpointer(epath.Path(folder / "file/run"), keep=1, every=None, also=())


def wait_for_timers():
    for thread in threading.enumerate():
        if getattr(getattr(thread, "function", None), "__module__", "") == orbax_logs.__name__:
            thread.join()


@pytest.mark.parametrize("fail", [fail_to_load, fail_to_start])
def test_a_failure_silences_no_logger(tmp_path, monkeypatch, caplog, fail):
    monkeypatch.setattr(arrays, "_RETRY_SECONDS", ())
    monkeypatch.setattr(orbax_logs, "_SECONDS_TO_WIND_DOWN", 0.1)

    def state():
        wait_for_timers()
        return [(each.level, list(each.filters)) for each in LOGGERS], list(warnings.filters)

    before = state()
    with pytest.raises(jaxemb.JaxembError):
        fail(tmp_path)
    for logger in LOGGERS:
        logger.error("The program's own")
    assert caplog.messages.count("The program's own") == 2
    assert state() == before


PROGRAM = """
import logging, sys, numpy
from jaxemb.checkpoint import arrays
arrays.save_trees(sys.argv[1], {"params": {"a": numpy.ones(2, "f4")}})
logging.basicConfig(format="mine: %(message)s")
logging.warning("hello")
"""


@pytest.mark.slow
def test_a_program_can_still_set_up_its_logging(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "saved"]
    assert subprocess.run(command, capture_output=True, text=True).stderr == "mine: hello\n"
