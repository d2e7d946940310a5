import shutil

import numpy as np
import pytest

import jaxemb
from jaxemb.errors import InputError
from jaxemb.formats.sources import ReadOptions
from jaxemb.inference.embedder import Embedder
from jaxemb.inference.job import EmbedJob
from jaxemb.inference.options import EmbedOptions
from tests.tiny import SAMPLE


@pytest.fixture
def job(runs, tmp_path):
    def make(source=SAMPLE, dtype="float32", **options):
        embedder = Embedder(str(runs("bert")), ReadOptions(), EmbedOptions(**options), dtype)
        return EmbedJob([str(source)], embedder)

    return make


@pytest.mark.parametrize("suffix", [".h5", ".jsonl", ".parquet"])
def test_an_interrupted_job_resumes_to_the_same_bytes(job, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("jaxemb.inference.chunks._CHUNK_BYTES", 4 * 32 * 500)
    whole, output = tmp_path / f"whole{suffix}", tmp_path / f"out{suffix}"
    job().write(str(whole), resume=False)
    original, seen = Embedder.to_store, []

    def interrupt_once(*arguments):
        seen.append(arguments)
        if len(seen) == 10:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(Embedder, "to_store", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        job().write(str(output), resume=False)
    assert not output.exists()
    with pytest.raises(InputError, match="Add --resume"):
        job().write(str(output), resume=False)
    with pytest.raises(InputError, match=r"differs.*flags"):
        job(layers=0).write(str(output), resume=True)

    job().write(str(output), resume=True)
    assert output.read_bytes() == whole.read_bytes()
    assert len(seen) < 10 + len(list(jaxemb.read_embeddings(whole)))
    assert sorted(tmp_path.iterdir()) == [output, whole]


def test_float16_storage_replaces_earlier_vectors(job, tmp_path):
    output = tmp_path / "a.h5"
    job().write(str(output), resume=False)
    exact = next(jaxemb.read_embeddings(output)).vectors
    job(dtype="float16").write(str(output), resume=False)
    np.testing.assert_array_equal(
        next(jaxemb.read_embeddings(output)).vectors, exact.astype("f2"), strict=True
    )


def test_nothing_else_is_overwritten(job, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text('{"text": "mine"}\n')
    shutil.copy(data, tmp_path / "other.jsonl")
    for output, message in [
        ("data.jsonl", "both an input"),
        ("other.jsonl", "add --overwrite"),
        ("data.jsonl/a.h5", "Cannot write"),
        ("a.npz", "must end in"),
    ]:
        with pytest.raises(InputError, match=message):
            job(data).write(str(tmp_path / output), resume=False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"text": "mine"}\n'] * 2
