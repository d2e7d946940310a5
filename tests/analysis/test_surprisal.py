"""Surprisal for studies, against minicons and transformers."""

import json

import numpy as np
import pandas
import pytest

import jaxemb
from jaxemb.cli.main import app
from tests.checkpoint.random_folders import save_random
from tests.tiny import sample_sentences

SENTENCES = ["The miller counted his sacks again.", "The miller slept, unbelievably!", "Yes"]
CORRECTED = {"bow_correction": True, "entropy": True}


@pytest.fixture(scope="module")
def folders(transformers, tmp_path_factory):
    """Llama's tokenizer adds a token to begin a text, and Qwen's has none."""
    found = {name: tmp_path_factory.mktemp(name) for name in ("llama biased", "qwen3")}
    for name, folder in found.items():
        save_random(name, folder, max_position_embeddings=64)
    return {name.split()[0]: str(folder) for name, folder in found.items()}


@pytest.fixture(scope="module")
def llama(folders):
    return jaxemb.load(folders["llama"])


def one_word_a_row(sentences):
    return [
        {"item": item, "word": word, "line": 7}
        for item, sentence in enumerate(sentences)
        for word in sentence.split()
    ]


def by_minicons(scorer, sentence, **options):
    """Its pieces' bits, summed within each run of characters that has no space."""
    (scores,) = scorer.token_score(sentence, surprisal=True, base_two=True, **options)
    has_opening = scores[0][0] == scorer.tokenizer.bos_token
    words = []
    for piece, bits in scores[has_opening:]:
        if not words or piece[0] in "▁Ġ":
            words.append(0)
        words[-1] += bits
    return words if has_opening else [None, *words[1:]]


def check_against_minicons(need, name, sentences, **options):
    scorer = need("minicons.scorer").IncrementalLMScorer(name, dtype="float32")
    model = jaxemb.load(name)
    for correction in (False, True):
        rows = jaxemb.surprisal(
            one_word_a_row(sentences), model, by="item", bow_correction=correction
        )
        options["bow_correction"] = correction
        expected = [bits for each in sentences for bits in by_minicons(scorer, each, **options)]
        assert [row["bits"] for row in rows] == pytest.approx(expected, abs=1e-3)


def test_it_is_minicons(need, folders):
    check_against_minicons(need, folders["llama"], SENTENCES)


def test_with_no_opening_token_the_first_word_is_left_empty(need, folders):
    with pytest.warns(jaxemb.JaxembWarning, match="3 text.s. have no surprisal for their first"):
        check_against_minicons(need, folders["qwen3"], [f"Q{each}" for each in SENTENCES])
    scorer = need("minicons.scorer").IncrementalLMScorer(folders["qwen3"])
    with pytest.warns(jaxemb.JaxembWarning, match="3 text.s. .* left out of `bits`"):
        rows = jaxemb.score([*SENTENCES, ""], folders["qwen3"])
    expected = scorer.sequence_score(SENTENCES, lambda x: -x.sum().item(), base_two=True)
    assert [row["bits"] for row in rows] == pytest.approx([*expected, 0], abs=1e-3)
    with pytest.warns(jaxemb.JaxembWarning):
        assert jaxemb.score("a", folders["qwen3"]) == [{"text": "a", "bits": None, "tokens": 0}]

    (rest,) = jaxemb.score(["counted his sacks again."], folders["qwen3"], prefix="The miller")
    after = scorer.conditional_score(
        ["The miller"], ["counted his sacks again."], reduction=lambda x: -x.sum(), base_two=True
    )
    assert rest["bits"] == pytest.approx(float(after[0]), abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*no surprisal for their first")
def test_the_correction_holds_just_after_an_unscored_piece(torch, transformers, folders):
    """minicons leaves out the term before its first scored piece, so this uses the formula."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["qwen3"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folders["qwen3"])
    ids = tokenizer("The the", return_tensors="pt").input_ids
    before, after = theirs(ids).logits[0].detach().softmax(-1)
    openers = [index for piece, index in tokenizer.get_vocab().items() if piece[0] == "Ġ"]
    probability = before[ids[0, 1]] * after[openers].sum() / before[openers].sum()
    _, second = jaxemb.surprisal("The the", folders["qwen3"], bow_correction=True)
    assert second["bits"] == pytest.approx(-probability.log2().item(), abs=1e-3)


def test_another_start_token_can_be_given(need, folders):
    scorer = need("minicons.scorer").IncrementalLMScorer(folders["qwen3"])
    expected = scorer.sequence_score(f"<|endoftext|>{SENTENCES[0]}", sum, base_two=True)
    rows = jaxemb.surprisal(SENTENCES[0], folders["qwen3"], start_token="<|endoftext|>")
    assert sum(row["bits"] for row in rows) == pytest.approx(-float(expected[0]), abs=1e-3)
    with pytest.raises(jaxemb.JaxembError, match=r"no token '<s>'. It has <\|endoftext\|>"):
        jaxemb.score(SENTENCES, folders["qwen3"], start_token="<s>")


@pytest.mark.hub
@pytest.mark.slow
def test_a_published_model_is_as_surprised_as_in_minicons(need):
    sentences = [*SENTENCES, 'She paid $12.50 for "crème brûlée" in 1990.']
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with pytest.warns(jaxemb.JaxembWarning, match="begins a turn of a chat"):
        check_against_minicons(need, name, sentences, bos_token=True)


def test_entropy_is_that_of_the_prediction_before_a_word(torch, transformers, folders, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["llama"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folders["llama"])
    inputs = tokenizer(SENTENCES[1], return_tensors="pt")
    nats = torch.distributions.Categorical(logits=theirs(**inputs).logits[0].detach()).entropy()
    before_words = [n for n, piece in enumerate(inputs.tokens()[1:]) if piece[0] == "▁"]
    rows = jaxemb.surprisal(one_word_a_row(SENTENCES[1:2]), llama, by=[], entropy=True)
    assert [row["entropy"] for row in rows] == pytest.approx(nats[before_words] / np.log(2), 1e-4)


@pytest.mark.parametrize("kind", ["awd-lstm", "elmo"])
def test_a_word_level_models_entropy_is_its_mean_surprisal(models, kind):
    model = models(kind)
    words = model.stored.vocabulary.words[3:]
    rows = jaxemb.surprisal([["The", word] for word in words], model, entropy=True)[1::2]
    bits = np.array([row["bits"] for row in rows])
    # The three special tokens have the rest of the probability, and may share it in any way.
    rest = 1 - np.exp2(-bits).sum()
    least = np.exp2(-bits) @ bits - rest * np.log2(rest)
    assert least < rows[0]["entropy"] < least + rest * np.log2(3) < least + 0.2


def test_a_table_of_words_gets_its_own_rows_back(llama):
    table = pandas.DataFrame(one_word_a_row(SENTENCES))
    table = pandas.concat(
        [table.assign(reader=name, time=pandas.Timedelta(3)) for name in "ab"]
    ).rename(index=str)
    found = jaxemb.surprisal(table, llama, by=["reader", "item"], **CORRECTED).to_pandas()
    pandas.testing.assert_frame_equal(found.drop(columns=["bits", "entropy"]), table)
    alone = jaxemb.surprisal(SENTENCES[1].split(), llama, **CORRECTED).to_pandas()
    own = found[(found.reader == "b") & (found.item == 1)]
    np.testing.assert_allclose(own[["bits", "entropy"]], alone[["bits", "entropy"]], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "by", "message"),
    [
        (lambda rows: rows, None, "seems to have one word per row"),
        (lambda rows: [row | {"sentence": "1"} for row in rows], None, "one word per row"),
        (lambda rows: [x | {"who": n} for x in rows for n in "ab"], "item", "once for each 'who'"),
        (lambda rows: [x | {"who": n} for n in "ab" for x in rows], [], "once for each 'who'"),
        (lambda rows: rows + rows, "item", "row 11: the text with item '0' began before"),
        (lambda rows: [*rows, {"item": 2, "word": None}], "item", "row 11: 'word' is None"),
        (lambda rows: rows, "itme", "no column 'itme'.*Did you mean 'item'"),
        (lambda rows: [row | {"bits": 1} for row in rows], "item", "already has a column 'bits'"),
        (lambda rows: SENTENCES, "item", "not for texts"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(llama, change, by, message):
    with pytest.raises(jaxemb.JaxembError, match=message):
        jaxemb.surprisal(change(one_word_a_row(SENTENCES)), llama, by=by)


def test_the_command_reads_a_file_of_words(folders, llama, tmp_path):
    table = pandas.DataFrame(one_word_a_row(SENTENCES)).rename(columns={"word": "Token"})
    table.to_csv(tmp_path / "words.tsv", sep="\t", index=False)
    flags = "--column", "Token", "--by", "item", "--bow-correction", "--entropy"
    output = tmp_path / "out.jsonl"
    words = "surprisal", tmp_path / "words.tsv", "-m", folders["llama"], *flags, "-o", output
    app(list(map(str, words)), standalone_mode=False)
    rows = list(map(json.loads, output.read_text().splitlines()))
    expected = jaxemb.surprisal(table, llama, by="item", column="Token", **CORRECTED)
    with pytest.raises(jaxemb.JaxembError, match="seems to have one word per row"):
        jaxemb.surprisal(table, llama, column="Token")
    assert list(rows[0]) == ["item", "Token", "line", "bits", "entropy"]
    assert [row["bits"] for row in rows] == pytest.approx([row["bits"] for row in expected])


@pytest.mark.filterwarnings("ignore:.*no surprisal for their first")
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_story_goes_through_windows(folders, name):
    words = " ".join(sample_sentences()[:8]).split()
    story = jaxemb.surprisal(words, folders[name], **CORRECTED).to_pandas()
    start = jaxemb.surprisal(words[:8], folders[name], **CORRECTED).to_pandas()
    assert len(words) > 64 and story.word.tolist() == words
    assert np.isfinite(story[["bits", "entropy"]][1:]).all(axis=None)
    pandas.testing.assert_frame_equal(story[:8], start, atol=1e-4)
