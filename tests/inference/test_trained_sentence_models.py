"""A sentence model is still one after more training."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxemb
from tests.tiny import ROOT, train

TEXTS = ["We sat on the bank.", "The river runs past the mill and under the old stone bridge."]
SHORT = {"train.steps": 2, "optimizer.warmup": 0}


@pytest.fixture
def start(sentence_folder):
    folder = sentence_folder(
        ["Pooling", "Dense", "Normalize"],
        {"pooling_mode": "cls"},
        config_sentence_transformers={"prompts": {"q": "river: "}, "default_prompt_name": "q"},
        sentence_bert_config={"max_seq_length": 12},
        **{"2_Dense/config": {"in_features": 32, "out_features": 5, "bias": False}},
    )
    weight = np.random.default_rng(0).normal(0, 0.1, (5, 32)).astype(np.float32)
    safetensors.numpy.save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    return folder


def pretrain(start, run):
    train("bert", run, SHORT, {"init_from": start})


def finetune(start, run):
    examples = {"data.train": ROOT / "configs/sample-topics.csv", "train.batch_size": 2}
    jaxemb.finetune("classification", run, {"init_from": start, **examples, **SHORT})


@pytest.mark.filterwarnings("ignore:.*were cut to:jaxemb.JaxembWarning")
@pytest.mark.parametrize("job", [pytest.param(pretrain, marks=pytest.mark.slow), finetune])
@pytest.mark.slow
def test_it_keeps_its_modules_prompts_and_length(start, tmp_path, job):
    run = tmp_path / "run"
    job(start, run)
    for format in ("jaxemb", "huggingface"):
        jaxemb.load(run).save(tmp_path / format, format)

    # The right vectors come from the trained weights in the folder that the run started from.
    for name in ("model.safetensors", "config.json"):
        shutil.copy(tmp_path / "huggingface" / name, start)
    expected = jaxemb.load(start).embed_sentences(TEXTS)
    assert expected.shape == (2, 5)
    np.testing.assert_allclose(np.linalg.norm(expected, axis=1), 1, atol=1e-5)
    for model in (run, run / "checkpoints/2", tmp_path / "jaxemb", tmp_path / "huggingface"):
        np.testing.assert_allclose(jaxemb.load(model).embed_sentences(TEXTS), expected, atol=1e-5)
