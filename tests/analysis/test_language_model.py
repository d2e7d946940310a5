import json
import warnings

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.cli.main import app
from jaxemb.text.characters import spell, spell_boundaries


def test_fill_mask_matches_transformers(models, torch, transformers, tmp_path):
    models("bert").save(tmp_path / "bert", "huggingface")
    text = "The [MASK] runs past the [MASK]."
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "bert")
    inputs = tokenizer(text, return_tensors="pt")
    logits = transformers.BertForPreTraining.from_pretrained(tmp_path / "bert")(**inputs)[0]
    best = logits[inputs["input_ids"] == tokenizer.mask_token_id].softmax(-1).topk(3)
    found = jaxemb.fill_mask(text, models("bert"), top=3)
    assert [row["score"] for row in found] == pytest.approx(best.values.flatten().tolist(), 1e-4)
    assert [row["mask"] for row in found] == [0, 0, 0, 1, 1, 1]


@pytest.mark.slow
def test_elmo_is_surprised_by_what_it_has_read_alone(models):
    first, second = (
        jaxemb.surprisal(["The", "river", *ending], models("elmo"))
        for ending in (["runs", "past", "it"], ["zzz", "past", "it"])
    )
    for key, same, changed in (("bits", slice(2), 3), ("backward_bits", slice(3, 5), 1)):
        one, other = (np.array([row[key] for row in rows]) for rows in (first, second))
        np.testing.assert_allclose(one[same], other[same], atol=1e-5)
        assert abs(one[changed] - other[changed]) > 1e-5
    assert [row["known"] for row in second[1:3]] == [True, False]


def test_elmos_score_is_the_sum_of_its_surprisals(models):
    texts = ["The river runs past the bank.", "", "The river"]
    model, rows = models("elmo"), jaxemb.score(texts, models("elmo"))
    each = [[word["bits"] for word in jaxemb.surprisal(text, model)] for text in texts]
    assert [row["bits"] for row in rows] == pytest.approx(list(map(sum, each)), abs=1e-4)
    (after,) = jaxemb.score("past the bank.", model, prefix="The river runs")
    assert (after["bits"], after["tokens"]) == (pytest.approx(sum(each[0][3:]), abs=1e-4), 4)
    with pytest.warns(jaxemb.JaxembWarning, match=r"1 word\(s\) are not in the model's vocab"):
        jaxemb.score(["The zzz"], model)


def test_elmo_scores_by_default_as_in_running_text(models):
    model = models("elmo")
    softmax, length = model.stored.params["heads"]["softmax"], model.config.word_length
    opening = spell_boundaries(length)[:1]

    def bits_of_the(tokens):
        """By the module alone, which reads the tokens from a zero state."""
        layers = model.module.apply({"params": model.params}, tokens[None]).layers
        logits = softmax["embedding"] @ layers[-1, 0, -1, : model.dim // 2] + softmax["bias"]
        return -jax.nn.log_softmax(logits)[model.stored.vocabulary.ids["The"]] / np.log(2)

    sentence = spell(b"The miller counted his sacks again by the river .".split(), length)
    as_in_training = bits_of_the(np.concatenate([opening, sentence, opening]))
    with warnings.catch_warnings(action="error", category=jaxemb.JaxembWarning):
        by_default = jaxemb.surprisal("The river rose.", model)[0]["bits"]
    assert abs(by_default - as_in_training) < abs(bits_of_the(opening) - as_in_training) / 4


def test_surprisal_of_many_texts_has_a_row_for_every_word(models, need):
    model, texts = models("elmo"), ["The river rose.", "", "It fell"]
    expected = [
        pytest.approx({"line": line, **row}, abs=1e-4)
        for line, text in enumerate(texts)
        for row in jaxemb.surprisal(text, model)
    ]
    assert len(expected) == 6
    frame = need("pandas").DataFrame({"item": [7, 8, 9], "text": texts})
    for given in (frame, frame["text"], texts, iter([["The", "river", "rose", "."], [], texts[2]])):
        assert jaxemb.surprisal(given, model) == expected
    assert [row["line"] for row in jaxemb.surprisal([{"text": "It"}] * 2, model)] == [0, 1]
    with pytest.raises(jaxemb.JaxembError, match=r"words of one text.*or several texts"):
        jaxemb.surprisal(["Yes.", "The river rose."], model)


def test_the_commands_read_a_file_that_their_argument_names(runs, models, tmp_path, capsys):
    def run(command, argument, kind):
        app([command, str(argument), "-m", str(runs(kind)), "--json"], standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    for name in ("stimuli.txt", "my stimuli"):
        (tmp_path / name).write_text("river\nrose\n")
        rows = run("surprisal", tmp_path / name, "elmo")
        assert [(row["line"], row["word"]) for row in rows] == [(0, "river"), (1, "rose")]
    assert run("surprisal", "It rose.", "elmo") == jaxemb.surprisal("It rose.", models("elmo"))
    with pytest.raises(jaxemb.JaxembError, match=r"No such file.*stimuli.txt"):
        run("surprisal", tmp_path / "stimul.txt", "elmo")
    (tmp_path / "cloze.csv").write_text("item,text\n1,The [MASK] rose.\n")
    expected = jaxemb.fill_mask(["The [MASK] rose."], models("bert"))
    assert run("fill-mask", tmp_path / "cloze.csv", "bert") == expected


def test_a_text_past_the_models_length_is_scored_whole(models):
    text, model = "The river runs past the bank. " * 12, models("bert")
    (row,) = jaxemb.score(text, model)
    assert row["tokens"] == len(jaxemb.tokenize([text], model)[0]) > model.config.max_length
    assert 1 < row["bits"] / row["tokens"] < 12


def test_the_score_command_writes_a_row_for_each_line(runs, models, tmp_path):
    (tmp_path / "in.txt").write_text("The river rose.\n\n=The rose river.\n")
    out = tmp_path / "out.jsonl"
    app(
        ["score", f"{tmp_path}/in.txt", "-m", f"{runs('bert')}", "-o", f"{out}"],
        standalone_mode=False,
    )
    rows = list(map(json.loads, out.read_text().splitlines()))
    assert rows == jaxemb.score(["The river rose.", "", "=The rose river."], models("bert"))


def test_a_model_that_cannot_guess_says_so(models):
    with pytest.raises(jaxemb.JaxembError, match="no masked-word head"):
        jaxemb.fill_mask("A [MASK].", models("elmo"))
    with pytest.raises(jaxemb.JaxembError, match="needs a causal model"):
        jaxemb.surprisal("A word.", models("bert"))


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2_surprisals_add_up_to_its_loss(torch, transformers):
    name, text = "distilbert/distilgpt2", "Hypatia can't sit on the bank."
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text)["input_ids"]]])
    loss = transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()
    model = jaxemb.load(name)
    bits = sum(row["bits"] for row in jaxemb.surprisal(text, model))
    assert bits * np.log(2) == pytest.approx(loss * (ids.shape[1] - 1), rel=1e-4)
    pair = [f"The keys to the cabinet {verb} on the table." for verb in ("are", "is")]
    assert [round(row["bits"], 2) for row in jaxemb.score(pair, model)] == [55.09, 59.28]
    assert round(jaxemb.surprisal(["Otters", "juggle", "pebbles."], model)[0]["bits"], 2) == 22.15
