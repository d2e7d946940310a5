"""Real processes: killed, short of disk, and several at once over loopback."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import jaxemb
from jaxemb.checkpoint.model_files import read_model
from jaxemb.training.monitoring.metrics import read_metrics
from tests.processes import JAXEMB, free_port, last_step, pretrain_arguments, start_host, wait_until
from tests.tiny import (
    ROOT,
    SAMPLE,
    assert_trees_close,
    contents,
    losses,
    sample_sentences,
    steps_kept,
    tiny_config,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _command_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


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


def test_two_hosts_share_their_negatives(exported_bert, tmp_path, monkeypatch):
    texts = sample_sentences()[:32]
    pairs = [json.dumps({"anchor": text[:15], "positive": text[10:40]}) for text in texts]
    (tmp_path / "pairs.jsonl").write_text("\n".join(pairs))
    settings = {"init_from": exported_bert, "data.train": tmp_path / "pairs.jsonl"}
    settings |= {"task.dropout": 0, "train.steps": 3, "train.batch_size": 8, "train.log_every": 1}
    expected = losses(jaxemb.finetune("contrastive", tmp_path / "one", settings))
    monkeypatch.setenv("JAXEMB_PORT", str(free_port()))
    assignments = [f"{key}={value}" for key, value in settings.items()]
    job = "finetune", "contrastive", "--workdir", tmp_path / "two", "train.accumulation=2"
    subprocess.run([ROOT / "launch/local.sh", "2", *job, *assignments], check=True, timeout=300)
    assert len(expected) == 3
    assert losses(read_metrics(tmp_path / "two")) == pytest.approx(expected, abs=1e-4)


# As on a TPU, where the chips' layout gives the process index, and the launcher the distributed id.
RENUMBERED = """
from jax._src import xla_bridge
from jaxemb.cli.main import main
make_client = xla_bridge.xla_client.make_cpu_client
def renumbered(node_id, **rest):
    return make_client(node_id=1 - node_id, **rest)
xla_bridge.xla_client.make_cpu_client = renumbered
try:
    main()
finally:
    import jax, sys
    print("process index", jax.process_index(), file=sys.stderr)
"""


def test_a_pod_saves_on_a_hangup_and_resumes(tmp_path):
    changes = {"train": {"steps": 100, "checkpoint_every": 100, "sharding": "fsdp"}}
    expected = losses(jaxemb.pretrain(tiny_config("bert"), tmp_path / "one", changes))
    folder = tmp_path / "pod"
    arguments = pretrain_arguments("bert", folder, **changes)

    def start_pod():
        port = free_port()
        return [start_host(n, port, arguments, [sys.executable, "-c", RENUMBERED]) for n in (0, 1)]

    def finish(pod, status):
        errors = [host.communicate(timeout=300)[1] for host in pod]
        assert [host.returncode for host in pod] == [status, status], errors
        assert "process index 1" in errors[0] and "process index 0" in errors[1]

    pod = start_pod()
    wait_until(lambda: last_step(folder) > 3, pod[0])
    for host in pod:
        host.send_signal(signal.SIGHUP)
    finish(pod, 128 + signal.SIGHUP)
    stopped = last_step(folder)
    assert stopped < 100 and steps_kept(folder) == [stopped]

    finish(start_pod(), 0)
    assert f"Resuming from step {stopped}:" in (folder / "run.log").read_text()
    assert losses(read_metrics(folder)) == pytest.approx(expected, abs=1e-3)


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


FAILS = """
from jaxemb.cli.main import main
from jaxemb.pretraining.corpus_trainer import CorpusTrainer
batch = CorpusTrainer._batch
CorpusTrainer._batch = lambda *given: batch(*given) if given[-1] < 30 else 1 / 0
main()
"""


@pytest.mark.parametrize("failing", [0, 1])
def test_any_error_on_one_host_ends_all_and_names_it(tmp_path, failing):
    port, arguments = free_port(), pretrain_arguments("bert", tmp_path / "run", train={"steps": 99})
    programs = {failing: [sys.executable, "-c", FAILS], 1 - failing: JAXEMB}
    hosts = {number: start_host(number, port, arguments, programs[number]) for number in (0, 1)}
    errors = {number: host.communicate(timeout=200)[1] for number, host in hosts.items()}
    assert [host.returncode for host in hosts.values()] == [1, 1]
    assert re.search(rf"Error: On host {failing} \(.*\): ZeroDivisionError", errors[1 - failing])
    assert "ZeroDivisionError" in (tmp_path / "run/run.log").read_text()
    assert "Traceback" in errors[failing] and "Traceback" not in errors[1 - failing]


def test_sigterm_ends_hosts_that_are_not_yet_training(tmp_path):
    waits = FAILS.replace(
        "main()", "CorpusTrainer.init = lambda _: __import__('time').sleep(99); main()"
    )
    port, arguments = free_port(), pretrain_arguments("bert", tmp_path / "run")
    hosts = [start_host(n, port, arguments, [sys.executable, "-c", waits]) for n in (0, 1)]
    wait_until((tmp_path / "run/model.json").exists, hosts[0])
    for host in hosts[::-1]:
        host.terminate()
        host.communicate(timeout=20)
        assert host.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_preparation_leaves_no_worker_and_resumes(runs, tmp_path, command, number):
    for shard in range(8):
        (tmp_path / f"{shard}.txt").write_text(Path(SAMPLE).read_text() * 500)
    settings = [f"data.train={tmp_path}/*.txt", f"vocabulary.path={runs('bert')}"]
    arguments, output = ["prepare", "bert-tiny", *settings, "-o"], tmp_path / "corpus"
    process = psutil.Popen(
        [*JAXEMB, *arguments, output], env=os.environ | {"LOKY_MAX_CPU_COUNT": "2"}
    )
    wait_until(lambda: list(output.glob("_unfinished/*.0.receipt")), process)
    workers = process.children(recursive=True)
    process.send_signal(number)
    process.wait()
    _, left = psutil.wait_procs(workers, timeout=20)
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)
    assert "are done already" in command(*arguments, output).stderr
    command(*arguments, tmp_path / "unbroken", env={"LOKY_MAX_CPU_COUNT": "1"})
    assert contents(output) == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("kilobytes", [250, 1000])
def test_a_full_disk_takes_one_line_and_leaves_the_last_checkpoint(tmp_path, kilobytes):
    disk = tmp_path / "disk"
    disk.mkdir()
    arguments = [*JAXEMB, *pretrain_arguments("bert", disk / "../run")[:3], str(disk / "run")]
    mount = f"mount -t tmpfs -o size={kilobytes}k none {disk}"
    script = f'{mount} && "$@"; cp -r {disk}/run {tmp_path}/copy'
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    ran = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *arguments], capture_output=True, text=True
    )
    _, error = ran.stderr.splitlines()
    assert "the disk is full." in error
    assert ("The checkpoint of step" in error) == (kilobytes == 1000)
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
