import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint.model_files import read_model
from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
from jaxemb.pretraining.run_vocabulary import with_added_words
from tests.tiny import SAMPLE

UNCHANGED = {"data.train": SAMPLE, "data.length": 32, "train.steps": 1, "optimizer.warmup": 1}


def table(model, name):
    return model.params["model"]["embeddings"][name]["embedding"]


@pytest.fixture(scope="module")
def adapted(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    (folder / "words.txt").write_text("Riverbank\r\n\r\nthe\nriverbank\n sandbar \n", "utf-16")
    growth = {"vocabulary.add": folder / "words.txt", "model.num_positions": 100}
    settings = UNCHANGED | growth | {"init_from": runs("bert"), "data.length": 100}
    with pytest.warns(jaxemb.JaxembWarning, match=r"init_from, so model\.num_layers stays 2\."):
        jaxemb.pretrain("bert-tiny", folder / "run", settings | {"model.num_layers": 5})
    return folder / "run"


def test_new_words_start_from_the_mean_of_their_pieces(runs, adapted):
    old, new = read_model(runs("bert")), read_model(adapted)
    assert jaxemb.tokenize("The Riverbank, a sandbar", adapted)[1:3] == ["riverbank", ","]
    assert new.config.vocab_size == old.config.vocab_size + 2
    np.testing.assert_array_equal(table(new, "pieces")[:-2], table(old, "pieces"))
    biases = [model.params["heads"]["masked_word"]["bias"] for model in (old, new)]
    for row, (pieces, _) in enumerate(old.vocabulary.tokenize(["riverbank", "sandbar"]), -2):
        assert len(pieces) > 1
        np.testing.assert_allclose(table(new, "pieces")[row], table(old, "pieces")[pieces].mean(0))
        assert biases[1][row] == pytest.approx(biases[0][pieces].mean())


def test_a_longer_table_repeats_the_old_one(runs, models, adapted):
    old, new = (table(read_model(folder), "positions") for folder in (runs("bert"), adapted))
    np.testing.assert_array_equal(new, old[np.arange(100) % 48])
    found, before = (model.embed("We sat.") for model in (jaxemb.load(adapted), models("bert")))
    np.testing.assert_allclose(found.vectors, before.vectors, atol=1e-5)


def test_transformers_reads_the_new_words(adapted, transformers, tmp_path):
    jaxemb.load(adapted).save(tmp_path, "huggingface")
    text = "A sandbar, sandbars and the Riverbank."
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = read_model(adapted).vocabulary.tokenize([text])[0].ids.tolist()
    assert theirs(text, add_special_tokens=False).input_ids == ours


@pytest.mark.hub
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "albert/albert-base-v2"])
def test_new_words_leave_the_other_pieces_alone(name):
    old = read_vocabulary(name)
    new = with_added_words(old, ("ibuprofen",))
    before, after = (old.tokenize([text])[0].ids.tolist() for text in ("Take", " twice a day"))
    assert new.tokenize(["Take ibuprofen twice a day"])[0].ids.tolist() == [
        *before,
        len(old),
        *after,
    ]


@pytest.mark.slow
def test_a_fresh_head_is_announced(runs, tmp_path):
    settings = UNCHANGED | {"init_from": runs("bert")}
    with pytest.warns(jaxemb.JaxembWarning, match="start at random: span_boundary"):
        jaxemb.pretrain("bert-tiny", tmp_path, settings | {"objective.span_boundary": True})
