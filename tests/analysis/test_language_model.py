import numpy as np
import pytest

import jaxemb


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
    bits = sum(row["bits"] for row in jaxemb.surprisal(text, name))
    assert bits * np.log(2) == pytest.approx(loss * (ids.shape[1] - 1), rel=1e-4)
