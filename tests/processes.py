"""Starting real jaxemb processes, and waiting on them."""

import os
import socket
import subprocess
import sys
import time

import yaml

from jaxemb.config import override
from jaxemb.training.monitoring.metrics import read_metrics
from tests.tiny import tiny_config

JAXEMB = [sys.executable, "-m", "jaxemb"]


def pretrain_arguments(kind, folder, **changes):
    config = folder.with_suffix(".yaml")
    config.write_text(yaml.safe_dump(override(tiny_config(kind), changes)))
    return ["pretrain", str(config), "--workdir", str(folder)]


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def last_step(folder):
    return max((row["step"] for row in read_metrics(folder)), default=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_host(number, port, arguments, program=JAXEMB, cwd=None, **variables):
    settings = {"COORDINATOR": f"127.0.0.1:{port}", "NUM_PROCESSES": "2", "PROCESS_ID": str(number)}
    env = os.environ | variables | {f"JAXEMB_{name}": value for name, value in settings.items()}
    pipes = {"stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*program, *arguments], env=env, cwd=cwd, **pipes)
