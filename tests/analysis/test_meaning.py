"""Phrases and forms, tables, long lines, and comparing corpora."""

import json
import pickle
from xml.etree import ElementTree

import numpy as np
import pandas
import pytest
from scipy.spatial.distance import cdist, cosine, jensenshannon
from scipy.stats import binomtest, hypergeom

import jaxemb
from jaxemb.analysis.senses.change_measures import Sample, measure_change
from jaxemb.analysis.senses.passages import Forms, RandomPassages
from jaxemb.cli.main import app
from jaxemb.formats.writers.static_vectors import read_static_vectors
from tests.analysis.test_exploring import SENTENCES, Tags, unit

BANKS = [sentence for sentence in SENTENCES if "bank" in sentence.split()]
CORPORA = {1990: BANKS[:4], "new": BANKS[4:]}


def sentences_with(word, *lines, match_case=False):
    found = Forms(word, match_case).passages(lines)
    return [sentence for line in found for sentence in line.sentences()]


@pytest.mark.parametrize(
    ("word", "line", "expected"),
    [
        (["bank", "banks", "bank rate"], "Banks, a bank rate, a bank", "Banks|bank rate|bank"),
        ("Yahoo! Mail", "No. We use Yahoo! Mail. So there.", "Yahoo! Mail"),
        ("mail", ["e-mail", "mail's", "Mail"], "mail|Mail"),
        ("New York", ["in", "New", "York", "or", "New York"], "New York|New York"),
    ],
)
def test_what_counts_as_a_use(word, line, expected):
    (sentence,) = sentences_with(word, line)
    assert "|".join(sentence.string[start:end] for start, end in sentence.spans) == expected


def test_letter_case_can_matter():
    (sentence,) = sentences_with("Apple", "An apple fell. So did Apple.", match_case=True)
    assert sentence.string == "So did Apple."


@pytest.mark.parametrize(
    ("word", "uses"),
    [
        ("world", ["the world's end", "a World apart", "the world’s"]),
        ("amour", ["l'amour", "d'amour et", "un amour"]),
        ("New York", ["in New York", "new  york's mayor", ["to", "New", "York"]]),
    ],
)
def test_senses_find_clitics_and_phrases(models, word, uses):
    found = jaxemb.senses(word, [*uses, "worldly glamour in New Yorkshire"], models("bert"))
    assert sorted(row["line"] for row in found) == [0, 1, 2]
    assert {" ".join(row["word"].lower().split()) for row in found} == {word.lower()}


@pytest.fixture(scope="module")
def compared(models):
    return jaxemb.senses("bank", CORPORA, models("bert"), count=3)


def test_vectors_stay_with_their_rows(compared, models):
    nearest = jaxemb.neighbors("bank", "a bank", CORPORA, models("bert"), top=2)
    assert [row["corpus"] for row in nearest] == [1990, 1990, "new", "new"]
    for rows in (compared[::-2], compared.typical(1), pickle.loads(pickle.dumps(nearest))):
        results = models("bert").embed([row["text"] for row in rows])
        expected = [
            result.vectors[result.spans.index((row["start"], row["end"]))]
            for row, result in zip(rows, results, strict=True)
        ]
        np.testing.assert_allclose(rows.vectors, expected, atol=1e-5)


def test_shares_and_measures_match_pandas_and_scipy(compared):
    frame = compared.to_pandas()
    counted = pandas.crosstab(frame["sense"], frame["corpus"].astype(str), normalize="columns")
    shares = [row["share"] for row in compared.shares()]
    assert shares == pytest.approx(counted.to_numpy().ravel())
    old, new = (unit(compared.vectors[frame["corpus"] == name]) for name in CORPORA)
    expected = {
        "jsd": jensenshannon(counted["1990"], counted["new"], base=2) ** 2,
        "prt": cosine(old.mean(axis=0), new.mean(axis=0)),
        "apd": cdist(old, new, "cosine").mean(),
    }
    found = {row["measure"]: row["value"] for row in compared.change()}
    assert found == pytest.approx(expected, abs=1e-5)


def sample(senses, uses_a_line=1):
    one_hot = np.eye(2)[senses].repeat(uses_a_line, axis=0)
    return Sample(np.arange(len(senses)).repeat(uses_a_line), one_hot, one_hot)


@pytest.mark.parametrize("uses_a_line", [1, 20])
def test_p_is_that_of_the_exact_test_on_lines(uses_a_line):
    """Repeating a use within its line is no more evidence."""
    sides = [0] * 13 + [1] * 7, [0] * 7 + [1] * 13
    exact = 2 * hypergeom(40, 20, 20).sf(12)
    for row in measure_change(*(sample(side, uses_a_line) for side in sides)):
        assert row["p"] == pytest.approx(exact, abs=0.03)
        assert row["noise"] < row["value"]


def test_a_sample_favours_no_place_and_no_repeat():
    lines = [f"bank {number}" for number in range(2000)]
    passages = sentences_with("bank", *lines, *lines[:1000])

    def sample(seed):
        kept = RandomPassages(400, seed)
        for passage in passages:
            kept.add(passage)
        return [passage.line for passage in kept.passages()]

    chosen = sample(seed=0)
    assert len(set(chosen)) == 400
    assert binomtest(sum(line < 1000 for line in chosen), 400).pvalue > 0.01
    assert chosen != sample(seed=1)


def test_the_limit_sees_no_change_between_a_corpus_and_its_reverse(models):
    with pytest.warns(jaxemb.JaxembWarning, match="a random 4 of the sentences"):
        found = jaxemb.senses("bank", {"a": BANKS, "b": BANKS[::-1]}, models("bert"), limit=4)
    assert found.change()[0]["value"] == 0 and found.change()[0]["p"] == 1


def test_tables_are_corpora(models, tmp_path):
    model, rows = models("bert"), [{"id": n, "body": text} for n, text in enumerate(BANKS)]
    expected = jaxemb.neighbors("bank", "a bank", BANKS, model)
    for table in (rows, pandas.DataFrame(rows)):
        assert jaxemb.neighbors("bank", "a bank", table, model, column="body") == expected
        assert len(jaxemb.senses("bank", table, model, count=2, column="body")) >= len(BANKS)
    jaxemb.distill(pandas.DataFrame({"text": ["a bank"]}), model, tmp_path / "static.txt")
    assert read_static_vectors(str(tmp_path / "static.txt")).words == ["a", "bank"]


@pytest.mark.parametrize("pretokenized", [False, True])
def test_a_line_that_runs_on_gives_windows(models, pretokenized):
    line = " ".join(f"the bank {number}" for number in range(120))
    with pytest.warns(jaxemb.JaxembWarning, match="first 5 sentences"):
        found = jaxemb.senses("bank", [line], models("bert"), limit=5, pretokenized=pretokenized)
    assert len(found) == 5
    for row in found + jaxemb.neighbors("bank", "a bank", [line], models("bert")):
        assert len(row["text"]) < 610 and f" {row['text']} " in f" {line} "
        assert row["text"][row["start"] : row["end"]] == "bank"


@pytest.mark.filterwarnings("ignore:.*no character that the tokenizer keeps")
@pytest.mark.parametrize("corpora", [1, 2])
def test_any_text_gives_well_formed_files(models, tmp_path, corpora):
    hostile = "\x1b[1m\x00\ufffe\ud800 --> ]]> <b> $^{$ \u94f6"
    texts = [f"{hostile} bank {word}" for word in ("loan", "river", "play")]
    named = {f"{hostile}{number}": texts for number in range(corpora)}
    found = jaxemb.senses("bank", named, models("bert"), count=2)
    with pytest.warns(jaxemb.JaxembWarning, match="font lacks"):
        found.save(tmp_path / "bank.svg")
    ElementTree.parse(tmp_path / "bank.svg")
    found.save(tmp_path / "bank.html")
    for page in ((tmp_path / "bank.html").read_text("utf-8"), found._repr_html_()):
        assert r"\x1b[1m\x00\ufffe\ud800 --> ]]> <b> $^{$" in Tags(page).text


@pytest.mark.parametrize(
    ("word", "corpus", "message"),
    [
        ([], BANKS, "a word, a phrase or a list"),
        (["bank", " "], BANKS, "a word, a phrase or a list"),
        ("bank", {}, "give each a name"),
        ("bank", {"a": BANKS, "b": ["a heron"]}, "The corpus 'b' has no use of 'bank'"),
        ("bank", {"a": {"b": BANKS}}, "a table or a file, not dict"),
        ("bank", [*BANKS, None], "must be a string"),
    ],
)
def test_mistakes_are_named(models, word, corpus, message):
    with pytest.raises(jaxemb.JaxembError, match=message):
        jaxemb.senses(word, corpus, models("bert"))


def test_the_command_compares(runs, compared, tmp_path, capfd):
    asked = ["senses", "heron", "--form", "bank", "--count", "3", "-m", str(runs("bert"))]
    for name, texts in CORPORA.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))
        asked += ["--corpus", str(tmp_path / f"{name}.txt"), "--name", str(name)]
    capfd.readouterr()
    app([*asked, "--with-vectors"], standalone_mode=False)
    found = json.loads(capfd.readouterr().out)
    assert [row["uses"] for row in found["shares"]] == [row["uses"] for row in compared.shares()]
    np.testing.assert_allclose([r["vector"] for r in found["uses"]], compared.vectors, atol=1e-5)
    app(asked, standalone_mode=False)
    shown = capfd.readouterr().out
    assert "sense 1  new" in shown and "jsd" in shown
