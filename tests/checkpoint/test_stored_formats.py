"""What users stored with a release opens whole. Nothing in fixtures/ is ever made again."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxemb
from jaxemb.cli.main import app
from jaxemb.pretraining.corpus.token_shards import Corpus
from tests.tiny import losses

TEXT = "We sat on the bank."
FIXTURES = Path(__file__).parents[1] / "fixtures"
# Version 2 changed runs and corpora, and added folders of vectors.
BOTH = pytest.mark.parametrize("expected", ["v1", "v2"], indirect=True)


@pytest.fixture
def expected(request, tmp_path, monkeypatch):
    """What the release itself gave. A copy of its files is the current folder."""
    version = getattr(request, "param", "v1")
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text("utf-8"))


# Version 3 nested an encoder's settings in model.json.
@pytest.mark.parametrize("expected", ["v1", "v2", "v3"], indirect=True)
def test_models_embed_as_they_did(expected):
    for name, vectors in expected["vectors"].items():
        np.testing.assert_allclose(jaxemb.load(name).embed(TEXT).vectors, vectors, atol=1e-4)


@BOTH
@pytest.mark.parametrize("name", ["bert-run", "elmo-run"])
def test_runs_resume_as_they_would_have(expected, name):
    rows = jaxemb.pretrain(f"{name}/config.yaml", name, {"train.steps": 4})
    assert losses(rows) == pytest.approx(expected["losses"][name], abs=1e-4)


@BOTH
def test_a_corpus_holds_what_it_did(expected):
    corpus = Corpus("corpus")
    assert corpus.tokens(np.arange(corpus.size)).tolist() == expected["tokens"]


def test_a_task_model_predicts_as_it_did(expected):
    assert jaxemb.predict(TEXT, "task-run")["scores"] == pytest.approx(expected["scores"], abs=1e-4)


def test_a_vocabulary_holds_what_it_did(expected):
    assert jaxemb.tokenize(TEXT, "vocabulary") == expected["pieces"]


def assert_holds_the_text(vectors, model):
    wanted = jaxemb.load(model).embed((FIXTURES / "v1/text.txt").read_text().splitlines())
    for found, fresh in zip(jaxemb.read_embeddings(vectors), wanted, strict=True):
        np.testing.assert_allclose(found.vectors, fresh.vectors, atol=1e-4)


def test_a_folder_of_vectors_holds_what_it_did():
    assert_holds_the_text(FIXTURES / "v2/vectors", FIXTURES / "v2/bert-run")


def test_an_interrupted_embedding_job_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1-journal", tmp_path / "stored"))
    os.utime("text.txt", (1_700_000_000, 1_700_000_000))  # as the journal remembers it
    model = str(FIXTURES / "v1/model")
    app(["embed", "text.txt", "-m", model, "-o", "out.jsonl", "--resume"], standalone_mode=False)
    assert_holds_the_text("out.jsonl", model)
