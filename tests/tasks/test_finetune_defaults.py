"""Defaults that suit a small table and a small model."""

import pytest

import jaxemb
from jaxemb.checkpoint.migrations import RUN_FORMAT, Legacy
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.tasks.finetune_config import FinetuneConfig, resolve_defaults


def resolved(preset, overrides=None, rows=200, model="bert-tiny", run_format=RUN_FORMAT):
    asked = FinetuneConfig.read(preset, overrides).with_legacy(Legacy(run_format))
    backbone = StoredModel(jaxemb.EncoderConfig.preset(model), {}, None)
    settings = resolve_defaults(
        asked.replace(seed=1), asked, backbone, rows / asked.train.batch_size
    )
    return settings.train.steps, settings.optimizer.learning_rate


@pytest.mark.parametrize("preset", ["classification", "multilabel", "regression", "tagging"])
def test_a_small_table_gets_more_steps_and_a_narrow_model_a_higher_learning_rate(preset):
    assert resolved(preset) == (200, 4.4e-4)
    assert resolved(preset, rows=32) == (100, 4.4e-4)
    assert resolved(preset, rows=6400, model="bert-base") == (600, 3e-5)


def test_what_the_user_or_the_preset_sets_stands():
    assert resolved("multilabel", {"train.epochs": 3}) == (19, 4.4e-4)
    assert resolved("multilabel", {"train.steps": 5, "optimizer.learning_rate": 3e-5}) == (5, 3e-5)
    assert resolved("mirror", rows=10_000) == (50, 2e-5)
    assert resolved("gpt1")[1] == 6.25e-5
    assert resolved("ulmfit", rows=500) == (250, 0.03)


def test_a_run_of_an_earlier_release_keeps_its_steps_and_learning_rate():
    assert resolved("multilabel", run_format=2) == (19, 3e-5)


@pytest.mark.slow
def test_a_new_multilabel_head_starts_from_each_labels_share(runs, tmp_path):
    rows = [{"text": f"the mill {n}", "labels": ["often"] * (n < 16)} for n in range(20)]
    rows[0]["labels"].append("seldom")
    data = {"train": rows, "holdout": 0}
    still = {"train.steps": 1, "optimizer.learning_rate": 1e-9}
    jaxemb.finetune("multilabel", tmp_path, {"init_from": runs("bert"), "data": data} | still)
    scores = jaxemb.predict("the mill", tmp_path)["scores"]
    assert scores == pytest.approx({"often": 16.5 / 21, "seldom": 1.5 / 21}, abs=0.03)
