import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy

import jaxemb
from jaxemb.checkpoint.model_files import read_model
from tests.tiny import assert_trees_close

TEXT = "The naïve ferryman sat on the bank."


@pytest.mark.parametrize(
    ("name", "format"),
    [("bert", "jaxemb"), ("bert", "huggingface"), ("elmo", "jaxemb"), ("elmo", "bilm")],
)
def test_round_trip(models, tmp_path, name, format):
    model = models(name)
    model.save(tmp_path / "saved", format)
    again = jaxemb.load(tmp_path / "saved")
    assert again.config == model.config
    np.testing.assert_array_equal(again.embed(TEXT).vectors, model.embed(TEXT).vectors)
    if format != "bilm":
        assert_trees_close(read_model(tmp_path / "saved").params, model.stored.params, 0)
    with pytest.raises(jaxemb.JaxembError, match="already exists"):
        model.save(tmp_path / "saved", format)


def test_a_zip_of_an_elmo_folder(models, tmp_path):
    models("elmo").save(tmp_path / "outer" / "elmo", "bilm")
    archive = shutil.make_archive(tmp_path / "elmo", "zip", tmp_path / "outer")
    assert_trees_close(jaxemb.load(archive).params, models("elmo").params, 0)


@pytest.fixture
def exported(models, tmp_path):
    models("bert").save(tmp_path / "bert", "huggingface")
    return tmp_path / "bert"


def edit_tensors(folder, edit):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    safetensors.numpy.save_file(edit(tensors), folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-2000])


def test_old_names_other_heads_and_a_bare_vocabulary(models, exported):
    def old_style(tensors):
        renamed = {
            k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
            for k, v in tensors.items()
        }
        return renamed | {"classifier.weight": np.zeros((2, 32), np.float32)}

    edit_tensors(exported, old_style)
    (exported / "tokenizer.json").unlink()
    (exported / "tokenizer_config.json").unlink()
    vocabulary = exported / "vocab.txt"
    vocabulary.write_bytes(b"\xef\xbb\xbf" + vocabulary.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(
        jaxemb.load(exported).embed(TEXT).vectors, models("bert").embed(TEXT).vectors
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: edit_tensors(
                f, lambda t: {k: v for k, v in t.items() if "1.output.dense.b" not in k}
            ),
            "lack the tensor 'bert.encoder.layer.1.output.dense.bias'",
        ),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=1), "layer.1.*does not explain"),
        (lambda f: edit_json(f / "config.json", intermediate_size=60_000), "not of the same model"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=10**9), "num_layers"),
        (
            lambda f: edit_json(f / "config.json", model_type="t5"),
            "'t5'.*bert, camembert, deberta-v2",
        ),
        (
            lambda f: edit_json(f / "config.json", position_embedding_type="relative_key"),
            "not supported",
        ),
        (lambda f: cut_short(f / "model.safetensors"), "cut short"),
        (lambda f: cut_short(f / "tokenizer.json"), "tokenizer is damaged"),
        (lambda f: (f / "config.json").unlink(), "is not a model"),
    ],
)
def test_damaged_hugging_face_folders(exported, damage, message):
    damage(exported)
    with pytest.raises(jaxemb.JaxembError, match=message):
        jaxemb.load(exported)


def test_damaged_elmo_folders(models, tmp_path):
    models("elmo").save(tmp_path, "bilm")
    with h5py.File(tmp_path / "weights.hdf5", "a") as file:
        del file["CNN_proj/b_proj"]
    with pytest.raises(jaxemb.JaxembError, match="lack the tensor 'CNN_proj/b_proj'"):
        jaxemb.load(tmp_path)
    cut_short(tmp_path / "weights.hdf5")
    with pytest.raises(jaxemb.JaxembError, match="damaged"):
        jaxemb.load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(models, tmp_path):
    models("bert").save(tmp_path)
    edit_json(tmp_path / "model.json", format_version=99)
    with pytest.raises(jaxemb.JaxembError, match="Upgrade jaxemb"):
        jaxemb.load(tmp_path)


def test_a_missing_path_is_not_sought_on_the_hub(tmp_path):
    with pytest.raises(jaxemb.JaxembError, match="No such file or folder"):
        jaxemb.load(str(Path(tmp_path, "nothing")))
