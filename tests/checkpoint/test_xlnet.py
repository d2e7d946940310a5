"""XLNet against transformers, with random weights that are large enough for every term to count."""

import functools
import json
import warnings

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.layers.basic import apply
from jaxemb.models.heads.pretraining_heads import TiedHead, piece_table
from jaxemb.models.xlnet import XLNetMemory
from jaxemb.tasks.data.examples import Example
from tests.tasks.test_against_transformers import change_config, our_loss
from tests.text.test_tokenizers import unigram, write
from tests.tiny import ROOT, SAMPLE, assert_trees_close

FIRST, SECOND = "The river rose, and the miller counted", "his sacks again."
SIZES = {"d_model": 32, "n_layer": 3, "n_head": 4, "d_inner": 48, "mem_len": 10}
CHANGED = {"clamp_len": 5, "ff_activation": "gelu_new"}
WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def pieces():
    return unigram(control_symbols=["<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"])


@pytest.fixture
def make(torch, transformers, pieces, tmp_path):
    """Their model and ours, after checking that our export of it is the same to transformers."""

    def make(class_name="XLNetLMHeadModel", **settings):
        torch.manual_seed(0)
        kind = getattr(transformers, class_name)
        theirs = kind(transformers.XLNetConfig(vocab_size=128, **SIZES, **settings)).eval()
        for parameter in theirs.parameters():
            size = 0.1 + 0.3 * torch.rand_like(parameter)
            parameter.data += size * torch.randn_like(parameter).sign()
        theirs.save_pretrained(tmp_path / "theirs")
        ours = jaxemb.load(write(tmp_path / "theirs", {"spiece.model": pieces}))
        ours.save(tmp_path / "export", "huggingface")
        again = jaxemb.load(tmp_path / "export")
        assert (again.config, again.stored.task) == (ours.config, ours.stored.task)
        exported, report = kind.from_pretrained(tmp_path / "export", output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        assert exported.config.architectures == [class_name]
        torch.testing.assert_close(exported.state_dict(), theirs.state_dict(), atol=0, rtol=0)
        # Weights mapped from a file are not aligned, and some CPUs then round matmuls otherwise.
        for parameter in exported.parameters():
            parameter.data = parameter.data.clone()
        ids = torch.arange(24).reshape((1, 2, 12) if "Choice" in class_name else (2, 12))
        torch.testing.assert_close(exported(ids)[0], theirs(ids)[0], atol=0, rtol=0)
        return theirs.requires_grad_(False), ours

    return make


@pytest.fixture
def tokenize(transformers, tmp_path):
    def tokenize(*texts):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs")
        return tokenizer(*texts, padding=True, return_token_type_ids=True, return_tensors="pt")

    return tokenize


def test_every_layer_of_packed_texts_and_pairs(make, tokenize):
    theirs, ours = make("XLNetModel")
    texts = [FIRST, SECOND, "again"]
    for pairs in (None, texts[::-1]):
        # transformers pads on the left, and we pack or pad on the right.
        inputs = tokenize(texts, pairs)
        output = theirs(**inputs, output_hidden_states=True, output_attentions=True)
        layers, weights = np.stack(output.hidden_states), np.stack(output.attentions)
        embedded = ours.embed(texts, layers="all", unit="piece", pairs=pairs)
        summaries = ours.embed(texts, unit="sentence", pooling="last", pairs=pairs)
        batch, maps = ours.inputs(texts, pairs), ours.attention(texts, pairs)
        for row, size in enumerate(inputs["attention_mask"].sum(axis=1).tolist()):
            close(embedded[row].vectors, layers[:, row, -size:-2])
            close(summaries[row].vectors[0], layers[-1, row, -1])
            close(maps[row].weights, weights[:, row, :, -size:, -size:])
            for name, their_name in (("piece_ids", "input_ids"), ("type_ids", "token_type_ids")):
                assert (
                    batch.arrays[name][row, :size].tolist()
                    == inputs[their_name][row, -size:].tolist()
                )


def test_doubled_quotes_are_one_piece_for_both_of_their_words(make, tokenize):
    theirs, ours = make("XLNetModel")
    text = "said ``the growers'' again''"
    expected = theirs(**tokenize(text)).last_hidden_state[0, :-2]
    with warnings.catch_warnings(action="error", category=jaxemb.JaxembWarning):
        close(ours.embed(text, unit="piece").vectors, expected)
        words = ours.embed(text)
    assert words.words[-2:] == ["'", "'"]
    close(words.vectors[-2:], expected[[-1, -1]])


@pytest.mark.parametrize("inputs", [{}, {"model_input_names": WITH_TYPES}], ids=["plain", "types"])
def test_sentence_vectors_without_the_prompt(make, need, tmp_path, inputs):
    library = need("sentence_transformers")
    modules = library.sentence_transformer.modules
    make("XLNetModel")
    write(tmp_path / "theirs", {"tokenizer_config.json": inputs})
    steps = [
        modules.Transformer(str(tmp_path / "theirs"), max_seq_length=64),
        modules.Pooling(32, ["mean", "cls", "lasttoken"], include_prompt=False),
    ]
    theirs = library.SentenceTransformer(modules=steps, device="cpu")
    theirs.save(str(tmp_path / "sentences"), create_model_card=False)
    texts, prompt = [FIRST, SECOND, ""], "the river: "
    expected = theirs.encode(texts, prompt=prompt)
    ours = jaxemb.load(tmp_path / "sentences")
    close(ours.embed_sentences(texts, prompt=prompt), expected)

    ours.save(tmp_path / "saved")
    jaxemb.load(tmp_path / "saved").save(tmp_path / "again", "huggingface")
    again = library.SentenceTransformer(str(tmp_path / "again"), device="cpu")
    close(again.encode(texts, prompt=prompt), expected)


@pytest.mark.parametrize("settings", [{}, pytest.param(CHANGED, marks=pytest.mark.slow)], ids=str)
def test_both_streams_with_memory_over_three_steps(make, torch, settings):
    theirs, ours = make(reuse_len=7, **settings)
    random, params = np.random.default_rng(0), ours.stored.params
    run = jax.jit(ours.module.apply)
    memory, their_memory = XLNetMemory.empty(ours.config, 2, SIZES["mem_len"]), None
    for _ in range(3):  # the memory is empty, then partly filled, then full
        ids, types = random.integers(128, size=(2, 12)), random.integers(3, size=(2, 12))
        positions, order = random.permuted([range(12)] * 2, axis=1)[:, :4], np.zeros((2, 12), int)
        np.put_along_axis(order, positions, np.arange(1, 5), axis=1)
        # In their terms: a target is hidden from all but the targets after it.
        hidden = (order[:, None] > 0) & (order[:, :, None] <= order[:, None])
        expected = theirs(
            torch.tensor(ids),
            token_type_ids=torch.tensor(types),
            mems=their_memory,
            perm_mask=torch.tensor(hidden).float(),
            target_mapping=torch.eye(12)[torch.tensor(positions)],
            output_hidden_states=True,
        )
        more = {"memory": memory, "order": order, "positions": positions}
        found = run({"params": params["model"]}, ids, None, types, **more)
        close(found.layers, np.stack(expected.hidden_states[0::2]))
        close(found.queries, np.stack(expected.hidden_states[1::2]))
        head = params["heads"]["target_piece"]
        close(apply(TiedHead(), head, found.queries[-1], piece_table(params)), expected.logits)

        memory = memory.after(found.layers[:, :, :7], np.ones((2, 7), int))
        their_memory, kept = expected.mems, len(expected.mems[0])
        close(memory.states[:, :, -kept:], np.stack(their_memory).transpose(2, 0, 1, 3))
        assert memory.segment_ids.sum() == 2 * kept


def test_classification_reads_the_last_special_token(make, tokenize):
    theirs, ours = make("XLNetForSequenceClassification", num_labels=3)
    found = jaxemb.predict([FIRST, (FIRST, SECOND)], ours)
    logits = [theirs(**tokenize(*texts)).logits[0] for texts in ([FIRST], [FIRST, SECOND])]
    close([list(row["scores"].values()) for row in found], [x.softmax(-1) for x in logits])


@pytest.mark.slow
def test_multiple_choice_loss(make, tokenize, torch):
    theirs, ours = make("XLNetForMultipleChoice")
    choices = (SECOND, "again", "the growers")
    inputs = {name: x[None] for name, x in tokenize([FIRST] * 3, list(choices)).items()}
    expected = theirs(**inputs, labels=torch.tensor([1])).loss
    close(our_loss(ours, [Example("", FIRST, choices, "1")]), expected)


@pytest.mark.slow
def test_tagging_reads_first_pieces(make, tokenize):
    theirs, ours = make("XLNetForTokenClassification", num_labels=4)
    inputs = tokenize("the miller counted")
    firsts = [inputs.word_ids().index(word) for word in range(3)]
    expected = theirs(**inputs).logits.softmax(-1)[0, firsts].max(-1).values
    close(jaxemb.predict("the miller counted", ours)["scores"], expected)


@pytest.mark.slow
def test_no_answer_is_the_last_special_token(make, tokenize):
    theirs, ours = make("XLNetForQuestionAnsweringSimple")
    inputs = tokenize(FIRST, SECOND)
    indices = [index for index, text in enumerate(inputs.sequence_ids()) if text == 1] + [-1]
    output = theirs(**inputs)
    losses = [-x[0, indices].log_softmax(0)[-1] for x in (output.start_logits, output.end_logits)]
    close(our_loss(ours, [Example("", FIRST, (SECOND,), ())]), np.mean(losses))


def test_what_is_not_honoured_is_named(make, tmp_path):
    make("XLNetForQuestionAnsweringSimple")
    folder = tmp_path / "theirs"
    change_config(folder, architectures=["XLNetForQuestionAnswering"])
    with pytest.warns(jaxemb.JaxembWarning, match="only XLNetForQuestionAnsweringSimple"):
        assert jaxemb.load(folder).stored.task is None
    original = json.loads((folder / "config.json").read_text())
    for key, value in {"attn_type": "uni", "bi_data": True}.items():
        change_config(folder, **original | {key: value})
        with pytest.raises(jaxemb.JaxembError, match=key):
            jaxemb.load(folder)
    change_config(folder, **original | {"n_head": 2})
    with pytest.raises(jaxemb.JaxembError, match=r"rel_attn.* has shape \(.*4, 8\)"):
        jaxemb.load(folder)


@pytest.mark.slow
def test_their_model_goes_on_pre_training_and_ours_fine_tunes_into_theirs(
    make, runs, transformers, tmp_path
):
    _, start = make()
    short = {"train.steps": 1, "train.batch_size": 8, "data.length": 32}
    settings = {"init_from": tmp_path / "theirs", "data.train": SAMPLE, "vocabulary.add": ["Zq"]}
    jaxemb.pretrain("xlnet-tiny", tmp_path / "run", short | settings)
    continued = jaxemb.load(tmp_path / "run")
    assert_trees_close(continued.params["layers"], start.params["layers"], 0.01)
    assert np.isfinite(jaxemb.evaluate(SAMPLE, tmp_path / "export", short)["perplexity"])

    settings = {"init_from": runs("xlnet"), "data.train": ROOT / "configs" / "sample-topics.csv"}
    settings |= {"train.steps": 120, "optimizer.learning_rate": 0.003}
    jaxemb.finetune("classification", tmp_path / "task", short | settings)
    assert jaxemb.evaluate(settings["data.train"], tmp_path / "task")["accuracy"] > 0.8
    jaxemb.load(tmp_path / "task").save(tmp_path / "tuned", "huggingface")
    classify = transformers.pipeline("text-classification", str(tmp_path / "tuned"), top_k=None)
    texts = [FIRST, SECOND]  # of unequal lengths, so the export must pad on the left
    for ours, rows in zip(
        jaxemb.predict(texts, tmp_path / "task"), classify(texts, batch_size=2), strict=True
    ):
        assert ours["scores"] == pytest.approx({x["label"]: x["score"] for x in rows}, abs=1e-5)
