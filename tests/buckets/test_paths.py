"""Wherever a path is taken, one in a bucket is."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from etils import epath

import jaxemb
from jaxemb.checkpoint.arrays import saved_steps
from jaxemb.cli.main import app
from jaxemb.formats.sources import find_sources
from jaxemb.pretraining.prepare import prepare
from jaxemb.storage.locks import FolderLock
from jaxemb.storage.paths import filesystem
from jaxemb.training.monitoring.metrics import read_metrics
from tests.tiny import ROOT, SAMPLE, losses, tiny_config, train

pytestmark = [pytest.mark.slow, pytest.mark.bucket]
TEXT, EVAL = "We sat on the bank.", {"data.eval": SAMPLE}


def upload(local, path):
    filesystem(path).put(str(local), str(path), recursive=True)
    return path


def jaxemb_command(*words):
    assert not app(list(map(str, words)), standalone_mode=False)


@pytest.mark.parametrize("end", [b"\r", b"\n", b"\r\n"])
def test_the_emulator_keeps_a_last_byte(bucket, tmp_path, end):
    """A checkpoint's index ends in a checksum, so any byte comes last in some run."""
    (tmp_path / "index").write_bytes(b"\xdb" + end)
    assert upload(tmp_path / "index", bucket / "index").read_bytes() == b"\xdb" + end


@pytest.mark.parametrize("given", ["", "*", "**/*.txt", "[1].txt", "deep", "d*", "d*/", "set"])
def test_folders_and_globs_expand_as_on_a_disk(bucket, tmp_path, given):
    names = ["b.txt", "deep/a.txt", "deep.txt", ".DS_Store", "deep/_SUCCESS", "[1].txt"]
    for name in [*names, ".git/c.txt", "set/1.0/dataset_info.json", "set/1.0/shard"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        for folder in (tmp_path, bucket):
            (folder / name).write_text("x")
    here, there = (
        [found.removeprefix(str(folder)) for found in find_sources([f"{folder}/{given}"])]
        for folder in (tmp_path, bucket)
    )
    assert there == here


def test_raw_text_a_config_and_a_vocabulary(runs, bucket):
    text = upload(SAMPLE, bucket / "sample.txt")
    jaxemb.train_vocabulary(text, bucket / "vocabulary", size=300)
    (bucket / "config.yaml").write_text(yaml.safe_dump(tiny_config("bert")))
    given = {"data.train": text, "vocabulary.path": bucket / "vocabulary"}
    rows = jaxemb.pretrain(bucket / "config.yaml", bucket / "run", given)
    assert losses(rows) == losses(read_metrics(runs("bert")))
    assert list((bucket / "run/tensorboard").iterdir()) and not (bucket / "run/.claim").exists()
    # Orbax would find stale listings if it went through epath's own client.
    assert not epath.backend.fsspec_backend.fs(bucket).dircache
    assert jaxemb.evaluate(text, bucket / "run") == jaxemb.evaluate(SAMPLE, runs("bert"))

    rewound = jaxemb.pretrain(bucket / "run/config.yaml", bucket / "run", {"train.rewind.8": 0})
    assert losses(rewound) == losses(rows)
    (abandoned,) = (bucket / "run/checkpoints").glob("abandoned-12-*")
    assert jaxemb.load(abandoned).embed(TEXT).vectors.shape == (6, 32)

    jaxemb.train_vocabulary(text, bucket / "unigram", size=100, algorithm="unigram")
    assert len(jaxemb.tokenize(TEXT, bucket / "unigram", nbest=2)) == 2


def test_a_save_that_was_cut_short_does_not_count(runs, bucket):
    run = upload(runs("bert"), bucket / "run")
    (run / "checkpoints/12/commit_success.txt").unlink()
    assert saved_steps(run / "checkpoints") == [4, 8]
    assert losses(train("bert", run, EVAL)) == losses(read_metrics(runs("bert")))
    assert "Resuming from step 8" in (run / "run.log").read_text()
    assert saved_steps(run / "checkpoints") == [4, 8, 12]


def test_a_second_run_is_refused(bucket):
    with FolderLock(bucket), pytest.raises(jaxemb.JaxembError, match="another jaxemb is running"):
        train("bert", bucket)


@pytest.mark.parametrize(
    ("name", "format"), [("bert", "jaxemb"), ("bert", "huggingface"), ("elmo", "bilm")]
)
def test_models(models, bucket, name, format):
    models(name).save(bucket, format)
    expected = models(name).embed(TEXT).vectors
    np.testing.assert_allclose(jaxemb.load(bucket).embed(TEXT).vectors, expected, atol=1e-5)
    with pytest.raises(jaxemb.JaxembError, match="already exists"):
        models(name).save(bucket, format)

    (bucket / "_uploading").write_bytes(b"")
    with pytest.raises(jaxemb.JaxembError, match="not written to the end"):
        jaxemb.load(bucket)
    models(name).save(bucket, format)
    assert jaxemb.load(bucket).dim == expected.shape[1]


@pytest.mark.parametrize("name", ["out.h5", "out.jsonl", "out.parquet", "out/"])
def test_vectors(runs, models, bucket, name):
    text, output = upload(SAMPLE, bucket / "in.txt"), f"{bucket}/{name}"
    jaxemb_command("embed", text, "-m", runs("bert"), "-o", output)
    assert sorted(path.name for path in bucket.iterdir()) == ["in.txt", name.rstrip("/")]
    search = "bank", TEXT
    found, wanted = (jaxemb.neighbors(*search, where, models("bert")) for where in (output, text))
    assert [row["line"] for row in found] == [row["line"] for row in wanted]


def test_fine_tuning_and_analysis(runs, bucket):
    table = upload(ROOT / "configs/sample-topics.csv", bucket / "topics.csv")
    settings = {"init_from": runs("bert"), "data.train": table, "train.steps": 2}
    jaxemb.finetune("classification", bucket / "task", settings | {"task.method": "features"})
    jaxemb_command("predict", table, "-m", bucket / "task", "-o", bucket / "labels.csv")
    assert len((bucket / "labels.csv").read_bytes().splitlines()) == 19

    text = upload(SAMPLE, bucket / "sample.txt")
    jaxemb.distill(text, runs("bert"), bucket / "static.bin")
    assert len(jaxemb.static_neighbors("bank", bucket / "static.bin", top=3)) == 3
    jaxemb.senses("bank", text, runs("bert")).save(bucket / "bank.svg")
    assert b"<svg" in (bucket / "bank.svg").read_bytes()


def test_a_released_run_resumes_in_a_bucket(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1"))
    expected = yaml.safe_load(Path("expected.json").read_text())["losses"]["elmo-run"]
    run = upload(Path("elmo-run").resolve(), bucket / "run")
    rows = jaxemb.pretrain(run / "config.yaml", run, {"train.steps": 4})
    assert losses(rows) == pytest.approx(expected, abs=1e-4)


def test_a_corpus_on_s3(runs, s3, tmp_path):
    upload(SAMPLE, s3 / "raw/sample.txt")
    prepare(tiny_config("bert"), s3 / "corpus", {"data.train": s3 / "raw/*.txt"})
    rows = train("bert", tmp_path, {"data.train": s3 / "corpus"})
    assert losses(rows) == losses(read_metrics(runs("bert")))
    with pytest.raises(jaxemb.JaxembError, match="must be on a disk or in gs://"):
        train("bert", s3 / "run")


def test_a_bucket_that_does_not_exist_takes_one_line(bucket, command):
    ran = command("pretrain", "bert-tiny", "--workdir", "gs://absent/run", f"data.train={SAMPLE}")
    assert ran.returncode == 1 and len(ran.stderr.splitlines()) == 1 and "gs://absent" in ran.stderr


def test_weights_and_biases_gets_every_row(need, tmp_path, monkeypatch):
    need("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    rows = train("bert", tmp_path, {"train.wandb": "trial"})
    need("wandb").teardown()
    (record,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert all(repr(loss).encode() in record.read_bytes() for loss in losses(rows))
