"""What users stored with a release opens whole. Nothing in fixtures/ is ever made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxemb
from jaxemb.data.corpus import Corpus
from tests.tiny import losses

TEXT = "We sat on the bank."
VERSIONS = sorted(Path(__file__).with_name("fixtures").iterdir())


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """What the release itself gave. A copy of its files is the current folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text("utf-8"))


@pytest.mark.parametrize("name", ["model", "bert-run", "elmo-run"])
def test_models_embed_as_they_did(expected, name):
    found = jaxemb.load(name).embed(TEXT).vectors
    np.testing.assert_allclose(found, expected["vectors"][name], atol=1e-4)


@pytest.mark.parametrize("name", ["bert-run", "elmo-run"])
def test_runs_go_on_as_they_would_have(expected, name):
    rows = jaxemb.pretrain(f"{name}/config.yaml", name, {"train.steps": 4})
    assert losses(rows) == pytest.approx(expected["losses"][name], abs=1e-4)


def test_a_task_model_predicts_as_it_did(expected):
    assert jaxemb.predict(TEXT, "task-run")["scores"] == pytest.approx(expected["scores"], abs=1e-4)


def test_a_corpus_and_a_vocabulary_hold_what_they_did(expected):
    corpus = Corpus(Path("corpus"))
    assert corpus.tokens(np.arange(corpus.size)).tolist() == expected["tokens"]
    assert jaxemb.tokenize(TEXT, "vocabulary") == expected["pieces"]
