"""Real signals, sent to a command that is in the middle of writing its output."""

import signal
import subprocess
import sys

import pytest

SCRIPT = """
import signal, sys, time
from jaxemb.cli import main, stopping
from jaxemb.storage.writing import new_file

def ready():
    print(flush=True)
    time.sleep(60)

class Finalized:
    def __del__(self):  # Python drops an exception that is raised here
        ready()

def finalizer():
    Finalized()
    time.sleep(60)

def native_call():
    import hashlib
    stopping._GRACE_SECONDS = 0.5
    print(flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2_000_000_000)

def saving():
    stopping._GRACE_SECONDS = 0.2
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    print(flush=True)
    while not received:
        time.sleep(0.01)
    time.sleep(0.6)

def command(prog_name):
    with new_file("new/labels.csv") as temporary:
        temporary.write_text("private")
        globals()[sys.argv[1]]()

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
main.app = command
main.main()
"""


def exit_status(folder, activity, number):
    words = [sys.executable, "-c", SCRIPT, activity]
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(number)
            return process.wait(timeout=30)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("activity", "number"),
    [("ready", signal.SIGHUP), ("finalizer", signal.SIGTERM), ("finalizer", signal.SIGINT)],
)
def test_a_signal_stops_a_command_and_nothing_is_left(tmp_path, activity, number):
    assert exit_status(tmp_path, activity, number) == 128 + number
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_long_native_call_does_not_outlast_sigterm(tmp_path):
    (tmp_path / "new").mkdir()
    assert exit_status(tmp_path, "native_call", signal.SIGTERM) == 143
    assert not list((tmp_path / "new").iterdir())


@pytest.mark.slow
def test_a_job_with_its_own_handler_has_time_to_save(tmp_path):
    assert exit_status(tmp_path, "saving", signal.SIGTERM) == 0
    assert (tmp_path / "new/labels.csv").exists()
