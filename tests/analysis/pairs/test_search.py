import json

import jax
import numpy as np
import pandas
import pytest

import jaxemb
from jaxemb.cli.main import app
from jaxemb.formats.embeddings import unit_length
from jaxemb.inference.search import top_k
from tests.tiny import sample_sentences

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut to:jaxemb.JaxembWarning")

TEXTS = sample_sentences()[:20]
QUERIES = ["the cold river", TEXTS[7]]


@pytest.mark.parametrize(("devices", "by_cosine"), [(1, False), (4, True)])
def test_blocks_and_shards_give_the_exact_top(monkeypatch, use_devices, devices, by_cosine):
    use_devices(devices)
    monkeypatch.setattr(top_k, "_DOCUMENTS_PER_DEVICE", 8)
    monkeypatch.setattr(top_k, "_QUERIES_AT_ONCE", 4)
    random = np.random.default_rng(0)
    queries, vectors = (random.normal(size=(count, 6)).astype(np.float32) for count in (7, 71))
    vectors[60] = vectors[2] = 9 * queries[0]
    documents = (top_k.Document(line, str(line), vector) for line, vector in enumerate(vectors))
    found = top_k.top_k(queries, documents, 12, by_cosine)

    scores = unit_length(queries) @ unit_length(vectors).T if by_cosine else queries @ vectors.T
    expected = np.argsort(-scores.round(4), axis=1, kind="stable")[:, :12]
    assert [[hit.line for hit in hits] for hits in found] == expected.tolist()
    assert all(hit.text == str(hit.line) for hits in found for hit in hits)
    best = np.take_along_axis(scores, expected, 1)
    np.testing.assert_allclose([[hit.score for hit in hits] for hits in found], best, atol=1e-5)


def test_blank_lines_keep_their_numbers_and_a_frame_its_index(models):
    corpus = pandas.DataFrame({"note": ["", *TEXTS[5:8]]}, index=list("wxyz"))
    found = jaxemb.search(TEXTS[7], corpus, models("bert"), column="note")
    assert len(found) == 3
    assert found[0] == {"query": 0, "line": 3, "score": pytest.approx(1), "text": TEXTS[7]}
    assert found.to_pandas().index[0] == "z"


@pytest.fixture(scope="module")
def stored(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    (folder / "corpus.txt").write_text("\n".join(TEXTS))
    (folder / "blanks.txt").write_text("\n".join([" ", "", *TEXTS[:2]]))
    blanks = f"embed {folder}/blanks.txt -m {runs('bert')} -o {folder}/b.parquet --sentences"
    app(blanks.split(), standalone_mode=False)
    for name, flags in {"a.npy": "", "a.parquet": "--sentences", "words.h5": ""}.items():
        command = f"embed {folder}/corpus.txt -m {runs('bert')} -o {folder}/{name} {flags}"
        app(command.split(), standalone_mode=False)
    return folder


def test_stored_vectors_give_what_their_texts_do(stored, models):
    model = models("bert")
    expected = jaxemb.search(QUERIES, TEXTS, model, top=3)
    for corpus in (stored / "a.parquet", stored / "a.npy", np.load(stored / "a.npy")):
        found = jaxemb.search(QUERIES, corpus, model, top=3)
        has_texts = str(corpus).endswith("parquet")
        assert found == [
            row | {"score": pytest.approx(row["score"]), "text": row["text"] if has_texts else None}
            for row in expected
        ]


def test_a_stored_blank_text_is_never_found(stored, models):
    found = jaxemb.search(TEXTS[0], stored / "b.parquet", models("bert"))
    assert [row["line"] for row in found] == [2, 3]


def test_other_vectors_are_refused(stored, models):
    with pytest.raises(jaxemb.JaxembError, match="from separate jobs"):
        jaxemb.search(QUERIES, stored / "*.parquet", models("bert"))
    with pytest.raises(jaxemb.JaxembError, match="Embed it with --sentences"):
        jaxemb.search(QUERIES, stored / "words.h5", models("bert"))
    other = jaxemb.Model(models("bert").stored)
    other.params = jax.tree.map(np.flip, other.params)
    with pytest.raises(jaxemb.JaxembError, match="does not hold this model's vectors"):
        jaxemb.search(QUERIES, stored / "a.parquet", other)


@pytest.mark.parametrize(
    ("queries", "corpus", "options", "message"),
    [
        (["a", " "], TEXTS, {}, "Query 1 is empty"),
        (QUERIES, ["", " "], {}, "no texts"),
        (QUERIES, np.full((2, 32), np.nan), {}, "not finite"),
        (QUERIES, TEXTS, {"top": 0}, "top must be"),
    ],
)
def test_refusals(models, queries, corpus, options, message):
    with pytest.raises(jaxemb.JaxembError, match=message):
        jaxemb.search(queries, corpus, models("bert"), **options)


def test_only_a_cross_encoder_reranks(models):
    with pytest.raises(jaxemb.JaxembError, match="takes a cross-encoder"):
        jaxemb.search(QUERIES, TEXTS, models("bert"), rerank=models("bert"))


@pytest.mark.slow
@pytest.mark.hub
def test_reranking_gives_the_cross_encoders_scores(models, need, transformers):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    found = jaxemb.search(QUERIES[0], TEXTS, models("bert"), top=3, rerank=name)
    expected = need("sentence_transformers").CrossEncoder(name).rank(QUERIES[0], TEXTS, top_k=3)
    assert [row["line"] for row in found] == [row["corpus_id"] for row in expected]
    scores = [row["score"] for row in expected]
    np.testing.assert_allclose([row["score"] for row in found], scores, atol=1e-4)


def test_the_command(stored, runs, capsys):
    arguments = ["search", TEXTS[7], "--corpus", f"{stored}/corpus.txt", "-m", str(runs("bert"))]
    app([*arguments, "--top", "1", "--json"], standalone_mode=False)
    assert [row["line"] for row in json.loads(capsys.readouterr().out)] == [7]


@pytest.mark.filterwarnings("ignore:.*fewer than:jaxemb.JaxembWarning")
@pytest.mark.parametrize("below_positive", [False, True])
def test_hard_negatives(models, below_positive):
    anchors, positives = [TEXTS[0], TEXTS[0], TEXTS[1]], TEXTS[1:4]
    pairs = pandas.DataFrame({"anchor": anchors, "positive": positives})
    options = {"count": 2, "corpus": TEXTS, "below_positive": below_positive}
    rows = jaxemb.mine_negatives(pairs, models("bert"), **options)
    vectors = unit_length(models("bert").embed_sentences(TEXTS))
    for row, known in zip(rows, [{0, 1, 2}, {0, 1, 2}, {1, 3}], strict=True):
        scores = vectors @ vectors[TEXTS.index(row["anchor"])]
        ceiling = scores[TEXTS.index(row["positive"])] if below_positive else 2
        usable = [TEXTS[i] for i in np.argsort(-scores) if i not in known and scores[i] < ceiling]
        assert [row["negative_1"], row["negative_2"]] == [*usable, None, None][:2]
