"""Work that is kept, in a cache or for a resume, is not used once the model has changed."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint import loaded, stored
from jaxemb.checkpoint.model_files import read_model, write_model
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.cli.main import app
from jaxemb.errors import ConfigError, InputError
from jaxemb.jobs import embed_file
from jaxemb.models.heads.bilstm import BiLSTMConfig
from jaxemb.tasks.frozen_features import FrozenFeatures
from jaxemb.text.words import Text
from tests.tiny import SAMPLE, train

TEXT = "The Bank"


def change_one_weight(folder):
    """The value is one that a sample of every second value would miss."""
    model = read_model(folder)
    params = jax.tree.map(np.array, model.params)
    table = max(jax.tree.leaves(params["model"]["embeddings"]), key=np.size)
    assert table.size > 2 * 4096
    table[jaxemb.load(folder).stored.vocabulary.entries.index("bank"), 1] += 1
    shutil.rmtree(folder)
    write_model(StoredModel(model.config, params, model.vocabulary), folder, "huggingface")


def change_the_casing(folder):
    """The pieces stay the same."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = json.dumps(json.loads((folder / name).read_text()))
        for key in ("lowercase", "do_lower_case"):
            text = text.replace(f'"{key}": true', f'"{key}": false')
        (folder / name).write_text(text)


CHANGES = pytest.mark.parametrize("change", [change_one_weight, change_the_casing])


@pytest.fixture
def folder(models, tmp_path):
    models("bert").save(tmp_path / "model", "huggingface")
    return tmp_path / "model"


def test_every_value_counts_and_the_layout_in_memory_does_not(monkeypatch):
    monkeypatch.setattr(stored, "_BLOCK_NUMBERS", 5)
    matrix = np.arange(24, dtype=np.float32).reshape(4, 6)
    variants = [matrix + np.eye(24, dtype=np.float32)[n].reshape(4, 6) for n in range(24)]
    variants += [matrix, matrix.reshape(6, 4)]
    hashes = {stored.hash_params({"kernel": variant}) for variant in variants}
    assert len(hashes) == len(variants)
    assert stored.hash_params({"kernel": np.asfortranarray(matrix)}) in hashes


def test_a_model_has_one_fingerprint_in_any_format(models, folder):
    assert read_model(folder).fingerprint() == models("bert").stored.fingerprint()


@CHANGES
def test_frozen_features_are_computed_again(folder, change):
    def features(keep):
        frozen = FrozenFeatures(read_model(folder), BiLSTMConfig(), "float32", blank=0)
        return frozen.of([Text.of(TEXT)], keep)

    before = features(keep=True)
    change(folder)
    np.testing.assert_array_equal(features(keep=True), features(keep=False))
    assert not np.array_equal(features(keep=True), before)


@CHANGES
def test_an_embedding_job_does_not_resume(folder, tmp_path, monkeypatch, change):
    save_shards = embed_file._save_shards

    def stop_at_the_end(*arguments):
        yield from save_shards(*arguments)
        raise InputError("Stopped.")

    command = ["embed", SAMPLE, "-m", str(folder), "-o", str(tmp_path / "out.jsonl")]
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Stopped"):
        patch.setattr(embed_file, "_save_shards", stop_at_the_end)
        app(command, standalone_mode=False)
    change(folder)
    with pytest.raises(InputError, match="differs from this one in its model"):
        app([*command, "--resume"], standalone_mode=False)


@CHANGES
def test_loaded_models_do_not_share_a_name(folder, change):
    before = jaxemb.load(folder)
    change(folder)
    assert loaded.name_of(jaxemb.load(folder)) != loaded.name_of(before)


@pytest.mark.slow
def test_a_student_does_not_resume_under_another_teacher(folder, tmp_path):
    student = {"objective": {"name": "distillation", "teacher": folder}, "train.steps": 1}
    train("bert", tmp_path / "run", student)
    change_one_weight(folder)
    with pytest.raises(ConfigError, match=r"weights of objective\.teacher have changed"):
        train("bert", tmp_path / "run", student, {"train.steps": 2})
