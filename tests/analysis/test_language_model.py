import json

import numpy as np
import pytest

import jaxemb
from jaxemb.cli.main import app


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
    with pytest.warns(jaxemb.JaxembWarning, match=r"use jaxemb\.score"):
        jaxemb.surprisal(texts, model)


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
    with pytest.raises(jaxemb.JaxembError, match="needs GPT-2"):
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
