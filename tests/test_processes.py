"""Real processes: killed, short of disk, and several at once over loopback."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

import jaxemb
from jaxemb.checkpoint.sources import read_model
from jaxemb.config import override
from jaxemb.training.metrics import read_metrics
from tests.tiny import ROOT, SAMPLE, assert_trees_close, losses, tiny_config

pytestmark = pytest.mark.slow
JAXEMB = [sys.executable, "-m", "jaxemb"]


@pytest.fixture(autouse=True)
def _command_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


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


def test_kills_at_random_moments_change_nothing(kind, tmp_path, command):
    train = {"steps": 100, "checkpoint_every": 10}
    assert command(*pretrain_arguments(kind, tmp_path / "whole", train=train)).returncode == 0
    folder, chance = tmp_path / "killed", random.Random(0)
    arguments = pretrain_arguments(kind, folder, train=train)

    def is_saving():
        return any((folder / "checkpoints").glob("*tmp*"))

    torn_saves = 0
    for attempt, step in enumerate(range(15, 80, 25)):
        process = subprocess.Popen([*JAXEMB, *arguments])
        target = step + chance.randrange(10)
        wait_until(lambda: last_step(folder) >= target and (attempt % 2 or is_saving()), process)  # noqa: B023
        process.kill()
        process.wait()
        torn_saves += is_saving()
    assert torn_saves
    assert command(*arguments).returncode == 0
    rows = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    assert losses(rows) == losses(read_metrics(tmp_path / "whole"))
    assert_trees_close(read_model(folder).params, read_model(tmp_path / "whole").params, 0)


def test_two_hosts_match_one_and_hand_over_to_it(kind, tmp_path, monkeypatch):
    changes = {
        "train": {"steps": 100, "checkpoint_every": 20, "sharding": "fsdp"},
        "data": {"eval": SAMPLE},
    }
    expected = losses(jaxemb.pretrain(tiny_config(kind), tmp_path / "one", changes))
    folder = tmp_path / "two"
    monkeypatch.setenv("JAXEMB_PORT", str(free_port()))
    process = subprocess.Popen(
        [ROOT / "launch/local.sh", "2", *pretrain_arguments(kind, folder, **changes)]
    )
    wait_until(lambda: last_step(folder) > 25, process)
    process.terminate()
    assert process.wait(120) == 128 + signal.SIGTERM
    stopped = last_step(folder)
    assert (folder / "checkpoints" / str(stopped)).is_dir()
    assert losses(read_metrics(folder)) == pytest.approx(expected[:stopped], abs=1e-4)
    assert losses(jaxemb.pretrain(tiny_config(kind), folder, changes)) == pytest.approx(
        expected, abs=1e-3
    )


def start_host(number, port, arguments):
    settings = {"COORDINATOR": f"127.0.0.1:{port}", "NUM_PROCESSES": "2", "PROCESS_ID": str(number)}
    env = os.environ | {f"JAXEMB_{name}": value for name, value in settings.items()}
    return subprocess.Popen([*JAXEMB, *arguments], env=env, stderr=subprocess.PIPE, text=True)


def test_a_host_that_never_starts_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXEMB_START_TIMEOUT", "2")
    host = start_host(0, free_port(), pretrain_arguments("bert", tmp_path / "run"))
    assert "not all hosts reached the coordinator" in host.communicate(timeout=120)[1]
    assert host.returncode == 1


def test_hosts_that_share_no_folder_are_told(tmp_path):
    port = free_port()
    for host in [
        start_host(n, port, pretrain_arguments("bert", tmp_path / str(n))) for n in range(2)
    ]:
        assert "do not share the folder" in host.communicate(timeout=120)[1]


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    arguments = [
        *JAXEMB,
        *pretrain_arguments("bert", disk / "../run")[:2],
        "--workdir",
        str(disk / "run"),
    ]
    script = f'mount -t tmpfs -o size=1000k none {disk} && "$@"; cp -r {disk}/run {tmp_path}/copy'
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    ran = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *arguments], capture_output=True, text=True
    )
    assert "Traceback" not in ran.stderr
    assert "the disk is full. The checkpoint of step" in ran.stderr
    assert len(losses(jaxemb.pretrain(tiny_config("bert"), tmp_path / "copy"))) == 12


def test_a_killed_embedding_job_resumes(runs, kind, tmp_path, command):
    (tmp_path / "in.txt").write_text(Path(SAMPLE).read_text() * 200)
    arguments = ["embed", str(tmp_path / "in.txt"), "-m", str(runs(kind)), "-o"]
    assert command(*arguments, tmp_path / "whole.h5").returncode == 0
    process = subprocess.Popen([*JAXEMB, *arguments, tmp_path / "out.h5"])
    wait_until(lambda: len(list(tmp_path.glob("out.h5.partial/*.npz"))) > 2, process)
    process.kill()
    process.wait()
    assert not (tmp_path / "out.h5").exists()
    assert command(*arguments, tmp_path / "out.h5", "--resume").returncode == 0
    assert (tmp_path / "out.h5").read_bytes() == (tmp_path / "whole.h5").read_bytes()


def test_hosts_embed_their_shares(runs, models, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXEMB_PORT", str(free_port()))
    arguments = ["embed", SAMPLE, "-m", runs("bert"), "-o", tmp_path / "out.parquet"]
    subprocess.run([ROOT / "launch/local.sh", "2", *arguments], check=True, timeout=300)
    assert len(list(tmp_path.glob("out.part-*-of-002.parquet"))) == 2
    expected = models("bert").embed(Path(SAMPLE).read_text().splitlines())
    for found, whole in zip(jaxemb.read_embeddings(tmp_path / "out.*"), expected, strict=True):
        assert (found.line, found.words) == (whole.line, whole.words)
        np.testing.assert_allclose(found.vectors, whole.vectors, atol=1e-4)
