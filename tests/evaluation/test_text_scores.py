import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

import jaxemb
from jaxemb.evaluation.text_scores import best_threshold, ranking_scores
from jaxemb.formats.embeddings import unit_length
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.readers.pairs.beir import Query
from jaxemb.formats.readers.pairs.sentence_pairs import read_matches
from jaxemb.formats.readers.pairs.text_benchmarks import read_pairs, recognize_text_test
from jaxemb.formats.reading import RecordOptions
from tests.tiny import PAIRS, SAMPLE, sample_sentences

pytestmark = pytest.mark.filterwarnings("ignore:.*(were cut to|vocabulary):jaxemb.JaxembWarning")

TEXTS = sample_sentences()[:24]
RATED = [(TEXTS[i], TEXTS[12 + i], i % 5 + 0.5) for i in range(12)]


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("header", ["", "Sentence_A\tsentence_B\trelatedness_score\n"])
def test_rated_pairs(models, tmp_path, header):
    path = tmp_path / "rated.tsv"
    path.write_text(header + "".join(f"{a}\t{b}\t{rating}\n" for a, b, rating in RATED))
    vectors = unit_length(models("bert").embed_sentences(TEXTS))
    expected = spearmanr((vectors[:12] * vectors[12:]).sum(axis=1), [row[2] for row in RATED])
    scores = jaxemb.evaluate(path, models("bert"))
    assert scores["spearman"] == pytest.approx(expected.statistic) and scores["pairs"] == 12


def test_a_file_of_word_vectors_is_scored_as_its_model(models, tmp_path):
    rows = [{"text1": a, "text2": b, "label": rating} for a, b, rating in RATED]
    models("word2vec").save(tmp_path / "vectors.txt", "word2vec")
    expected = jaxemb.evaluate(rows, models("word2vec"))
    assert jaxemb.evaluate(rows, tmp_path / "vectors.txt") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "data", [SAMPLE, PAIRS, [{"sentence1": "a b", "sentence2": "c d", "label": 2}]], ids=str
)
def test_corpora_and_classes_are_no_test(data, tmp_path):
    name = data if isinstance(data, str) else str(write_rows(tmp_path / "a.jsonl", data))
    assert recognize_text_test([name], RecordOptions()) is None


@given(
    gains=st.dictionaries(st.integers(0, 119), st.integers(0, 3), min_size=1, max_size=15),
    lines=st.permutations(range(120)),
)
def test_ranking_scores_are_trec_evals(need, gains, lines):
    def theirs(measure, depth):
        judged = {"q": {str(line): gain for line, gain in gains.items()}}
        ranked = {"q": {str(line): -float(rank) for rank, line in enumerate(lines[:depth])}}
        evaluator = need("pytrec_eval").RelevanceEvaluator(judged, {measure})
        (value,) = evaluator.evaluate(ranked)["q"].values()
        return value

    assert ranking_scores(Query("", gains), lines) == pytest.approx(
        {
            "ndcg_at_10": theirs("ndcg_cut.10", 120),
            "recall_at_100": theirs("recall.100", 120),
            "mrr_at_10": theirs("recip_rank", 10),
        }
    )


@pytest.fixture
def beir(tmp_path):
    """Query 1 is document 3's title and text. Query 2 stands in the corpus under its own id."""
    documents = [{"_id": f"d{i}", "title": "", "text": text} for i, text in enumerate(TEXTS)]
    documents[3]["title"] = "The mill"
    documents += [{"_id": "2", "title": "A", "text": TEXTS[5]}]
    queries = [f"The mill {TEXTS[3]}", TEXTS[5], "Nobody judged this."]
    write_rows(tmp_path / "corpus.jsonl", documents[::-1])
    write_rows(
        tmp_path / "queries.jsonl", [{"_id": i, "text": q} for i, q in enumerate(queries, 1)]
    )
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n1\td3\t2\n2\td5\t1\n")
    return tmp_path


def test_a_beir_folder(beir, models):
    perfect = {"ndcg_at_10": 1, "recall_at_100": 1, "mrr_at_10": 1}
    assert jaxemb.evaluate(beir, models("bert")) == perfect | {"queries": 2, "documents": 25}


@pytest.mark.parametrize(
    ("row", "message"),
    [("1\td99\t1", "line 2: .* has no document 'd99'"), ("q9\td1\t1", "has no query 'q9'")],
)
def test_a_judgement_of_something_missing(beir, models, row, message):
    (beir / "qrels/dev.tsv").write_text(f"query-id\tcorpus-id\tscore\n{row}\n")
    with pytest.raises(jaxemb.JaxembError, match=message):
        jaxemb.evaluate(beir / "qrels/dev.tsv", models("bert"))


@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=1, max_size=20))
def test_no_threshold_is_better_than_the_best(pairs):
    cosines, labels = np.array([tenths / 10 for tenths, _ in pairs]), np.array(pairs)[:, 1] > 0

    def accuracy(threshold):
        return np.mean((cosines > threshold) == labels)

    assert accuracy(best_threshold(cosines, labels)) == max(map(accuracy, np.arange(-11, 12) / 20))


def uses(label_of_equal="T", label_of_others="F"):
    """A use has a cosine of 1 with itself."""
    rows = []
    for i, text in enumerate(TEXTS[:20]):
        other = TEXTS[i + i % 2]
        label = label_of_equal if other == text else label_of_others
        offsets = {"start1": "0", "end1": text.index(" "), "start2": 0, "end2": other.index(" ")}
        rows.append({"id": f"n{i}", "sentence1": text, "sentence2": other, **offsets, "tag": label})
    return rows


def test_pairs_of_uses_in_mcl_wics_layout(models, tmp_path):
    rows = uses()
    gold = [{"id": row["id"], "tag": row.pop("tag")} for row in rows][::-1]
    (tmp_path / "dev.en-en.data").write_text(json.dumps(rows, indent=4))
    (tmp_path / "dev.en-en.gold").write_text(json.dumps(gold, indent=4))
    assert jaxemb.evaluate(tmp_path / "dev.en-en.data", models("bert"))["accuracy"] >= 0.95


def test_a_named_label_of_uses_is_no_rating(models):
    scores = jaxemb.evaluate(uses(1, 0), models("bert"), {"data.label_column": "tag"})
    assert scores["accuracy"] >= 0.95


def test_which_columns_hold_negatives():
    names = (
        "negative",
        "Negative_2",
        "hard_negative",
        "neg",
        "negative_id",
        "negative_score",
        "negation",
    )
    rows = [
        {
            "anchor": "a",
            "positive": "b",
            **{name: name for name in names},
            "negatives": ["x y", "z"],
        }
    ]
    (match,) = read_pairs(read_matches, [MemorySource(rows)], RecordOptions())
    assert match.negatives == (*names[:4], "x y", "z")


def test_the_threshold_comes_from_the_training_pairs(models):
    scores = jaxemb.evaluate(uses("F", "T"), models("bert"), {"data.train": uses()})
    assert scores["accuracy"] == 0


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"end2": 999}, "row 3: characters 0 to 999 hold no word"),
        ({"tag": "?"}, "row 3: the label"),
    ],
)
def test_a_bad_use_is_refused(models, cells, message):
    rows = uses()
    rows[3] |= cells
    with pytest.raises(jaxemb.JaxembError, match=message):
        jaxemb.evaluate(rows, models("bert"))


def test_minimal_pairs(models):
    bits = [row["bits"] for row in jaxemb.score(TEXTS[:3], models("elmo"))]
    best, middle, worst = (TEXTS[index] for index in np.argsort(bits))
    pairs = [(best, worst, "a"), (middle, worst, "a"), (worst, best, "b"), (best, best, "b")]
    names = "sentence_good", "sentence_bad", "linguistics_term"
    scores = jaxemb.evaluate(
        [dict(zip(names, pair, strict=True)) for pair in pairs], models("elmo")
    )
    assert scores["accuracy"] == 0.5
    assert [section["accuracy"] for section in scores["sections"].values()] == [1, 0]
