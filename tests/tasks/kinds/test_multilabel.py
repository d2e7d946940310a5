"""Several labels, in the forms in which people have them."""

import numpy as np
import pandas as pd
import pytest

import jaxemb
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.reading import RecordOptions
from jaxemb.tasks.data.datasets import read_task_data
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.kinds import Multilabel

TEXTS = ["a long text", "be longer", "come at last"]
EXPECTED = [{"x", "y z"}, set(), {"x"}]
NAMED = {"task.labels": ["x", "y z"]}


def read(data, **settings):
    settings = {"data.train": data, "data.holdout": 0} | settings
    return read_task_data(FinetuneConfig.read("multilabel", settings))


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ('text,labels\na,"x, y z"\nb,\nc,x\n', {}),
        ("text,labels\na,x|y z\nb,\nc,x\n", {}),
        ('text,labels\na,"x\r\ny z"\nb,\nc,x\n', {}),
        ("text,labels\na,x#y z\nb,\nc,x\n", {"task.separator": "#"}),
        ("text,labels\na,x/y z\nb,\nc,x\n", {"task.separator": "/"}),
        ("text,labels\na,\"['x', 'y z']\"\nb,[]\nc,['x']\n", {}),
        ("text,labels\na,['x' 'y z']\nb,[]\nc,['x']\n", {}),
        ('text,labels\na,"[1, 1]"\nb,"[0, 0]"\nc,"[1, 0]"\n', NAMED),
        ("text,labels\na,[1. 1.]\nb,[0. 0.]\nc,[1. 0.]\n", NAMED),
        ("text,labels\na,\"('x', 'y z')\"\nb,()\nc,{'x'}\n", {}),
        ("id,comment,x,y z\n1,a,1,1\n2,b,0,0\n3,c,1.0,0\n", NAMED),
        ("text,x,y z,seen\na,1,1,0\nb,0,0,1\nc,1,0,1\n", NAMED),
        ("text,x,y z\na,1,1\nb,0,0\nc,1,0\n", {}),
    ],
)
def test_a_file_in_any_form(tmp_path, content, settings):
    (tmp_path / "a.csv").write_text(content)
    data = read(tmp_path / "a.csv", **settings)
    assert [example.text for example in data.train] == ["a", "b", "c"]
    assert [set(example.label) for example in data.train] == EXPECTED


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"labels": [["x", "y z"], [], ["x"]]}, {}),
        ({"topics": [np.array(["x", "y z"]), None, np.array(["x"])]}, {"data.column": "body"}),
        ({"tags": [{"x", "y z"}, np.nan, ("x",)]}, {}),
        ({"one_hot": list(np.array([[1.0, 1], [0, 0], [1, 0]]))}, NAMED),
        ({"id": [1, 2, 3], "y z": [1, 0, 0], "x": [1.0, 0.0, 1.0]}, {}),
    ],
)
def test_a_data_frame_in_any_form(columns, settings):
    data = read(pd.DataFrame({"body": TEXTS, **columns}), **settings)
    assert [example.text for example in data.train] == TEXTS
    assert [set(example.label) for example in data.train] == EXPECTED


def test_labels_parted_by_spaces_and_labels_with_marks(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,labels\na,C#  x\nb,x\n")
    assert read(path, **{"task.separator": " "}).spec.labels == ("C#", "x")
    assert read(path, **{"task.separator": ","}).spec.labels == ("C#  x", "x")
    path.write_text("text,labels\na,C#;Sci/Tech\nb,x\n")
    assert read(path).spec.labels == ("C#", "Sci/Tech", "x")


def test_columns_keep_their_order_and_are_found_again():
    frame = pd.DataFrame({"body": TEXTS, "z": [1, 0, 0], "never": 0, "a": [0, 1, 0]})
    spec = read(frame).spec
    assert spec.labels == ("z", "never", "a")

    def again(table, labelled=True):
        return list(Multilabel.Reader(spec, RecordOptions(), labelled).read([MemorySource(table)]))

    assert [example.label for example in again(frame.iloc[:, ::-1])] == [("z",), ("a",), ()]
    assert [example.text for example in again(frame, labelled=False)] == TEXTS
    with pytest.raises(jaxemb.JaxembError, match="the label 'never' has no column"):
        again(frame.drop(columns="never"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[0, 1, 0], [1, 0, 1], [0, 0, 0]], [("1",), ("0", "2"), ()]),
        ([[0, 1], [1, 0], [0, 1]], [("1",), ("0",), ("1",)]),
        ([[0, 1], [1], [0, 2]], [("0", "1"), ("1",), ("0", "2")]),
    ],
)
def test_flags_are_told_from_numbered_labels(cells, expected):
    data = read(pd.DataFrame({"text": TEXTS, "labels": cells}))
    assert [example.label for example in data.train] == expected
    assert data.spec.label_type == "int"


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ('text,labels\na,"x,y"\nb,x;y\n', {}, "line 3: is it ',' or ';' that separates"),
        ('text,labels\na,"[0, 1, 0]"\nb,[2]\n', {}, "line 2: .* repeats a label"),
        ('text,labels\na,"[0, 1, 0]"\nb,"[1, 0]"\n', {}, "line 3: expected a 0 or 1 for each of 3"),
        ("text,labels\na,x\nb,x#y\n", {}, "line 3: is 'x#y' one label.*separator='#'"),
        ("text,labels\na,x\nb,x y\n", {}, "line 3: is 'x y' one label.*separator=' '"),
        ("text,labels\na,x\nb,x / y\n", {}, "line 3: is 'x / y' one label.*separator='/'"),
        ('text,labels\na,"w, x#y"\nb,y\n', {}, "line 2: is 'x#y' one label"),
        ("text,unclear,x,y\na,False,1,0\nb,True,0,0\n", {}, r"task.labels=\[unclear,x,y\]"),
        ("checked,text,x,y\n1,a,1,0\n0,b,0,1\n", {}, "which of the columns of 0 and 1"),
        ("text,id,by,on,odd,x\na,7,me,May,0,1\nb,8,me,May,1,0\n", {}, "which of the columns of"),
        ("text,labels\na,x\nb,x\n", {}, "Every example has the same labels"),
        ("text,labels\na,[x]\n", {}, "line 2: .* is not a list of labels"),
        ("text,x,y\na,1,2\n", {"task.labels": ["x", "y"]}, "line 2: the column 'y' must hold 0"),
        ("text,x,y\na,1,0\nb,0,1\nc,1,\n", {}, "line 4: the column 'y' must hold 0"),
    ],
)
def test_unclear_labels_are_refused(tmp_path, content, settings, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(jaxemb.JaxembError, match=message):
        read(tmp_path / "a.csv", **settings)
