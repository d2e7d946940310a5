"""The tagger of dos Santos and Zadrozny. test_scores.py checks its likelihood and its decoding."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint.model_files import read_any_model
from jaxemb.models.heads.window import WORD_LENGTH, BothEnds, WindowConfig, WindowNetwork
from jaxemb.tasks.data.datasets import read_task_data
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.starting_model import starting_model
from jaxemb.text.characters import BEGIN_WORD, END_WORD, PAD
from tests.tiny import losses

_SMALL = {
    "task.window": {"width": 16, "filters": 16, "dropout": 0},
    "optimizer.learning_rate": 0.02,
    "train": {"steps": 80, "batch_size": 8, "checkpoint_every": 40, "keep_checkpoints": 2},
}
_ANIMALS, _PLANTS = ("cat", "dog", "fox", "hen"), ("oak", "elm", "fir", "ash")


def _sentences(count, seed, animals, plants):
    """Made-up words, which only their spelling can tag, and a real one, which only a vector can."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        one, two, three = ("".join(random.choice(list("bcdko"), 6)) for _ in range(3))
        tagged = [(f"{one}ly", "ADV"), (f"{two}ing", "VERB"), (f"B{three}", "NAME")]
        tagged += [(random.choice(animals), "ANIMAL"), (random.choice(plants), "PLANT")]
        words, tags = random.permutation([*tagged, ("Route66", "ROAD")]).T.tolist()
        yield {"words": words, "tags": tags}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("char-tagger")
    train = _sentences(200, 0, _ANIMALS[:3], _PLANTS[:3])
    held_out = _sentences(20, 1, _ANIMALS[3:], _PLANTS[3:])
    for name, rows in (("train", train), ("eval", held_out)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    vectors = [f"{word} 3 0\n" for word in _ANIMALS] + [f"{w.title()} 0 3\n" for w in _PLANTS]
    (folder / "glove.txt").write_text("".join([*vectors, "CAT 9 9\n"]))
    files = {"data.train": folder / "train.jsonl", "data.eval": folder / "eval.jsonl"}
    return _SMALL | files | {"init_from": folder / "glove.txt"}


@pytest.fixture(scope="module")
def tagger(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    return folder, jaxemb.finetune("char-tagger", folder, settings)


def _start(settings):
    config = FinetuneConfig.read("char-tagger", settings)
    return starting_model(config, read_task_data(config))


def _sentence_by_loops(params, words, ids, static):
    """The paper's equations, for one sentence alone."""
    characters, convolution = params["spelling"]["embedding"], params["spelling"]["filter"]
    vectors = []
    for word, number, given in zip(words, ids, static, strict=True):
        spelled = [PAD, PAD, BEGIN_WORD, *(byte + 1 for byte in word.encode()), END_WORD, PAD, PAD]
        letters = characters[np.array(spelled) - 1]
        scores = [
            letters[at : at + 5].ravel() @ convolution["kernel"] + convolution["bias"]
            for at in range(len(letters) - 4)
        ]
        vectors.append([*(params["words"]["embedding"][number] + given), *np.max(scores, axis=0)])
    padded = np.pad(vectors, ((2, 2), (0, 0)))
    joined = np.array([padded[at : at + 5].ravel() for at in range(len(words))])
    return np.tanh(joined @ params["hidden"]["kernel"] + params["hidden"]["bias"])


@pytest.mark.parametrize("length", [12, WORD_LENGTH])
def test_packed_and_padded_words_give_what_each_sentence_does_alone(length):
    words = ["A", "naïve", "cat", "sat", "No", "it", "absolutely", ""]
    segments, random = np.array([1, 1, 1, 1, 2, 3, 3, 0]), np.random.default_rng(0)
    ids, static = random.integers(9, size=8), random.normal(size=(8, 3))
    batch = {"characters": BothEnds(length).encode(words), "segment_ids": segments}
    batch = {name: x[None] for name, x in (batch | {"word_ids": ids, "static": static}).items()}
    network = WindowNetwork(WindowConfig(width=4, word_width=3, filters=20), 9)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), batch, True))
    variables = jax.tree.map(lambda x: random.normal(0, 0.2, x.shape).astype(x.dtype), shapes)
    found = jax.jit(network.apply, static_argnums=2)(variables, batch, True)[0]
    for own in (slice(0, 4), slice(4, 5), slice(5, 7)):
        expected = _sentence_by_loops(variables["params"], words[own], ids[own], static[own])
        np.testing.assert_allclose(found[own], expected, atol=1e-5)


def test_a_long_word_keeps_both_its_ends():
    spelled = BothEnds(10).encode(["Unquestionably", "abcdefgh"])
    assert [bytes((row[1:-1] - 1).tolist()) for row in spelled] == [b"Unquably", b"abcdefgh"]


def test_unseen_words_are_tagged_by_their_spelling_and_their_vectors(tagger):
    folder, rows = tagger
    assert rows[-1]["eval_unseen_accuracy"] > 0.95
    words = ["Route12", "hen", "bcdko" * 12 + "ly", "Bocdok", "oak", "docking"]
    tags = ["ROAD", "ANIMAL", "ADV", "NAME", "PLANT", "VERB"]
    assert jaxemb.predict([words], folder)[0]["tags"] == tags
    # Route12 counts as seen, since digits are zeroed. A pre-trained vector does not make hen so.
    scores = jaxemb.evaluate([{"words": words, "tags": [*tags[:-1], "ADV"]}], folder)
    assert scores["accuracy"] == pytest.approx(5 / 6)
    assert (scores["unseen_accuracy"], scores["unseen_share"]) == pytest.approx((3 / 4, 4 / 6))


def test_resuming_is_exact_and_pretrained_vectors_are_trained_on(tagger, settings, tmp_path):
    run = shutil.copytree(tagger[0], tmp_path / "run")
    shutil.rmtree(run / "checkpoints/80")
    assert losses(jaxemb.finetune("char-tagger", run, settings)) == losses(tagger[1])
    model = read_any_model(run)
    assert model.spec.static_words == _ANIMALS + _PLANTS
    assert model.heads["static"]["embedding"].tolist() == [[3, 0]] * 4 + [[0, 3]] * 4
    learnt = model.heads["window"]["words"]["embedding"][-len(model.spec.words) :]
    assert np.abs(learnt[model.spec.words.index("cat")]).min() > 0


def test_characters_can_be_turned_off():
    ids = np.ones((1, 4), np.int32)
    network = WindowNetwork(WindowConfig(characters=False), 2)
    batch = {"word_ids": ids, "segment_ids": ids}
    params = jax.eval_shape(lambda: network.init(jax.random.key(0), batch, True))["params"]
    assert params.keys() == {"words", "hidden"}


def test_it_starts_from_a_word2vec_run(settings, runs):
    vectors = jaxemb.load(runs("word2vec"))
    rows = [{"words": ["The", "river"], "tags": ["DET", "NOUN"]}]
    model = _start(settings | {"init_from": vectors, "data.train": rows, "data.eval": rows})
    found = model.heads["static"]["embedding"][model.spec.static_words.index("river")]
    np.testing.assert_allclose(found, vectors.embed("river").vectors[0], atol=1e-6)
    assert model.spec.window.word_width == vectors.dim


def test_bad_settings_are_refused(settings, runs, tmp_path):
    (tmp_path / "other.txt").write_text("zebra 1 2\n")
    for change, message in (
        ({"init_from": runs("bert")}, "depend on the context"),
        ({"init_from": tmp_path / "other.txt"}, "a vector for no word"),
        ({"task.window.word_width": 7}, "their own width"),
        ({"task.window.size": 4}, r"task\.window\.size: .* odd"),
        ({"task.method": "full"}, "needs task.method=window"),
        ({"task.bilstm.width": 7}, "needs task.method=features"),
    ):
        with pytest.raises(jaxemb.JaxembError, match=message):
            _start(settings | change)
