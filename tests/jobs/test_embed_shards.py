import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import jaxemb
from jaxemb.formats.reading import ReadOptions
from jaxemb.inference.embed import EmbedOptions
from jaxemb.jobs import embed_shards
from jaxemb.jobs.embedder import Embedder
from tests.tiny import SAMPLE, contents


def test_a_rerun_completes_a_folder_of_shards(runs, models, tmp_path, monkeypatch):
    monkeypatch.setattr(embed_shards, "SHARD_CHARACTERS", 2000)
    inputs = [str(shutil.copy(SAMPLE, tmp_path / name)) for name in ("a.txt", "b.txt")]
    made, embed = [], Embedder.embed

    def run(output, **options):
        embedder = Embedder(str(runs("bert")), ReadOptions(), EmbedOptions(**options))
        embed_shards.embed_to_shards(inputs, embedder, str(tmp_path / output), None)

    def fail_once(*arguments, **options):
        made.append(arguments)
        if len(made) == 4:
            raise KeyboardInterrupt
        return embed(*arguments, **options)

    run("whole")
    monkeypatch.setattr(Embedder, "embed", fail_once)
    with pytest.raises(KeyboardInterrupt):
        run("out")
    with pytest.raises(jaxemb.JaxembError, match="not finished"):
        jaxemb.read_embeddings(tmp_path / "out")
    with pytest.raises(jaxemb.JaxembError, match="differs from this one in its flags"):
        run("out", layers=0)
    (tmp_path / "out/part-0000-000001.parquet").unlink()
    run("out")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert len(made) == len(list(tmp_path.glob("out/part-*"))) + 2 > 4

    expected = models("bert").embed(Path(SAMPLE).read_text().splitlines() * 2)
    for found, whole in zip(jaxemb.read_embeddings(tmp_path / "out"), expected, strict=True):
        assert (found.line, found.words) == (whole.line, whole.words)
        np.testing.assert_allclose(found.vectors, whole.vectors, atol=1e-4)
    assert pyarrow.parquet.read_table(tmp_path / "out").num_rows == len(expected)

    (tmp_path / "out/part-0000-000001.parquet").unlink()
    with pytest.raises(jaxemb.JaxembError, match="lacks 1 of its parts"):
        jaxemb.read_embeddings(tmp_path / "out")
