"""Pickling, and scikit-learn."""

import pickle
import subprocess
import sys

import numpy as np
import pandas
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import jaxemb
from jaxemb.sklearn import TextVectorizer

TEXTS = ["We sat on the bank.", "A [MASK] stays text.", "The miller counted his sacks."]


def test_a_pickled_model_gives_the_same_vectors(model):
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.embed_sentences(TEXTS), model.embed_sentences(TEXTS))


def test_a_pickle_has_the_edits_and_the_options(runs):
    model = jaxemb.load(runs("elmo"), warm_up="It rained.")
    before = model.embed_sentences(TEXTS)
    model.params["tokens"]["projection"]["kernel"] *= 2
    copy = pickle.loads(pickle.dumps(model))
    assert not np.allclose(model.embed_sentences(TEXTS), before)
    np.testing.assert_array_equal(copy.embed_sentences(TEXTS), model.embed_sentences(TEXTS))


@pytest.mark.hub
@pytest.mark.slow
def test_a_sentence_model_goes_to_joblibs_workers(need):
    joblib = need("joblib")
    model = jaxemb.load("sentence-transformers/all-MiniLM-L6-v2")
    found = joblib.Parallel(2)(map(joblib.delayed(model.embed_sentences), TEXTS))
    np.testing.assert_allclose(found, model.embed_sentences(TEXTS), atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)


MAP = """
import sys, datasets, multiprocess, jaxemb
model = jaxemb.load(sys.argv[1])
texts = datasets.Dataset.from_dict({"text": ["We sat.", "Yes."]})
def embed(rows, model=model):
    return {"vector": model.embed_sentences(rows["text"])}
expected = embed(texts[:])["vector"]
try:
    texts.map(embed, batched=True, num_proc=2)
except jaxemb.JaxembError as error:
    print(error)
multiprocess.set_start_method("spawn", force=True)
print(abs(expected - texts.map(embed, batched=True, num_proc=2)[:]["vector"]).max() < 1e-5)
"""


@pytest.mark.slow
def test_spawned_workers_embed_and_forked_ones_say_why_not(need, exported_bert):
    need("datasets")
    printed = subprocess.check_output([sys.executable, "-c", MAP, exported_bert], timeout=300)
    refusal, verdict = printed.decode().splitlines()
    assert "was forked" in refusal and verdict == "True"


def test_datasets_finds_its_cache_again(need, runs):
    hasher = need("datasets.fingerprint").Hasher
    used, fresh, other = (jaxemb.load(runs(kind)) for kind in ("bert", "bert", "elmo"))
    used.embed(TEXTS)
    assert hasher.hash(used) == hasher.hash(fresh) != hasher.hash(other)


def test_the_vectorizer_gives_the_models_vectors(models):
    model, texts = models("bert"), [*TEXTS, ""]
    vectorizer = TextVectorizer(model)
    np.testing.assert_array_equal(vectorizer.fit_transform(texts), model.embed_sentences(texts))
    found = vectorizer.set_params(layer=1, pooling="max").fit_transform(np.array(texts)[:, None])
    results = model.embed(TEXTS, layer=1, pooling="max", unit="sentence")
    np.testing.assert_allclose(found[:3], [each.vectors[0] for each in results], atol=1e-5)
    assert not found[3].any()
    assert clone(vectorizer).model is model
    with pytest.raises(jaxemb.JaxembError, match="9"):
        vectorizer.set_params(layer=9).fit(texts)


def test_it_keeps_a_data_frames_index(runs):
    table = pandas.DataFrame({"review": TEXTS, "stars": [1, 2, 3]}, index=list("xyz"))
    columns = make_column_transformer(
        (TextVectorizer(runs("bert")), ["review"]), remainder="passthrough"
    )
    found = columns.set_output(transform="pandas").fit_transform(table)
    assert found.index.tolist() == list("xyz")
    expected = jaxemb.load(runs("bert")).embed_sentences(TEXTS)
    np.testing.assert_array_equal(found.iloc[:, :-1], expected)


def test_a_grid_search_chooses_a_layer(models):
    texts = [f"The {noun} {verb}." for noun in ("river", "miller") for verb in "abcdef"]
    labels = ["river" in text for text in texts]
    pipeline = make_pipeline(TextVectorizer(models("bert")), LogisticRegression(C=100))
    search = GridSearchCV(pipeline, {"textvectorizer__layer": [0, 2]}, cv=2, error_score="raise")
    assert search.fit(texts, labels).best_score_ == 1
    assert pickle.loads(pickle.dumps(search)).predict(["The river g."]).tolist() == [True]
