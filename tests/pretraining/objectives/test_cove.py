"""CoVe: its encoder against PyTorch, its BLEU against sacrebleu, and its runs."""

import math
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint.model_files import read_model
from jaxemb.devices import sharding
from jaxemb.devices.chips import device_memory
from jaxemb.models.cove import Cove, CoveConfig
from jaxemb.models.heads.decoder import Sentences
from jaxemb.models.registry import layers_at
from jaxemb.planning.plan import planned_trainer
from jaxemb.planning.topologies import tpu_mesh
from jaxemb.pretraining.objectives.translation import bleu, bleu_counts
from jaxemb.pretraining.prepare import prepare
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.text.words import split_words
from jaxemb.training.monitoring.metrics import read_metrics
from tests.tiny import (
    PAIRS,
    ROOT,
    SAMPLE,
    assert_trees_close,
    losses,
    tiny_config,
    trace_phase,
    train,
)
from tests.torch_lstm import lstm_params

pytestmark = pytest.mark.filterwarnings("ignore:.*not in the model's vocabulary")
LINES = Path(PAIRS).read_text("utf-8").splitlines()[1:]
ENGLISH, GERMAN = zip(*(line.split("\t") for line in LINES), strict=True)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """A run that knows its pairs in part, and lacks their rarer words."""
    folder = tmp_path_factory.mktemp("learnt")
    loop = {"steps": 150, "log_every": 50, "checkpoint_every": 150}
    train("cove", folder, {"train": loop, "optimizer.learning_rate": 0.03, "vocabulary.size": 90})
    return folder


def test_the_encoder_is_pytorchs_lstm(torch):
    torch.manual_seed(0)
    theirs = torch.nn.LSTM(6, 5, num_layers=2, bidirectional=True)
    table, tensors = torch.randn(20, 6), theirs.state_dict()
    params = {"words": {"embedding": table.numpy()}} | {
        f"lstm_{layer}": {
            "ahead": lstm_params(tensors, f"l{layer}"),
            "behind": lstm_params(tensors, f"l{layer}_reverse"),
        }
        for layer in (0, 1)
    }
    module = Cove(CoveConfig(vocab_size=20, word_width=6, width=5))
    sentences = [[3, 9, 4, 17], [8], [5, 5, 12]]
    expected = [theirs(table[ids])[0].detach().numpy() for ids in sentences]

    padded = np.array([ids + [0] * (4 - len(ids)) for ids in sentences])
    layers = module.apply({"params": params}, padded).layers
    for row, wanted in enumerate(expected):
        np.testing.assert_allclose(layers[2, row, : len(wanted)], wanted, atol=1e-6)
    np.testing.assert_array_equal(layers[0, 0, :, :6], table[sentences[0]])

    row, segment_ids = (
        [[3, 9, 4, 17, 8, 7, 5, 5, 12, 7]],
        np.array([[1, 1, 1, 1, 2, 0, 3, 3, 3, 0]]),
    )
    packed = layers_at(module, params, [2], np.array(row), segment_ids)[0]
    np.testing.assert_allclose(packed[segment_ids > 0], np.concatenate(expected), atol=1e-6)


@pytest.mark.parametrize(("longest", "longest_reference"), [(6, 10), (10, 6), (3, 10)])
def test_bleu_is_sacrebleus(need, longest, longest_reference):
    """Few distinct words make repeats, which must be clipped. Some translations are empty."""
    random = np.random.default_rng(longest)

    def packed(least, most):
        texts, (word_ids, segment_ids) = [], np.zeros((2, 20, 30), int)
        for row in range(20):
            sizes = random.integers(least, most + 1, 3)
            segment_ids[row, : sizes.sum()] = np.repeat([1, 2, 3], sizes)
            word_ids[row] = random.integers(0, 3, 30)
            texts += [" ".join(map(str, word_ids[row, segment_ids[row] == n])) for n in (1, 2, 3)]
        return texts, Sentences(word_ids, segment_ids)

    (texts, translations), (true, references) = packed(0, longest), packed(1, longest_reference)
    counts = jax.jit(bleu_counts)(translations, references)
    metric = need("sacrebleu").BLEU(tokenize="none", smooth_method="none")
    expected = metric.corpus_score(texts, [true])
    assert [counts[f"precision_{n}"].total for n in (1, 2, 3, 4)] == expected.counts
    found = bleu({name: int(total) / max(int(count), 1) for name, (total, count) in counts.items()})
    assert found == pytest.approx(expected.score) and (found > 0) == (longest > 3)


@pytest.mark.slow
def test_evaluate_scores_what_translate_gives(need, learnt):
    """The one decodes packed rows, and the other a sentence to a row."""
    translations = jaxemb.translate(ENGLISH, learnt)
    assert any("<UNK>" in words for words in translations)
    references = [" ".join(split_words(sentence)) for sentence in GERMAN]
    metric = need("sacrebleu").BLEU(tokenize="none", force=True)
    expected = metric.corpus_score(list(map(" ".join, translations)), [references])
    scores = jaxemb.evaluate(PAIRS, learnt)
    assert scores["bleu"] == pytest.approx(expected.score) and 30 < scores["bleu"] < 100
    assert scores["length_ratio"] == pytest.approx(expected.ratio)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))


@pytest.mark.slow
def test_a_saved_model_translates_and_reads_capitals(learnt, tmp_path):
    model = jaxemb.load(learnt)
    model.save(tmp_path / "saved")
    first = jaxemb.translate(ENGLISH[0], learnt)
    assert jaxemb.translate(["", ENGLISH[0]], tmp_path / "saved") == [[], first] and first
    assert jaxemb.translate(ENGLISH[0].replace("river", "RIVER"), model) == first
    with pytest.raises(jaxemb.JaxembError, match="Text 1 has 513 words"):
        jaxemb.translate(["Yes", "Yes " * 513], model)
    with pytest.raises(jaxemb.JaxembError, match="no output layer"):
        jaxemb.score(["Yes"], model)


@pytest.mark.slow
def test_a_translation_that_never_ends_is_stopped(runs):
    stored = read_model(runs("cove"))
    softmax = stored.params["heads"]["target_softmax"]
    softmax["bias"] = softmax["bias"] + 100 * (np.arange(len(softmax["bias"])) == 5)
    found = jaxemb.translate(["Yes", "Yes " * 32], jaxemb.Model(stored))
    assert list(map(len, found)) == [12, 74]


@pytest.mark.slow
def test_predict_points_to_translate(runs):
    with pytest.raises(jaxemb.JaxembError, match=r"call `jaxemb\.translate`"):
        jaxemb.predict("Yes", runs("cove"))


def test_other_models_do_not_translate(models):
    with pytest.raises(jaxemb.JaxembError, match="does not translate"):
        jaxemb.translate("Yes", models("word2vec"))


@pytest.mark.slow
def test_resuming_is_exact(runs, tmp_path):
    folder = shutil.copytree(runs("cove"), tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "12")
    resumed = train("cove", folder, {"data.eval": PAIRS})
    assert losses(resumed) == losses(read_metrics(runs("cove")))
    assert_trees_close(read_model(folder).params, read_model(runs("cove")).params, 0)


@pytest.mark.slow
def test_four_devices_give_the_same_run(runs, tmp_path, use_devices, monkeypatch):
    expected = read_metrics(runs("cove"))
    use_devices(4)
    monkeypatch.setattr("jaxemb.devices.sharding._MIN_SHARDED_SIZE", 1)
    settings = {"train.sharding": "fsdp", "train.remat": True, "data.eval": PAIRS}
    found = train("cove", tmp_path, settings)
    assert losses(found) == pytest.approx(losses(expected), abs=1e-4)
    for key in ("eval_loss", "eval_length_ratio"):
        assert found[-1][key] == pytest.approx(expected[-1][key], abs=1e-4)


@pytest.fixture
def glove(tmp_path):
    vectors = dict(zip(["river", "snow", "zebra"], np.arange(24).reshape(3, 8) / 8, strict=True))
    lines = (f"{word} {' '.join(map(str, vector))}\n" for word, vector in vectors.items())
    (tmp_path / "glove.txt").write_text("".join(lines))
    return tmp_path / "glove.txt", vectors


@pytest.mark.slow
@pytest.mark.parametrize("is_fixed", [True, False])
def test_static_vectors_are_a_start_or_stay_fixed(glove, tmp_path, is_fixed):
    path, vectors = glove
    objective = {"vectors": path, "fix_vectors": is_fixed}
    train("cove", tmp_path / "run", {"objective": objective, "optimizer.weight_decay": 0.1})
    stored = read_model(tmp_path / "run")
    rows = [stored.vocabulary.ids[word] for word in ("river", "Snow")]
    moved = abs(stored.params["model"]["words"]["embedding"][rows] - list(vectors.values())[:2])
    assert moved.max() == 0 if is_fixed else 0 < moved.max() < 0.1


@pytest.mark.slow
def test_static_vectors_must_fit(glove, tmp_path):
    with pytest.raises(jaxemb.JaxembError, match=r"8 numbers a word.*word_width is 4. Set it to 8"):
        train("cove", tmp_path / "run", {"objective.vectors": glove[0], "model.word_width": 4})


@pytest.mark.slow
def test_a_model_continues_with_new_words_on_both_sides(learnt, tmp_path):
    rows = [{"source": "Zebras, zebras, zebras", "target": "Zebras! Zebras! Pferde!"}] * 20
    settings = {"init_from": learnt, "data.train": [rows, PAIRS], "optimizer.learning_rate": 1e-9}
    train("cove", tmp_path, settings)
    old, new = read_model(learnt), read_model(tmp_path)
    assert "zebras" in new.vocabulary.ids and "Pferde" in new.vocabulary.target.ids

    def vectors(model):
        source, target = model.params["model"]["words"], model.params["heads"]["target_softmax"]
        ids = model.vocabulary.ids["river"], model.vocabulary.target.ids["Fluss"]
        return source["embedding"][ids[0]], target["embedding"][ids[1]]

    assert old.vocabulary.target.ids["Fluss"] != new.vocabulary.target.ids["Fluss"]
    assert_trees_close(vectors(new), vectors(old), 1e-6)


@pytest.mark.slow
def test_it_is_fine_tuned(runs, tmp_path):
    topics = ROOT / "configs" / "sample-topics.csv"
    settings = {"init_from": runs("cove"), "data.train": topics, "optimizer.learning_rate": 0.02}
    jaxemb.finetune("classification", tmp_path, settings | {"train.steps": 40})
    assert jaxemb.evaluate(topics, tmp_path)["accuracy"] > 0.8


def test_pairs_and_plain_text_are_not_mistaken_for_each_other(tmp_path):
    pairs = prepare(tiny_config("cove"), tmp_path / "pairs").folder
    text = prepare(tiny_config("elmo"), tmp_path / "text").folder
    with pytest.raises(jaxemb.JaxembError, match="is for sentence pairs, and elmo trains on plain"):
        train("elmo", tmp_path / "a", {"data.train": pairs})
    with pytest.raises(jaxemb.JaxembError, match="is for plain text, and cove trains on sentence"):
        train("cove", tmp_path / "b", {"data.train": text})
    with pytest.raises(jaxemb.JaxembError, match=r"sample.txt has no file of translations"):
        train("cove", tmp_path / "c", {"data.train": SAMPLE})
    with pytest.raises(jaxemb.JaxembError, match="pair_column is for translation"):
        train("elmo", tmp_path / "d", {"data.pair_column": "target"})


@pytest.mark.slow
def test_the_preset_lowers_for_accelerators(use_devices):
    use_devices(4)
    settings = RunConfig.read("cove", {"train.sharding": "fsdp", "train.dtype": "bfloat16"})
    traced = trace_phase(planned_trainer(settings, sharding.make_mesh()), 0)
    for platform in ("tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "num_partitions = 4" in text and "50000x600xbf16" in text


@pytest.mark.tpu_compiler
def test_the_preset_compiles_for_v5e_8():
    if not os.environ.get("JAXEMB_TEST_TPU_COMPILER"):
        pytest.skip("needs the tpu extra, and JAXEMB_TEST_TPU_COMPILER=1")
    trainer = planned_trainer(RunConfig.read("cove"), tpu_mesh("v5e-8"))
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        compiled = trace_phase(trainer, 0).lower().compile()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert device_memory(compiled) < 16 * 2**30
