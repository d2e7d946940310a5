"""What every registered architecture can do, and a toy one that is added by its record alone."""

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.models.registry import ARCHITECTURES, architecture_of, kind_of, layers_at
from tests.models.toy import MIXER
from tests.tiny import ROOT, SAMPLE, assert_trees_close, losses

# For each architecture, the name of its tiny run. A new architecture needs a line here.
RUNS = {
    "encoder": "bert",
    "xlnet": "xlnet",
    "elmo": "elmo",
    "awd_lstm": "awd-lstm",
    "word2vec": "word2vec",
    "multi_sense": "multi-sense",
    "char2vec": "char2vec",
    "cove": "cove",
}
TEXTS = ["We sat on the bank.", "Yes", "The miller counted his sacks again and again."]
pytestmark = pytest.mark.filterwarnings("ignore:.*not in the model's vocabulary")
TOY = {
    "model": {"kind": "mixer"},
    "vocabulary": {"size": 300},
    "objective": {"pairs": "none"},
    "data": {"train": SAMPLE, "length": 32},
    "optimizer": {"learning_rate": 0.02},
    "train": {"steps": 20, "batch_size": 8, "log_every": 10},
}


@pytest.fixture(scope="module")
def toy_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "mixer", MIXER)
        yield folder, jaxemb.pretrain(TOY, folder)


@pytest.fixture(params=[*ARCHITECTURES, "mixer"])
def model(request, models):
    if request.param == "mixer":
        return jaxemb.load(request.getfixturevalue("toy_run")[0])
    found = models(RUNS[request.param])
    assert kind_of(found.config) == request.param
    return found


def test_a_toy_architecture_pre_trains_and_fine_tunes(toy_run, tmp_path):
    folder, rows = toy_run
    assert losses(rows)[-1] < losses(rows)[0] - 0.2
    topics = ROOT / "configs" / "sample-topics.csv"
    settings = {"init_from": folder, "data.train": topics, "optimizer.learning_rate": 0.03}
    jaxemb.finetune("classification", tmp_path, settings | {"train.steps": 40})
    assert jaxemb.evaluate(topics, tmp_path)["accuracy"] > 0.8
    assert jaxemb.load(tmp_path).config == jaxemb.load(folder).config


def test_packed_texts_equal_each_alone(model):
    for text, packed in zip(TEXTS, model.embed(TEXTS, layers="all"), strict=True):
        assert packed.vectors.shape == (model.num_layers, len(packed.words), model.dim)
        alone = model.embed(text, layers="all")
        np.testing.assert_allclose(packed.vectors, alone.vectors, atol=1e-5)


def test_inputs_run_in_the_module_and_spans_are_words(model):
    batch, embedded = model.inputs(TEXTS), model.embed(TEXTS, layers="all")
    layers = np.asarray(model.module.apply({"params": model.params}, **batch.arrays).layers)
    for row, result in enumerate(embedded):
        assert batch.words[row] == result.words
        own = (batch.word_numbers[row] == number for number in range(len(result.words)))
        pooled = np.stack([layers[:, row, pieces].mean(axis=1) for pieces in own], axis=1)
        np.testing.assert_allclose(pooled, result.vectors, atol=1e-5)
    spans = model.embed_spans(TEXTS, ["bank", (0, 3), "miller"], layers="all")
    words = [result.vectors[:, word] for result, word in zip(embedded, (4, 0, 1), strict=True)]
    np.testing.assert_allclose(spans, np.stack(words, axis=1), atol=1e-5)


def test_a_saved_model_is_the_same(model, tmp_path):
    model.save(tmp_path / "saved")
    again = jaxemb.load(tmp_path / "saved")
    assert again.config == model.config
    assert_trees_close(again.params, model.params, 0)
    np.testing.assert_array_equal(again.embed(TEXTS[0]).vectors, model.embed(TEXTS[0]).vectors)


def test_the_users_own_jit_and_grad(model):
    shape = (1, 9, *architecture_of(model.config).token_shape(model.config))
    tokens, others = np.random.default_rng(0).integers(5, 200, (2, *shape))
    segments, top = np.repeat([[1, 2, 0]], [4, 3, 2], axis=1), model.num_layers - 1

    @jax.jit
    @jax.value_and_grad
    def first_segment(params, tokens):
        states = layers_at(model.module, params, [top], tokens, segments)[0, 0, :4]
        return np.cos(np.arange(states.size)) @ states.ravel()

    value, gradient = first_segment(model.params, tokens)
    # Nothing outside a segment reaches it.
    others[:, :4] = tokens[:, :4]
    assert_trees_close(first_segment(model.params, others), (value, gradient), 1e-5)
    # A small move along the gradient changes the value by what the gradient says.
    square = sum(float((leaf**2).sum()) for leaf in jax.tree.leaves(gradient))
    moved = jax.tree.map(lambda old, slope: old + 0.01 / square * slope, model.params, gradient)
    assert first_segment(moved, tokens)[0] - value == pytest.approx(0.01, rel=0.1)
