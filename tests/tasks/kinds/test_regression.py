"""Targets of any size, which the user only ever sees in their own units."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.kinds import Regression

TEXTS = ["the mill was cold", "the boat was warm"]


@pytest.fixture(scope="module")
def train(task_config, examples, tmp_path_factory):
    """A run on which sad texts have the first of two targets, and glad ones the second."""
    rows = list(map(json.loads, Path(examples("classification")).read_text().splitlines()))

    def run(targets, **settings):
        table = [{"text": row["text"], "label": targets[row["label"] == "glad"]} for row in rows]
        settings |= {"task.kind": "regression", "data.train": table, "data.eval": table}
        folder = tmp_path_factory.mktemp("regression")
        jaxemb.finetune(task_config("classification"), folder, settings)
        return folder

    return run


@pytest.fixture(scope="module")
def prices(train):
    return train((250_000, 400_000))


@pytest.fixture(scope="module")
def exported(prices, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "prices"
    jaxemb.load(prices).save(folder, "huggingface")
    return folder


def values(model):
    return [row["value"] for row in jaxemb.predict(TEXTS, model)]


def test_predictions_and_scores_are_in_the_users_units(prices):
    found = values(prices)
    assert found == pytest.approx([250_000, 400_000], rel=0.05)
    scores = jaxemb.evaluate([{"text": text, "label": 300_000} for text in TEXTS], prices)
    expected = np.mean(np.subtract(found, 300_000) ** 2)
    assert scores["mean_squared_error"] == pytest.approx(expected, rel=1e-4)


def test_transformers_gives_the_users_units(prices, exported, transformers):
    theirs = transformers.pipeline("text-classification", str(exported))(TEXTS)
    assert [row["score"] for row in theirs] == pytest.approx(values(prices), rel=1e-5)


@pytest.mark.slow
def test_training_goes_on_from_the_same_predictions(train, prices, exported):
    unmoved = {"train.steps": 1, "optimizer.learning_rate": 1e-9}
    for start in (prices, exported):
        continued = train((200_000, 500_000), init_from=start, **unmoved)
        assert values(continued) == pytest.approx(values(prices), rel=1e-4)


@pytest.mark.slow
def test_targets_in_other_units_get_a_new_head(train, exported):
    with pytest.warns(jaxemb.JaxembWarning, match="A new one starts"):
        years = train((1990, 2010), init_from=exported)
    assert values(years) == pytest.approx([1990, 2010], abs=1)


def spec_for(*labels, **shape):
    spec = TaskSpec(kind="regression", length=8, **shape)
    examples = [Example("line 2", "", label=label) for label in labels]
    return Regression.for_head(Regression.for_training(spec, examples))


def test_a_head_with_no_bias_learns_a_mean_that_is_near_zero_by_itself():
    near, far = spec_for("1", "7", bias=False), spec_for("1990", "2010", bias=False)
    assert (near.target_mean, near.target_scale) == (0, 5)
    assert (far.target_mean, far.target_scale) == (2000, 10)


@pytest.mark.parametrize(
    ("label", "message"),
    [("250,000", r"250000, or 250\.000\?"), ("$5", "not a number"), ("1e200", "below 1e")],
)
def test_unclear_numbers_are_refused(label, message):
    with pytest.raises(jaxemb.JaxembError, match=f"line 2: .*{message}"):
        spec_for("1", label)
