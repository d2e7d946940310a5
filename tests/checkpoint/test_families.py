"""One harness for every family: against transformers, packed and alone, and through an export."""

import functools
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.serialization import msgpack_serialize
from flax.traverse_util import unflatten_dict

import jaxemb
from jaxemb.batching.sampling import Rows
from jaxemb.checkpoint.families import FAMILIES, family_for
from jaxemb.checkpoint.model_files import read_config, read_model
from jaxemb.devices import sharding
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.run_config import RunConfig, make_objective
from jaxemb.storage.paths import locate
from jaxemb.text.words import Text
from jaxemb.training.run_folder import read_run_config
from tests.checkpoint.random_folders import RANDOM, TODAYS_BLOCK, save_random
from tests.tiny import SAMPLE, assert_trees_close

TEXTS = [
    "We sat on the bank.",
    "Hypatia's naïve co-op can't pay 12,50 € for crème brûlée 🙂",
    "Yes",
    "The growers who had planted early found that the rows nearest the stream had washed out.",
    " ".join(["The river rose, and the miller counted his sacks again."] * 16),
    ["Pre-split", "words", "stay", "as", "they", "are", "."],
]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLD_LINEAR = {"type": "linear", "factor": 3.0}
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
            SMOL,
            *os.environ.get("JAXEMB_TEST_MODELS", "").split(),
        )
    ),
]


@pytest.fixture
def reference(torch, transformers):
    """Every layer's word vectors, by transformers alone."""

    def vectors(name, texts, dtype=torch.float32, padding=0, **settings):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name, dtype=dtype, **settings).eval()
        for weights in model.parameters():  # PyTorch rounds by their alignment in a mapped file.
            weights.data = weights.data.clone()
        for text in map(Text.of, texts):
            inputs = tokenizer(
                text.string, return_offsets_mapping=True, return_special_tokens_mask=True
            )
            ids = torch.tensor([inputs["input_ids"] + [0] * padding])
            mask = (torch.arange(ids.shape[1]) < len(inputs["input_ids"]))[None].long()
            with torch.no_grad():
                output = model(ids, attention_mask=mask, output_hidden_states=True)
            states = torch.cat(output.hidden_states).numpy()[:, : mask.sum()]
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
    assert_trees_close(reloaded.stored.params, model.stored.params, 0)
    exact, usual = list(reference.exact(name, texts)), list(reference(name, texts))
    for exported, expected in zip(reference(export, texts), usual, strict=True):
        np.testing.assert_array_equal(exported, expected)

    def gaps(*runs):
        """The largest from float64: as it is, and as a share of its layer's scale."""
        pairs = [pair for run in runs for pair in zip(run, exact, strict=True)]
        by_layer = [(abs(a - b).max(axis=(1, 2)), abs(b).max(axis=(1, 2))) for a, b in pairs]
        return np.max([(gap.max(), (gap / scale).max()) for gap, scale in by_layer], axis=0)

    alone = [reloaded.embed([text], layers="all")[0].vectors for text in texts]
    ours, relative = gaps([result.vectors for result in packed], alone)
    (theirs, _), bound = gaps(usual), 1e-4
    if "ModernBERT" in str(name):
        # Its layer 16 magnifies rounding a hundredfold at a rare word. How far float32 is off there
        # is chance, in transformers too, so that is run in several ways.
        eager = (reference(name, texts, padding=n, attn_implementation="eager") for n in (0, 7))
        theirs, their_relative = gaps(usual, *eager)
        bound = max(bound, 5 * their_relative)
    print(f"{name}: {ours:.1e} from float64, or {relative:.1e} of a layer's scale ({theirs:.1e})")
    assert relative < bound
    # Rounding differs between two float32 programs, but should be of one size in both.
    assert ours < 5 * theirs


@pytest.mark.hub
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_weights(reference, ud_sentences, tmp_path, name):
    check(reference, name, [*TEXTS, *ud_sentences[:24]], tmp_path)


@pytest.fixture
def make_random(torch, transformers, models, tmp_path):
    def make(name):
        folder = tmp_path / "random"
        return save_random(name, folder, models("bert").stored.vocabulary), folder

    return make


def test_every_family_is_covered():
    assert set(FAMILIES) - set(RANDOM) == {"xlnet"}  # which has test_xlnet.py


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
    assert exported.model_max_length == config.traits().max_length
    assert ("token_type_ids" in exported("a", "b")) == (config.num_types > 1)


@pytest.mark.parametrize(
    "name",
    [
        "modernbert",
        "mpnet",
        "deberta-v2",
        *TODAYS_BLOCK,
        pytest.param(SMOL, marks=[pytest.mark.slow, pytest.mark.hub]),
    ],
)
def test_attention_weights_with_relative_positions(make_random, torch, transformers, name):
    folder = name if name == SMOL else make_random(name)[1]
    model = jaxemb.load(folder)
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    theirs = transformers.AutoModel.from_pretrained(folder, **options).eval()
    ids = torch.tensor(model.inputs(TEXTS[3]).arrays["piece_ids"]).long()
    weights = torch.cat(theirs(ids, output_attentions=True).attentions).detach()
    np.testing.assert_allclose(model.attention(TEXTS[3]).weights, weights, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    ["modernbert", "mpnet", "deberta-v2 convolved", "openai-gpt", "qwen3", "eurobert", "camembert"],
)
@pytest.mark.slow
def test_continued_pre_training(make_random, torch, transformers, tmp_path, name):
    """The loss is transformers' own, before a run and for the run's export."""
    _, folder = make_random(name)
    is_causal = "Causal" in RANDOM[name][0]
    config = {
        "init_from": folder,
        "objective": {"name": "causal_lm"} if is_causal else {"pairs": "none"},
        "data": {"train": SAMPLE, "length": 32},
        "optimizer": {"learning_rate": 0.01, "warmup": 0},
        "train": {"steps": 6, "batch_size": 8},
    }
    jaxemb.pretrain(config, tmp_path / "run")
    jaxemb.load(tmp_path / "run").save(tmp_path / "export", "huggingface")

    corpus = Corpus(tmp_path / "run" / "corpus" / "train")
    settings = read_run_config(locate(tmp_path / "run"), RunConfig)
    objective = make_objective(settings, len(corpus.vocabulary), sharding.make_mesh())
    batch = objective.batch(corpus, Rows((0, 0), 0, 8, range(8)), 32)
    batch["segment_ids"][:] = 1  # transformers cannot pack rows
    batch["piece_ids"] = np.maximum(batch["piece_ids"], 2)  # and counts positions past padding
    score = jax.jit(lambda params: objective(params, None, batch, None).losses.popitem()[1])

    def loss_of(folder):
        with torch.no_grad():
            model = getattr(transformers, RANDOM[name][0]).from_pretrained(folder).eval()
            logits = model(torch.tensor(batch["piece_ids"]).long()).logits
        if not is_causal:
            logits = logits.take_along_dim(torch.tensor(batch["positions"]).long()[..., None], 1)
        targets = torch.tensor(np.where(batch["weights"], batch["targets"], -100)).long()
        theirs = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets).item()
        total, weight = score(read_model(folder).params)
        assert total / weight == pytest.approx(theirs, abs=1e-4)
        return theirs

    assert loss_of(tmp_path / "export") < loss_of(folder) - 0.2


def test_gpt2_with_its_own_output_table_is_as_surprised(make_random, torch):
    model, folder = make_random("gpt2 untied")
    tokenizer = read_model(folder).vocabulary
    ids = torch.tensor([[tokenizer.opening, *tokenizer.tokenize(TEXTS[:1])[0].ids]])
    nats = model.eval()(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    bits = sum(row["bits"] for row in jaxemb.surprisal(TEXTS[0], folder))
    assert bits * np.log(2) == pytest.approx(nats, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("bert", {"position_embedding_type": "relative_key"}),
        ("bert", {"is_causal": True}),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}),
        ("bert", {"quantization_config": {"bits": 4}}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("mpnet", {"relative_attention_num_buckets": 16}),
        ("deberta-v2", {"share_att_key": False}),
        ("deberta-v2", {"pos_att_type": ["c2p"]}),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn"}}),
        ("modernbert", {"mlp_bias": True}),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"auto_map": {"AutoModel": "own.LlamaBidirectionalModel"}}),
        ("qwen2", {"is_causal": False}),
        ("eurobert", {"mlp_bias": True}),
        ("nomic_bert", {"rotary_emb_base": 10_000}),
        ("nomic_bert", {"activation_function": "geglu"}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(make_random, name, setting):
    path = make_random(name)[1] / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(jaxemb.JaxembError, match=next(iter(setting))):
        jaxemb.load(path.parent)


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("eurobert", {"auto_map": {"AutoModel": "own.EuroBertModel"}}),
        ("nomic_bert", {"auto_map": {"AutoModel": "own.NomicBertModel"}, "rotary_emb_base": 1000}),
        ("llama biased", {"rope_parameters": None, "rope_theta": 100, "rope_scaling": OLD_LINEAR}),
        ("qwen3", {"layer_types": None, "sliding_window": 4096}),
    ],
)
def test_configs_as_the_hub_has_them(make_random, name, older):
    path = make_random(name)[1] / "config.json"
    expected, _ = read_config(path.parent)
    path.write_text(json.dumps(json.loads(path.read_text()) | older))
    assert read_config(path.parent)[0] == expected


@pytest.mark.parametrize(("given", "window"), [({}, 4095), ({"sliding_window": None}, None)])
def test_null_turns_mistrals_window_off(given, window):
    assert FAMILIES["mistral"].read_config(given, "").attention.windows == (window,)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "eurobert"])
def test_training_with_dropout_keeps_a_model_in_its_family(name):
    config = FAMILIES[name].read_config({}, "").replace(dropout=0.1, attention_dropout=0.1)
    assert family_for(config) is FAMILIES[name]


def test_an_output_table_of_its_own_overrules_the_config(make_random):
    path = make_random("llama")[1] / "config.json"
    expected = read_model(path.parent)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    assert read_model(path.parent).fingerprint_with_heads() == expected.fingerprint_with_heads()


def test_weights_in_the_flax_layout(make_random):
    model, folder = make_random("bert")
    expected, tree = read_model(folder).params, {}
    for path, module in model.named_modules():
        own = {"Linear": "kernel", "Embedding": "embedding"}.get(type(module).__name__, "scale")
        for name, tensor in module.named_parameters(recurse=False):
            leaf, array = own if name == "weight" else name, tensor.detach().numpy()
            tree[(*path.split("."), leaf)] = array.T if leaf == "kernel" else array
    (folder / "model.safetensors").unlink()
    (folder / "flax_model.msgpack").write_bytes(msgpack_serialize(unflatten_dict(tree)))
    assert_trees_close(read_model(folder).params, expected, 0)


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
    tokenizer = model.stored.vocabulary
    assert not set(tokenizer.tokenize(["a <s></s> <mask> <|endoftext|>"])[0].ids) & set(
        tokenizer.special_ids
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
