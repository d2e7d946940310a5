"""From raw text in a bucket to vectors in it, through killed workers and a killed host."""

import gzip
import subprocess

import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint.arrays import saved_steps
from jaxemb.pretraining.prepare import prepare
from jaxemb.training.monitoring.metrics import read_metrics
from tests.processes import JAXEMB, free_port, pretrain_arguments, start_host, wait_until
from tests.tiny import contents, losses

pytestmark = [pytest.mark.slow, pytest.mark.bucket]


def start_hosts(folder, arguments):
    """Two, each with a new home, cache, temporary folder and current folder of its own."""
    port, hosts = free_port(), []
    for number in range(2):
        (own := folder / str(number)).mkdir(parents=True)
        places = dict.fromkeys(("HOME", "TMPDIR", "JAXEMB_CACHE"), str(own))
        hosts.append(start_host(number, port, arguments, cwd=own, **places))
    return hosts


def finish(processes):
    for process in processes:
        told = process.communicate(timeout=400)[1]
        assert process.returncode == 0, told


def test_the_whole_job(kind, bucket, dask, test_data, tmp_path, command):
    # Two copies of WikiText-2 are enough to be read in blocks, as a large corpus is.
    packed = test_data / "data/wikitext2/wiki.train.shuffled.tokens.gz"
    lines = gzip.decompress(packed.read_bytes()).splitlines(keepends=True) * 2
    (raw := tmp_path / "raw").mkdir()
    for shard, start in enumerate(range(0, len(lines), 3000)):
        content = gzip.compress(b"".join(lines[start : start + 3000]), 1)
        for folder in (raw, bucket / "raw"):
            (folder / f"{shard:02}.txt.gz").write_bytes(content)

    changes = {
        "vocabulary": {"size": 1000, "sample": 0.05},
        "train": {"steps": 150, "checkpoint_every": 30, "sharding": "fsdp"},
    }
    config = pretrain_arguments(kind, tmp_path / "config", **changes)[1]
    scheduler, workers = dask
    corpus, text = bucket / "corpus", f"data.train={bucket}/raw/*.gz"
    words = [*JAXEMB, "prepare", config, "-o", corpus, text, "--scheduler", scheduler]
    preparing = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: len(list(corpus.glob("part-*"))) > 3, preparing)
    workers[0].kill()
    assert not (corpus / "corpus.json").exists()
    finish([preparing])
    here = prepare(config, tmp_path / "corpus", {"data.train": raw})
    assert here.block_tokens and contents(corpus) == contents(here.folder)

    run = bucket / "run"
    arguments = ["pretrain", config, "--workdir", str(run), f"data.train={corpus}"]
    hosts = start_hosts(tmp_path / "first", arguments)
    wait_until(lambda: saved_steps(run / "checkpoints"), hosts[0])
    hosts[0].kill()
    hosts[1].communicate(timeout=200)
    assert hosts[1].returncode != 0 and saved_steps(run / "checkpoints")[-1] < 150
    finish(start_hosts(tmp_path / "second", arguments))
    assert "Resuming from step" in (run / "run.log").read_text()

    unbroken = ["pretrain", config, "--workdir", str(tmp_path / "run"), f"data.train={here.folder}"]
    finish(start_hosts(tmp_path / "third", unbroken))
    expected = losses(read_metrics(tmp_path / "run"))
    assert len(expected) == 150 and losses(read_metrics(run)) == expected

    texts = ["We sat on the bank.", "The bank said no."]
    for number, line in enumerate(texts):
        (bucket / f"new/{number}.txt").write_text(line)
    ran = command(
        "embed", bucket / "new", "-m", run, "-o", bucket / "out", "--scheduler", scheduler
    )
    assert ran.returncode == 0, ran.stderr
    local = jaxemb.load(tmp_path / "run").embed(texts)
    for found, wanted in zip(jaxemb.read_embeddings(bucket / "out"), local, strict=True):
        np.testing.assert_allclose(found.vectors, wanted.vectors, atol=1e-5)
