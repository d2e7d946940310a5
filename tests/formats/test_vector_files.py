import json

import h5py
import numpy as np
import pyarrow.parquet
import pytest

import jaxemb
from jaxemb.formats.embeddings import Embedding
from jaxemb.formats.writers.vector_files import holds_vectors, is_from_embed
from jaxemb.formats.writers.vector_formats import vector_format
from jaxemb.storage.writing import staged


def results(layers, dtype, lines=range(12)):
    for line in lines:
        words = ["either/or", "é\u2028", '"'][: line % 4]
        vectors = np.random.default_rng(line).normal(size=(*layers, len(words), 5)).astype(dtype)
        yield Embedding(words, [(0, 1)] * len(words) if line % 3 else None, vectors, line)


@pytest.mark.parametrize("suffix", [".h5", ".jsonl", ".parquet"])
@pytest.mark.parametrize("layers", [(), (3,)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_parts_are_read_back_exactly_and_in_order(tmp_path, suffix, layers, dtype):
    for part in range(2):
        vector_format(f"a{suffix}").write(
            tmp_path / f"{part}{suffix}", results(layers, dtype, range(part, 12, 2))
        )
    for found, written in zip(
        jaxemb.read_embeddings(tmp_path / "*"), results(layers, dtype), strict=True
    ):
        assert (found.line, found.words, found.spans) == (
            written.line,
            written.words,
            written.spans,
        )
        np.testing.assert_array_equal(found.vectors, written.vectors, strict=True)


def test_hdf5_has_a_data_set_for_each_line(tmp_path):
    vector_format("a.h5").write(tmp_path / "a.h5", results((3,), np.float32))
    with h5py.File(tmp_path / "a.h5") as file:
        assert set(file) == set(map(str, range(12)))
        assert (file["0"].shape, file["2"].shape) == ((3, 0, 5), (3, 2, 5))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "a") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("suffix", [".h5", ".jsonl", ".parquet", ".npy"])
def test_a_file_that_a_user_made_or_added_to_is_not_ours(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    sentence = Embedding(["We sat."], None, np.ones((1, 5), np.float32), 0)
    vector_format(path, sentences=True).write(path, [sentence])
    assert is_from_embed(path)
    if suffix == ".h5":
        with h5py.File(path, "a") as file:
            file.attrs["note"] = "mine"
    elif suffix == ".jsonl":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"label": "mine"}))
    elif suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(path), path)
    else:
        np.testing.assert_array_equal(np.load(path), sentence.vectors, strict=True)
        np.save(path, np.load(path))
    assert not is_from_embed(path) and holds_vectors(path)


def test_the_parts_of_two_launches_are_not_merged(tmp_path):
    for name in ("a.part-000-of-002.h5", "a.part-000-of-004.h5"):
        vector_format(name).write(tmp_path / name, results((), np.float32))
    with pytest.raises(jaxemb.JaxembError, match="on 2 and on 4 hosts"):
        jaxemb.read_embeddings(tmp_path / "a.part-*")
