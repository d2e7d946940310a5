"""Llama, Qwen, EuroBERT and Nomic's BERT under heads, and as sentence models."""

import numpy as np
import pytest

import jaxemb
from tests.checkpoint.random_folders import save_random
from tests.tiny import ROOT, sample_sentences

TEXTS = ["We sat on the bank.", "The miller counted his sacks again, and slept."]


@pytest.fixture
def make(transformers, models, tmp_path):
    def make(name, task=None, **changes):
        wordpiece = models("bert").stored.vocabulary
        auto_class = None if task is None else f"AutoModel{task}"
        return save_random(name, tmp_path / "random", wordpiece, auto_class, **changes)

    return make


def logits_of(transformers, folder, task, *texts):
    network, report = getattr(transformers, f"AutoModel{task}").from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    inputs.pop("token_type_ids", None)
    return network(**inputs)[0].detach()[0]


def check_classifier(transformers, ours, theirs):
    for text, row in zip(TEXTS, jaxemb.predict(TEXTS, ours), strict=True):
        expected = logits_of(transformers, theirs, "ForSequenceClassification", text).softmax(0)
        assert list(row["scores"].values()) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", {}),
        ("eurobert", {"classifier_pooling": "late"}),
        pytest.param("eurobert", {"classifier_pooling": "mean"}, marks=pytest.mark.slow),
        pytest.param("nomic_bert", {}, marks=pytest.mark.slow),
    ],
)
def test_a_published_classifier(make, transformers, tmp_path, name, settings):
    make(name, "ForSequenceClassification", num_labels=3, **settings)
    model = jaxemb.load(tmp_path / "random")
    model.save(tmp_path / "export", "huggingface")
    for theirs in ("random", "export"):
        check_classifier(transformers, model, tmp_path / theirs)


@pytest.mark.parametrize("task", ["ForQuestionAnswering", "ForTokenClassification"])
def test_other_heads_go_there_and_back(make, torch, transformers, tmp_path, task):
    make("llama", task)
    jaxemb.load(tmp_path / "random").save(tmp_path / "export", "huggingface")
    both = [logits_of(transformers, tmp_path / name, task, *TEXTS) for name in ("random", "export")]
    assert torch.equal(*both)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("eurobert", {}), ("eurobert", {"tie_word_embeddings": True}), ("nomic_bert", {})],
)
def test_masked_pieces_are_scored(make, torch, transformers, tmp_path, name, settings):
    network = make(name, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "random")
    ids = tokenizer(TEXTS[0], return_tensors="pt").input_ids
    inner = torch.arange(1, ids.shape[1] - 1)
    masked = ids.repeat(len(inner), 1)
    masked[inner - 1, inner] = tokenizer.mask_token_id
    nats = -network(masked).logits.log_softmax(-1)[inner - 1, inner, ids[0, inner]].sum().item()
    (row,) = jaxemb.score(TEXTS[0], tmp_path / "random")
    assert row["bits"] == pytest.approx(nats / np.log(2), abs=1e-3)


@pytest.fixture
def qwen3_embedding(make, need, transformers, tmp_path):
    """As Qwen3-Embedding is laid out: an end token, pooled, and a prompt for queries alone."""
    library = need("sentence_transformers")
    modules = need("sentence_transformers.sentence_transformer.modules")
    make("qwen3", "")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "random", padding_side="left")
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(tmp_path / "random")
    steps = modules.Pooling(32, "lasttoken"), modules.Normalize()
    model = library.SentenceTransformer(
        modules=[modules.Transformer(str(tmp_path / "random")), *steps],
        prompts={"query": "Instruct: Find the passage\nQuery:", "document": ""},
        device="cpu",
    )
    model.save(str(tmp_path / "sentences"), create_model_card=False)
    return tmp_path / "sentences"


def check_sentence_vectors(need, ours, theirs):
    library = need("sentence_transformers").SentenceTransformer(str(theirs), device="cpu")
    model = jaxemb.load(ours)
    for prompt in ("query", "document"):
        expected = library.encode(TEXTS, prompt_name=prompt)
        np.testing.assert_allclose(model.embed_sentences(TEXTS, prompt=prompt), expected, atol=1e-5)


def test_qwen3_gives_sentence_transformers_vectors(need, qwen3_embedding):
    assert jaxemb.load(qwen3_embedding).inputs("Yes").pieces[0][-1] == "<|endoftext|>"
    check_sentence_vectors(need, qwen3_embedding, qwen3_embedding)


@pytest.mark.slow
def test_qwen3_is_trained_on_pairs(need, qwen3_embedding, tmp_path):
    texts = sample_sentences()[:16]
    settings = {
        "init_from": qwen3_embedding,
        "data": {
            "train": [{"anchor": text[:20], "positive": text} for text in texts],
            "holdout": 0,
        },
        "optimizer.learning_rate": 0.01,
        "train": {"steps": 20, "batch_size": 8},
    }
    jaxemb.finetune("contrastive", tmp_path / "run", settings)
    jaxemb.load(tmp_path / "run").save(tmp_path / "export", "huggingface")
    check_sentence_vectors(need, tmp_path / "run", tmp_path / "export")
    before, after = (
        jaxemb.evaluate(settings["data"]["train"], model)["mrr_at_10"]
        for model in (qwen3_embedding, tmp_path / "run")
    )
    assert after > before + 0.2


@pytest.mark.slow
def test_a_classifier_whose_texts_end_with_padding_exports(qwen3_embedding, transformers, tmp_path):
    settings = {
        "init_from": qwen3_embedding,
        "data.train": ROOT / "configs/sample-topics.csv",
        "task.dropout": 0.05,
        "optimizer": {"name": "muon", "learning_rate": 0.01},
        "train.steps": 30,
    }
    jaxemb.finetune("classification", tmp_path / "run", settings)
    assert jaxemb.evaluate(settings["data.train"], tmp_path / "run")["accuracy"] > 0.7
    jaxemb.load(tmp_path / "run").save(tmp_path / "export", "huggingface")
    for ours in ("run", "export"):
        check_classifier(transformers, tmp_path / ours, tmp_path / "export")

    path = tmp_path / "export/config.json"
    path.write_text(path.read_text().replace('"pad_token_id": null', '"pad_token_id": 0'))
    with pytest.warns(jaxemb.JaxembWarning, match="without its head"):
        assert not jaxemb.load(path.parent).labels
