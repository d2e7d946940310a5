"""GPT-1's way of fine-tuning, against transformers."""

import json

import numpy as np
import pytest

import jaxemb
from tests.checkpoint.random_folders import GPT

PAIRS = [
    ("the mill was cold", "so the clerk left"),
    ("a warm bank", "yes"),
    ("no", "the <delimiter> boat"),
]
LABELS = [0, 1, 1]


def save_random(family, folder, transformers, torch, **settings):
    """A tiny model with a vocabulary of single letters, in the family's own kind of tokenizer."""
    letters = [*"abcdefghijklmnopqrstuvwxyz<>"]
    if family == "openai-gpt":
        pieces, kind = ["<unk>", *letters, *(f"{x}</w>" for x in letters)], "OpenAIGPTTokenizer"
    else:
        pieces, kind = ["<|endoftext|>", "Ġ", *letters], "GPT2Tokenizer"
    getattr(transformers, kind)({x: n for n, x in enumerate(pieces)}, []).save_pretrained(folder)
    sizes = {**GPT, "n_layer": 1, "vocab_size": len(pieces), "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return len(pieces)


@pytest.mark.parametrize(
    ("family", "settings"), [("openai-gpt", {}), ("gpt2", {"tie_word_embeddings": False})]
)
def test_the_losses_and_the_export_match_transformers(
    transformers, torch, tmp_path, family, settings
):
    size = save_random(family, tmp_path / "start", transformers, torch, **settings)
    rows = [
        {"text": a, "text_pair": b, "label": n} for (a, b), n in zip(PAIRS, LABELS, strict=True)
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    # The one step is at a rate of 0, so the saved model is the one whose losses are logged.
    step = {"train.steps": 1, "train.batch_size": 3, "optimizer.warmup": 1, "task.dropout": 0}
    files = {"init_from": tmp_path / "start", "data.train": tmp_path / "a.json"}
    (logged,) = (r for r in jaxemb.finetune("gpt1", tmp_path / "run", step | files) if "loss" in r)
    model = jaxemb.load(tmp_path / "run")
    model.save(tmp_path / "export", "huggingface")

    before, after = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / x) for x in ("start", "export")
    )
    rows = [
        [size, *before(a).input_ids, size + 1, *before(b).input_ids, size + 2] for a, b in PAIRS
    ]
    assert [after(*pair).input_ids for pair in PAIRS[:2]] == rows[:2]
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "export"
    )
    language_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    language_model.resize_token_embeddings(size + 3, mean_resizing=False)
    params = model.stored.params
    tables = [params["model"]["embeddings"]["pieces"], params["heads"].get("next_piece")]
    with torch.no_grad():
        # Only the three new rows are ours.
        theirs = language_model.get_input_embeddings(), language_model.get_output_embeddings()
        for layer, table in zip(theirs, tables, strict=True):
            layer.weight[size:] = torch.tensor((table or tables[0])["embedding"][size:])
        inputs = [torch.tensor([row]) for row in rows]
        logits = torch.cat([classifier(ids).logits for ids in inputs])
        means = [language_model(ids, labels=ids).loss.item() for ids in inputs]
    task_loss = torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS)).item()
    next_piece_loss = np.average(means, weights=[len(row) - 1 for row in rows])
    assert logged["next_piece_loss"] == pytest.approx(next_piece_loss, rel=1e-5)
    assert logged["loss"] == pytest.approx(task_loss + 0.5 * next_piece_loss, rel=1e-5)
    for source in (model, tmp_path / "export"):
        scores = [list(found["scores"].values()) for found in jaxemb.predict(PAIRS, source)]
        np.testing.assert_allclose(scores, logits.softmax(-1), atol=1e-5)


def test_the_extra_loss_needs_a_causal_model_that_is_trained(task_config, tmp_path):
    with pytest.raises(jaxemb.JaxembError, match="needs a model that predicts the next piece"):
        jaxemb.finetune(task_config("classification", lm_weight=0.5), tmp_path)
    with pytest.raises(jaxemb.JaxembError, match=r"need task\.method=full"):
        jaxemb.finetune("gpt1", tmp_path, {"task.method": "features"})
