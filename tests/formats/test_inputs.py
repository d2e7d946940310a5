"""Every call takes every kind of input, and reads it as it reads a plain list, or says why not."""

import gc
import json
import weakref
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxemb
from jaxemb.errors import ConfigError, InputError
from tests.tiny import contents

TEXTS = [
    "we sat on the bank",
    "the bank said no",
    "a bank of fog came in",
    "she went to the bank today",
    "his bank was shut",
]
LABELLED = [{"text": text, "label": "ab"[number % 2]} for number, text in enumerate(TEXTS)]
INDEX = list("vwxyz")
PAIRS = [(text, "it was cold") for text in TEXTS]


def written(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return Path(name)


def rows(texts):
    return [{"id": number, "text": text} for number, text in enumerate(texts)]


def two_files(texts):
    return [written("a.txt", texts[:2]), written("b.txt", texts[2:])]


INPUTS = {
    "tuple": tuple,
    "generator": iter,
    "array": np.array,
    "series": lambda texts: pd.Series(texts, INDEX),
    "word lists": lambda texts: [text.split() for text in texts],
    "frame": lambda texts: pd.DataFrame(rows(texts), INDEX),
    "lone column": lambda texts: pd.DataFrame({"review": texts}),
    "dicts": rows,
    "arrow": lambda texts: pa.Table.from_pylist(rows(texts)),
    "text file": lambda texts: written("texts.txt", texts),
    "csv file": lambda texts: written("texts.csv", ["id,text", *(f"7,{text}" for text in texts)]),
    "jsonl file": lambda texts: written("texts.jsonl", map(json.dumps, rows(texts))),
    "files": two_files,
    "globbed files": lambda texts: iter(two_files(texts)),
}
# Each with the cause that its refusal names.
MISTAKES = {
    "pairs in lists": (lambda: list(map(list, PAIRS)), "holds a space"),
    "sentences as words": (lambda: [TEXTS], "holds a space"),
    "pairs in cells": (lambda: pd.DataFrame({"text": PAIRS}), "holds sentences"),
    "two columns": (lambda: pd.DataFrame(PAIRS, columns=["a", "b"]), "which of the columns"),
    "set": (lambda: set(TEXTS), "no order"),
    "bytes": (lambda: b"we sat", "not bytes"),
    "numbers": (lambda: [1.5, 2.5], "a text must be"),
    "missing file": (lambda: Path("nothing.txt"), "No such file"),
    "files as strings": (lambda: list(map(str, two_files(TEXTS))), "or the file of that name"),
}


def column(name, table):
    return [row[name] for row in table]


def vectors(results):
    return np.concatenate([result.vectors for result in results])


def distilled(given, model):
    Path("static.bin").unlink(missing_ok=True)
    jaxemb.distill(given, model, "static.bin")
    return Path("static.bin").read_bytes()


# Each takes an input and a function that gives a model, and gives something to compare.
READ_PAIRS = {
    "embed": lambda given, model, **pairs: vectors(model("bert").embed(given, **pairs)),
    "stream": lambda given, model, **pairs: vectors(model("bert").stream(given, **pairs)),
    "embed_spans": lambda given, model, **pairs: model("bert").embed_spans(given, "bank", **pairs),
    "inputs": lambda given, model, **pairs: model("bert").inputs(given, **pairs).pieces,
    "attention": lambda given, model, **pairs: [
        each.pieces for each in model("bert").attention(given, **pairs)
    ],
}
CALLS = READ_PAIRS | {
    "embed_sentences": lambda given, model: model("bert").embed_sentences(given),
    "tokenize": lambda given, model: jaxemb.tokenize(given, model("bert")),
    "score": lambda given, model: column("bits", jaxemb.score(given, model("elmo"))),
    "surprisal": lambda given, model: column("bits", jaxemb.surprisal(given, model("elmo"))),
    "fill_mask": lambda given, model: column("score", jaxemb.fill_mask(given, model("bert"))),
    "translate": lambda given, model: jaxemb.translate(given, model("cove")),
    "morphemes": lambda given, model: column("prefix", jaxemb.morphemes(given, model("char2vec"))),
    "predict": lambda given, model: column("score", jaxemb.predict(given, model("classifier"))),
    "neighbors": lambda given, model: column(
        "score", jaxemb.neighbors("bank", "a bank", given, model("bert"))
    ),
    "senses": lambda given, model: column(
        "line", jaxemb.senses("bank", given, model("bert"), count=2)
    ),
    "distill": lambda given, model: distilled(given, model("bert")),
}
TEXTS_FOR = {
    "fill_mask": [text.replace("bank", "[MASK]") for text in TEXTS],
    "morphemes": ["banks", "walked", "unkind", "foggy", "shut"],
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finetuned(runs, folder, table, **settings):
    settings |= {"init_from": runs("bert"), "data.train": table, "train.steps": 1}
    jaxemb.finetune("classification", folder, settings)
    return jaxemb.load(folder)


@pytest.fixture(scope="module")
def any_model(runs, models, tmp_path_factory):
    classifier = finetuned(runs, tmp_path_factory.mktemp("classifier"), LABELLED)
    return lambda kind: classifier if kind == "classifier" else models(kind)


def assert_same(found, expected, kind):
    if np.asarray(expected[:1], object).size and isinstance(expected[0], float | np.ndarray):
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=kind)
    else:
        assert found == expected, kind


@pytest.mark.parametrize("name", CALLS)
def test_every_call_reads_every_kind_of_input(name, any_model):
    call, texts = CALLS[name], TEXTS_FOR.get(name, TEXTS)
    expected = call(texts, any_model)
    for kind, make in INPUTS.items():
        assert_same(call(make(texts), any_model), expected, kind)

    for make, cause in MISTAKES.values():
        with pytest.raises(InputError, match=cause):
            call(make(), any_model)

    if name in READ_PAIRS:
        firsts, seconds = zip(*PAIRS, strict=True)
        apart = {"pair" if name == "attention" else "pairs": seconds}
        assert_same(call(PAIRS, any_model), call(firsts, any_model, **apart), "pairs")
    else:
        with pytest.raises(InputError, match="pair"):
            call(PAIRS, any_model)


def test_every_job_reads_every_kind_of_corpus(any_model):
    def vocabulary(given, kind):
        jaxemb.train_vocabulary(given, f"{kind} vocabulary", size=60)
        return contents(f"{kind} vocabulary")

    expected = vocabulary(rows(TEXTS), "plain")
    for kind, make in INPUTS.items():
        if kind in ("tuple", "generator", "array"):
            with pytest.raises(InputError, match="Here a string names a file"):
                vocabulary(make(TEXTS), kind)
        else:
            assert vocabulary(make(TEXTS), kind) == expected, kind
            read = jaxemb.read_texts(make(TEXTS))
            assert read == (INPUTS[kind](TEXTS) if kind == "word lists" else TEXTS)


def test_a_word_holds_a_space_only_if_the_user_says_so(models):
    model, words = models("bert"), ["New York", "sleeps"]
    assert model.embed([jaxemb.Words(words)])[0].words == words
    assert model.embed(jaxemb.Words(words)).words == words
    assert model.embed([{"text": words}])[0].words == words
    with pytest.raises(InputError, match="a pair of texts, or one text of two words"):
        model.embed([("the", "bank")])


def test_a_string_that_names_a_file_is_asked_about(models):
    written("stimuli.txt", TEXTS)
    Path("data").touch()
    with pytest.raises(InputError, match=r"Path\('stimuli.txt'\)"):
        models("bert").embed("stimuli.txt")
    assert models("bert").embed("data").words == ["data"]
    assert models("bert").embed([{"text": "stimuli.txt"}])[0].words == ["stimuli", ".", "txt"]


def test_a_table_of_pairs_is_not_read_as_its_first_texts(models):
    frame = pd.DataFrame(PAIRS, columns=["text", "text_pair"])
    with pytest.raises(InputError, match="holds pairs"):
        models("bert").embed(frame)
    assert jaxemb.read_texts(frame, column="text") == TEXTS


def test_a_query_is_never_dropped_in_training(runs):
    table = [{"query": "which bank", **row} for row in LABELLED]
    with pytest.raises(InputError, match="are 'query' and 'text' a pair"):
        finetuned(runs, "run", table)
    with pytest.raises(InputError, match="'text' cannot be both texts"):
        finetuned(runs, "run", table, **{"data.pair_column": "text"})


def test_a_column_of_words_is_one_text_for_surprisal(models):
    words, model = TEXTS[0].split(), models("elmo")
    found = jaxemb.surprisal(pd.Series(words, INDEX), model)
    assert found == jaxemb.surprisal(words, model)
    assert list(found.to_pandas().index) == INDEX
    assert {row["line"] for row in jaxemb.surprisal(["我喜欢猫。"] * 2, model)} == {0, 1}


@pytest.mark.hub
def test_a_reranker_gets_its_pair_or_says_why_not():
    model = jaxemb.load("cross-encoder/ms-marco-MiniLM-L6-v2")
    query = "How many people live in Berlin?"
    passage = (
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square"
        " kilometers."
    )
    published = 8.607  # by the model's card
    for given in ([(query, passage)], pd.DataFrame({"query": [query], "text": [passage]})):
        assert jaxemb.predict(given, model)[0]["value"] == pytest.approx(published, abs=1e-3)
    for given in (
        [[query, passage]],
        [["柏林人口", "三百万"]],
        [{"q": "Berlin", "text": passage}],
        [query, passage],
    ):
        with pytest.raises(InputError, match="a pair of texts"):
            jaxemb.predict(given, model)


def test_results_keep_a_frames_index(any_model):
    frame, bert = pd.DataFrame(rows(TEXTS), INDEX), any_model("bert")
    predictions = jaxemb.predict(frame, any_model("classifier"))
    predictions.reverse()
    joined = frame.join(predictions.to_pandas().add_prefix("predicted_"))
    assert list(joined["predicted_text"]) == TEXTS
    assert list(jaxemb.score(frame["text"], any_model("elmo")).to_pandas().index) == INDEX
    assert list(bert.embed(frame)[1:].to_pandas().loc["z", "word"]) == TEXTS[-1].split()
    uses = jaxemb.neighbors("bank", "a bank", frame, bert).to_pandas()
    assert list(frame.loc[uses.index, "text"]) == list(uses["text"])


def test_a_tables_other_columns_never_reach_a_disk(runs, any_model, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXEMB_CACHE", str(tmp_path / "cache"))
    frame = pd.DataFrame(LABELLED).assign(diagnosis="a-private-matter")
    finetuned(runs, "run", frame)
    jaxemb.evaluate(frame, any_model("classifier"))
    jaxemb.train_vocabulary(frame, "vocabulary", size=60)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"a-private-matter" in path.read_bytes()]

    assert jaxemb.finetune("run/config.yaml", "run", {"data.train": frame, "train.steps": 2})
    with pytest.raises(ConfigError, match=r"has data\.train=<the DataFrame"):
        jaxemb.finetune("run/config.yaml", "run", {"data.train": frame[1:]})
    gone = "<the DataFrame in data.train, 0123456789abcdef>"
    with pytest.raises(InputError, match="Give that table again"):
        jaxemb.finetune("run/config.yaml", "run", {"data.train": gone})


def test_predict_does_not_keep_a_model_alive(any_model):
    model = jaxemb.load(any_model("classifier").stored.folder)
    assert model.labels == ["a", "b"]
    jaxemb.predict(TEXTS, model)
    weights = weakref.ref(jax.tree.leaves(model.stored.params)[0])
    del model
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([",(stars)", "good,5", "bad,1"], "line 2 has no text.*row of units"),
        (["good,5", "bad,1", "Total,6"], "line 4 looks like a row of totals"),
    ],
)
def test_a_spreadsheets_other_rows_are_not_examples(lines, cause):
    table = written("reviews.csv", ["text,label", *lines])
    with pytest.raises(InputError, match=cause):
        jaxemb.finetune("classification", "run", {"data.train": table})
