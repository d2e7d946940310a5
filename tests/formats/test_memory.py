"""Tables and models that are in memory, wherever files and names are taken."""

import datetime
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxemb
from jaxemb.checkpoint.model_files import read_model
from jaxemb.errors import ConfigError, InputError, ModelError
from jaxemb.formats.inputs import names_to_store
from jaxemb.formats.memory import MemorySource, class_names, is_table
from jaxemb.pretraining.run_config import RunConfig
from tests.tiny import SAMPLE, assert_trees_close, contents, losses, train

TEXTS = ["text", 'a "b",\r\nc\u2028d', "", " é ", "007"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = [{"text": line} for line in Path(SAMPLE).read_text("utf-8").splitlines() if line]


def rows_of(table):
    return list(MemorySource(table).items())


@pytest.fixture(params=["list", "pandas", "arrow", "datasets"])
def table(request, need):
    if request.param == "datasets":
        return need("datasets").Dataset.from_list(ROWS[::-1]).select(range(4, -1, -1))
    return {"list": list, "pandas": pd.DataFrame, "arrow": pa.Table.from_pylist}[request.param](
        ROWS
    )


def test_a_table_is_read_as_it_is(table):
    assert jaxemb.read_texts(table) == TEXTS
    assert rows_of(table) == ROWS
    (name,) = names_to_store(table, "data.train")
    assert names_to_store([table, Path("a.txt")], "data.train") == [name, "a.txt"]


@pytest.mark.parametrize("value", ["a", ["a"], [["a"]], [], {"text": "a"}, pd.Series(["a"]), None])
def test_other_things_are_not_tables(value):
    assert not is_table(value)


def test_cells_keep_their_types():
    frame = pd.DataFrame(
        {
            "label": np.array([0, 1]),
            "weight": [0.5, 2.0],
            "missing": pd.array([None, 3], "Int64"),
            "words": [np.array(["a", "b"]), ("c",)],
            "mixed": [1, "1"],
            7: [np.nan, {"y", "x"}],
            "other": [datetime.date(2024, 1, 31), object()],
        }
    )
    expected = {
        "label": [0, 1],
        "weight": [0.5, 2.0],
        "missing": [None, 3],
        "words": [["a", "b"], ["c"]],
        "mixed": [1, "1"],
        "7": [None, ["x", "y"]],
        "other": ["2024-01-31", {"type": "object"}],
    }
    rows = rows_of(frame)
    assert repr({name: [row[name] for row in rows] for name in rows[0]}) == repr(expected)


def test_class_labels_are_their_names(need):
    datasets = need("datasets")
    names = datasets.ClassLabel(names=["no", "maybe"])
    features = datasets.Features({"label": names, "tags": datasets.List(names)})
    table = datasets.Dataset.from_dict({"label": [1, -1], "tags": [[0, 1], []]}, features)
    expected = [{"label": "maybe", "tags": ["no", "maybe"]}, {"label": None, "tags": []}]
    assert rows_of(table) == rows_of(table.with_format("pandas")) == expected
    assert class_names(MemorySource(table), "label") == ("no", "maybe")
    with pytest.raises(ConfigError, match=r"data\.train: .*splits, choose one"):
        RunConfig.read("bert-tiny", {"data.train": datasets.DatasetDict(train=table)})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"a": ["x"], "b": ["y"]}), "which of the columns 'a', 'b'"),
        (pd.DataFrame([["x", "y"]], columns=["text", "text"]), "2 columns are named 'text'"),
        (pd.DataFrame({"text": ["x", 4]}), "the DataFrame in data, row 1: expected a string"),
        ([{"text": "x"}, {"label": "y"}], "the list of dicts in data, row 1: which of the columns"),
        (pd.DataFrame({"text": []}), "has no rows"),
    ],
)
def test_mistakes_name_the_table_and_the_row(table, message):
    with pytest.raises(InputError, match=message):
        jaxemb.read_texts(names_to_store(table, "data"))


def test_vocabularies_take_tables_and_loaded_models(tmp_path, runs, models):
    jaxemb.train_vocabulary(SAMPLE, tmp_path / "file", size=200)
    jaxemb.train_vocabulary(pd.DataFrame(LINES), tmp_path / "table", size=200)
    assert contents(tmp_path / "table") == contents(tmp_path / "file")
    assert jaxemb.tokenize(ROWS, models("bert")) == jaxemb.tokenize(TEXTS, runs("bert"))


def test_pretraining_takes_a_table_and_a_changed_model(runs, tmp_path, monkeypatch):
    model = jaxemb.load(runs("bert"))
    model.params = jax.tree.map(lambda leaf: np.asarray(leaf) * 0.5, model.params)
    model.save(tmp_path / "saved")
    (tmp_path / "lines.jsonl").write_text("\n".join(map(json.dumps, LINES)))
    on_disk = {"init_from": tmp_path / "saved", "data.train": tmp_path / "lines.jsonl"}
    in_memory = {"init_from": model, "data.train": pd.DataFrame(LINES)}
    expected = losses(train("bert", tmp_path / "files", on_disk))
    assert losses(train("bert", tmp_path / "run", in_memory)) == expected
    assert_trees_close(model.params, read_model(tmp_path / "saved").params["model"], 0)

    monkeypatch.setenv("JAXEMB_CACHE", str(tmp_path / "another machine's"))
    again = in_memory | {"init_from": jaxemb.load(tmp_path / "saved")}
    assert losses(train("bert", tmp_path / "run", again)) == expected
    for key, other in (
        ("data.train", pd.DataFrame(LINES[1:])),
        ("init_from", jaxemb.load(runs("bert"))),
    ):
        with pytest.raises(ConfigError, match=f"has {key}=.*cannot resume"):
            train("bert", tmp_path / "run", in_memory | {key: other})


def test_a_model_that_is_gone_is_asked_for():
    with pytest.raises(ModelError, match="no longer loaded"):
        read_model("loaded:0123456789abcdef")
