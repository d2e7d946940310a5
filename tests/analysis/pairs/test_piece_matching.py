import itertools

import numpy as np
import pandas
import pytest

import jaxemb
from jaxemb.cli.main import app
from tests.tiny import sample_sentences

TEXTS = [" ".join(text.split()[:9]) for text in sample_sentences()[:12]]
FIRST, SECOND = TEXTS[:6], [*TEXTS[6:10], TEXTS[6], TEXTS[5]]


def assert_bert_scores(library, name, model, **options):
    layer = options.pop("layer", None)
    found = jaxemb.bertscore(FIRST, SECOND, model, layer=layer, **options)
    expected = library.score(
        FIRST, SECOND, model_type=name, num_layers=layer, nthreads=0, **options
    )
    scores = found.to_pandas()[["precision", "recall", "f1"]]
    np.testing.assert_allclose(scores, np.transpose(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("idf", [False, True])
def test_bertscore_is_bert_scores(need, transformers, exported_bert, models, idf):
    assert_bert_scores(need("bert_score"), str(exported_bert), models("bert"), layer=1, idf=idf)


def test_an_empty_text_scores_nothing(models):
    candidates = pandas.Series(["the river", ""], index=["a", "b"])
    with pytest.warns(jaxemb.JaxembWarning, match="The first is line 1"):
        rows = jaxemb.bertscore(candidates, ["the river", "the mill"], models("bert"))
    assert rows.to_pandas()["f1"].to_dict() == pytest.approx({"a": 1, "b": 0})


def test_links_follow_the_rule_in_torch(torch, transformers, exported_bert, models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported_bert)
    network = transformers.AutoModel.from_pretrained(exported_bert)

    def pieces(words):
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        states = network(**encoded, output_hidden_states=True).hidden_states
        return states[1][0, 1:-1], encoded.word_ids()[1:-1]

    sources, targets = ([text.split() for text in side] for side in (FIRST, SECOND))
    for row in jaxemb.align(sources, targets, models("bert"), layer=1):
        (source, source_words), (target, target_words) = (
            pieces(row["source"]),
            pieces(row["target"]),
        )
        scores = source @ target.T
        linked = (scores.softmax(0) > 1e-3) & (scores.softmax(1) > 1e-3)
        expected = {(source_words[i], target_words[j]) for i, j in linked.nonzero().tolist()}
        assert row["links"] == sorted(expected)
        assert 0 < len(expected) < len(row["source"]) * len(row["target"])


def test_a_text_longer_than_the_model_is_aligned_whole(models):
    words = list(itertools.chain.from_iterable(text.split() for text in TEXTS))
    long, blank = jaxemb.align([words, words], [words, []], models("bert"))
    assert {(index, index) for index in range(len(words))} <= set(long["links"])
    assert blank["links"] == []


@pytest.mark.parametrize("function", [jaxemb.align, jaxemb.bertscore])
def test_sides_of_different_lengths(function):
    with pytest.raises(jaxemb.JaxembError, match=r"There are 6 \w+ and 5 \w+\."):
        function(FIRST, SECOND[:5], "a model that is never opened")


def test_the_commands(runs, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("the $cold$ river\n")
    model = ["-m", str(runs("bert")), "--pretokenized"]
    app(["align", "a.txt", "a.txt", *model, "--picture", "a.svg"], standalone_mode=False)
    assert {"0-0", "1-1", "2-2"} <= set(capsys.readouterr().out.split())
    assert "$cold$" in (tmp_path / "a.svg").read_text()
    app(["bertscore", "a.txt", "a.txt", *model, "-o", "a.csv"], standalone_mode=False)
    assert pandas.read_csv("a.csv")["f1"].tolist() == pytest.approx([1])
