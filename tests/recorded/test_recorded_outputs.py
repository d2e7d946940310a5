"""Vectors, scores, predictions and losses stay as they were recorded. See cases.py."""

import json

import jax
import pytest

from jaxemb import load
from jaxemb.models.registry import ARCHITECTURES, kind_of
from tests.recorded.cases import CASES, OUTPUTS, PRETRAINED, RELEASE, as_json
from tests.released import unpack

QUICK = ("pretrained-bert", "pretrained-elmo", "predictions-answers")

pytestmark = pytest.mark.filterwarnings("ignore::jaxemb.JaxembWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack(RELEASE, tmp_path_factory.mktemp("recorded"))


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_the_outputs_hold(name, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    found, found_shape = jax.tree.flatten(as_json(CASES[name](tmp_path)))
    expected, expected_shape = jax.tree.flatten(json.loads(OUTPUTS.read_text("utf-8"))[name])
    assert found_shape == expected_shape
    assert found == [
        pytest.approx(value, rel=1e-4, abs=2e-5) if isinstance(value, float) else value
        for value in expected
    ]


@pytest.mark.slow
def test_every_architecture_is_recorded(folder):
    assert {kind_of(load(folder / name).config) for name in PRETRAINED} == set(ARCHITECTURES)
