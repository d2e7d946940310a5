"""One harness for every family: against transformers, packed and alone, and through an export."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint.families import FAMILIES
from jaxemb.text.subwords import Tokenizer
from jaxemb.text.words import Text
from tests.tiny import assert_trees_close

TEXTS = [
    "We sat on the bank.",
    "Hypatia's naïve co-op can't pay 12,50 € for crème brûlée 🙂",
    "Yes",
    "The growers who had planted early found that the rows nearest the stream had washed out.",
    " ".join(["The river rose, and the miller counted his sacks again."] * 16),
    ["Pre-split", "words", "stay", "as", "they", "are", "."],
]
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
GPT = {"n_embd": 32, "n_layer": 3, "n_head": 4}
DEBERTA = {  # so few buckets that short texts reach the logarithmic ones
    **SMALL,
    "relative_attention": True,
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": "p2c|c2p",
    "position_buckets": 8,
    "max_relative_positions": 24,
}
MODERNBERT = {**SMALL, "num_hidden_layers": 4, "local_attention": 8, "pad_token_id": 0}
RANDOM = {
    "bert": ("AutoModelForPreTraining", SMALL),
    "distilbert": (
        "AutoModelForMaskedLM",
        {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 48},
    ),
    "roberta": ("AutoModelForMaskedLM", SMALL),
    "xlm-roberta": ("AutoModelForMaskedLM", SMALL),
    "albert": ("AutoModelForPreTraining", {**SMALL, "embedding_size": 16}),
    "electra": ("AutoModelForPreTraining", {**SMALL, "embedding_size": 16}),
    "electra generator": ("AutoModelForMaskedLM", {**SMALL, "embedding_size": 32}),
    "gpt2": ("AutoModelForCausalLM", GPT),
    "gpt2 untied": ("AutoModelForCausalLM", {**GPT, "tie_word_embeddings": False}),
    "openai-gpt": ("AutoModelForCausalLM", GPT),
    "camembert": ("AutoModelForMaskedLM", {**SMALL, "hidden_act": "relu"}),
    "mpnet": ("AutoModelForMaskedLM", SMALL),
    "deberta-v2": ("AutoModelForMaskedLM", DEBERTA),
    "deberta-v2 convolved": ("AutoModelForMaskedLM", {**DEBERTA, "conv_kernel_size": 3}),
    "deberta-v2 absolute": ("AutoModelForMaskedLM", {**SMALL, "type_vocab_size": 2}),
    "modernbert": ("AutoModelForMaskedLM", MODERNBERT),
}
PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in (
            "google-bert/bert-base-uncased",
            "google-bert/bert-base-cased",
            "distilbert/distilbert-base-uncased",
            "FacebookAI/roberta-base",
            "FacebookAI/xlm-roberta-base",
            "albert/albert-base-v2",
            "distilbert/distilgpt2",
            "openai-community/openai-gpt",
            "sentence-transformers/all-mpnet-base-v2",
            "answerdotai/ModernBERT-base",
            *os.environ.get("JAXEMB_TEST_MODELS", "").split(),
        )
    ),
]


@pytest.fixture
def reference(torch, transformers):
    """Every layer's word vectors, by transformers alone."""

    def vectors(name, texts, dtype=torch.float32):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name, dtype=dtype).eval()
        for text in map(Text.of, texts):
            inputs = tokenizer(
                text.string, return_offsets_mapping=True, return_special_tokens_mask=True
            )
            with torch.no_grad():
                output = model(torch.tensor([inputs["input_ids"]]), output_hidden_states=True)
            states = torch.cat(output.hidden_states).numpy()
            spans, pieces = np.array(inputs["offset_mapping"]), inputs.tokens()
            for index, piece in enumerate(pieces[:-1]):
                if piece in ("▁", "Ġ") and pieces[index + 1][0] not in "▁Ġ":
                    spans[index] = spans[index + 1, 0] + np.arange(2)  # it opens the next word
            rows = [(spans[:, 0] < end) & (spans[:, 1] > start) for start, end in text.spans]
            yield np.stack([states[:, row].mean(axis=1) for row in rows], axis=1)

    vectors.exact = functools.partial(vectors, dtype=torch.float64)
    return vectors


def check(reference, name, texts, export):
    model = jaxemb.load(name)
    model.save(export, "huggingface")
    packed, reloaded = model.embed(texts, layers="all"), jaxemb.load(export)
    assert reloaded.config == model.config
    assert_trees_close(reloaded._stored.params, model._stored.params, 0)
    gaps = {"ours": [], "theirs": [], "relative": []}
    oracles = reference.exact(name, texts), reference(name, texts), reference(export, texts)
    for text, ours, exact, theirs, exported in zip(texts, packed, *oracles, strict=True):
        largest = np.abs(exact).max(axis=(1, 2), keepdims=True)
        gaps["theirs"].append(np.abs(theirs - exact).max())
        np.testing.assert_array_equal(exported, theirs)
        for found in (ours.vectors, reloaded.embed([text], layers="all")[0].vectors):
            gaps["ours"].append(np.abs(found - exact).max())
            gaps["relative"].append((np.abs(found - exact) / largest).max())
    ours, theirs, relative = (max(found) for found in gaps.values())
    print(f"{name}: {ours:.1e} from float64, or {relative:.1e} of a layer's scale ({theirs:.1e})")
    assert relative < 1e-4
    # Rounding differs between two float32 programs, but should be of one size in both.
    assert ours < 5 * theirs


@pytest.mark.hub
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_weights(reference, ud_sentences, tmp_path, name):
    check(reference, name, [*TEXTS, *ud_sentences[:24]], tmp_path)


@pytest.fixture
def make_random(torch, transformers, models, tmp_path):
    def make(name):
        kind, sizes = RANDOM[name]
        config = transformers.AutoConfig.for_model(name.split()[0], vocab_size=320, **sizes)
        torch.manual_seed(0)
        model = getattr(transformers, kind).from_config(config)
        for parameter in model.parameters():  # or biases and norms would all be alike
            parameter.data += 0.1 * torch.randn_like(parameter)
        folder = tmp_path / "random"
        model.save_pretrained(folder)
        files = models("bert")._stored.vocabulary.files()
        if name in (
            "roberta",
            "xlm-roberta",
            "camembert",
            "mpnet",
        ):  # it takes id 1 for padding, so that must not be the unknown piece
            swapped = files["vocab.txt"].replace("[PAD]\n[UNK]", "[UNK]\n[PAD]")
            files = Tokenizer.from_files({"vocab.txt": swapped}, name).files()
        for file, content in files.items():
            (folder / file).write_text(content, "utf-8")
        return model, folder

    return make


def test_every_family_is_covered():
    assert set(FAMILIES) <= set(RANDOM)


@pytest.mark.parametrize("name", RANDOM)
def test_random_weights(reference, make_random, transformers, tmp_path, name):
    _, folder = make_random(name)
    check(reference, folder, TEXTS, tmp_path / "export")
    (architecture,) = json.loads((tmp_path / "export" / "config.json").read_text())["architectures"]
    _, report = getattr(transformers, architecture).from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert not report["missing_keys"]
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    config = jaxemb.load(folder).config
    assert exported.model_max_length == config.max_length
    assert ("token_type_ids" in exported("a", "b")) == (config.num_types > 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sharded_half_precision(reference, make_random, torch, tmp_path, dtype):
    model, folder = make_random("bert")
    (folder / "model.safetensors").unlink()
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    (expected,) = reference(folder, TEXTS[:1])
    np.testing.assert_allclose(jaxemb.load(folder).embed(TEXTS[0]).vectors, expected[-1], atol=1e-4)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pytorch_files_are_read_but_never_run(make_random, torch, tmp_path):
    model, folder = make_random("bert")
    expected = jaxemb.load(folder).params
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert_trees_close(jaxemb.load(folder).params, expected, 0)

    torch.save({"weight": Trap(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(jaxemb.JaxembError, match="more than weights"):
        jaxemb.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilgpt2"]
)
def test_awkward_text(transformers, name):
    model = jaxemb.load(name)
    tokenizer = model._stored.vocabulary
    assert not set(tokenizer.tokenize(["a <s></s> <mask> <|endoftext|>"])[0].ids) & set(
        tokenizer.control_ids
    )
    assert model.config.max_length in (512, 1024)
    assert np.isfinite(model.embed([["word"] * 1100])[0].vectors).all()

    words = ["Hypatia", "東京", "ǂ", "5€"]  # XLM-R and RoBERTa open some with a bare space mark
    theirs = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    owners = theirs(words, is_split_into_words=True, add_special_tokens=False).word_ids()
    pieces, firsts = (
        model.embed([words], **option)[0] for option in ({"unit": "piece"}, {"pooling": "first"})
    )
    np.testing.assert_array_equal(
        firsts.vectors, pieces.vectors[[owners.index(n) for n in range(4)]]
    )
