"""ULMFiT's classifier, and the AWD-LSTM under the other heads."""

import numpy as np
import pytest

import jaxemb
from jaxemb.models.heads.task_head import concat_pool
from tests.tiny import losses

pytestmark = pytest.mark.filterwarnings("ignore:.*not in the model's vocabulary")


def test_concat_pooling_is_fastais_for_each_text_of_a_row(need, torch):
    theirs = need("fastai.text.models.core").masked_concat_pool
    states = np.random.default_rng(0).normal(size=(1, 9, 4)).astype(np.float32)
    found = concat_pool(states, np.repeat([[1, 2, 0]], [3, 4, 2], axis=1))
    for start, end in ((0, 3), (3, 7)):
        text = torch.tensor(states[:, start:end])
        expected = theirs(text, torch.zeros(1, end - start, dtype=bool), bptt=70)
        np.testing.assert_allclose(found[:, start], expected, atol=1e-6)


@pytest.mark.slow
def test_the_preset_learns_from_word_order_and_its_model_is_stored(runs, tmp_path):
    others = ("and", "of", "a", "was", "in", "to")
    rows = [{"text": f"the {a} {b}", "label": "first"} for a in others for b in others]
    rows += [{"text": f"{a} the {b}", "label": "second"} for a in others for b in others]
    settings = {"init_from": runs("awd-lstm"), "data": {"train": rows[::2], "holdout": 0}}
    train = {"steps": 150, "batch_size": 8, "checkpoint_every": 150}
    quick = {"train": train, "task.dropout": 0}
    jaxemb.finetune("ulmfit", tmp_path / "run", settings | quick)
    jaxemb.load(tmp_path / "run").save(tmp_path / "saved")
    model = jaxemb.load(tmp_path / "saved")
    assert jaxemb.evaluate(rows[1::2], model)["accuracy"] > 0.8
    assert model.stored.params["heads"]["task"]["hidden"]["kernel"].shape == (3 * model.dim, 50)
    with pytest.raises(jaxemb.JaxembError, match="no output layer"):
        jaxemb.score("the mill", model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "labels"), [("regression", (0, 1)), ("multilabel", (["a"], ["b"]))]
)
def test_the_preset_serves_other_kinds(runs, tmp_path, kind, labels):
    rows = [{"text": "the of", "label": labels[0]}, {"text": "and was", "label": labels[1]}] * 4
    settings = {"init_from": runs("awd-lstm"), "data": {"train": rows, "holdout": 0}}
    quick = {"task": {"kind": kind, "dropout": 0}, "train": {"steps": 20, "batch_size": 8}}
    first, _, last = losses(
        jaxemb.finetune("ulmfit", tmp_path, settings | quick | {"train.log_every": 10})
    )
    assert last < first / 20


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "features"])
def test_the_awd_lstm_tags(task_config, tmp_path, method):
    texts = np.random.default_rng(0).choice(["the", "and", "of"], (80, 4)).tolist()
    rows = [{"words": words, "tags": ["start", *words[:-1]]} for words in texts]
    changes = {"data": {"train": rows[:64], "eval": rows[64:]}, "optimizer.learning_rate": 0.03}
    found = jaxemb.finetune(task_config("tagging", "awd-lstm", method), tmp_path, changes)
    assert found[-1]["eval_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("classification", {"init_from": None}, "Set init_from"),
        ("tagging", {"task.kind": "tagging"}, "sums up a whole text"),
        ("classification", {"task.method": "features"}, "needs task.method=full"),
        ("classification", {"task.concat_pooling": False}, "head_width needs"),
        ("classification", {"task": {"lm_weight": 1, "add_markers": True}}, "next piece"),
    ],
)
def test_mistakes_are_explained(runs, examples, tmp_path, kind, changes, message):
    settings = {"init_from": runs("awd-lstm"), "data.train": examples(kind)}
    with pytest.raises(jaxemb.JaxembError, match=message):
        jaxemb.finetune("ulmfit", tmp_path, settings | changes)
