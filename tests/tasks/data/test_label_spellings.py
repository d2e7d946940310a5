"""Spellings that may be one label, or two."""

import csv

import pytest

import jaxemb
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.tasks.data.datasets import read_task_data
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.data.labels import Labels, find_labels
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.kinds import KINDS, Classification

PRESETS = pytest.mark.parametrize("preset", ["classification", "multilabel", "tagging"])


@pytest.fixture
def learnt(tmp_path):
    """The label that each row of a file is trained as."""

    def read(preset, cells, **settings):
        with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *(("word", cell) for cell in cells)])
        settings |= {"data.train": tmp_path / "a.csv", "data.holdout": 0}
        data = read_task_data(FinetuneConfig.read(preset, settings))
        kind = KINDS[data.spec.kind](data.spec, None)
        gold = [kind.gold(example) for example in data.train]
        return [data.spec.labels[each] if isinstance(each, int) else min(each) for each in gold]

    return read


@PRESETS
@pytest.mark.parametrize("cells", ["1.1 1.10", "038.1 38.1 401.9", "Vp VP NP", "1.1 1.10 Vp VP N"])
def test_codes_are_distinct(learnt, preset, cells):
    assert learnt(preset, cells.split()) == cells.split()


@PRESETS
def test_a_code_keeps_its_zero(learnt, preset):
    assert learnt(preset, ["250.0", "401.9"]) == ["250.0", "401.9"]


def test_the_labels_of_spans_are_distinct(learnt):
    assert learnt("ner", ["B-Vp", "S-VP", "o", "b-NP"]) == ["B-Vp", "B-VP", "O", "B-NP"]
    with pytest.raises(jaxemb.JaxembError, match="line 3: are 'per' and 'PER' one label"):
        learnt("ner", ["B-PER", "I-per", "B-LOC"])


@PRESETS
@pytest.mark.parametrize(
    "cells",
    ["Polish polish Czech", "No NO Yes", "7 07 8", "glad glad. sad", "x2 x² y", "a_b a-b c"],
)
def test_other_spellings_are_asked_about_and_either_answer_holds(learnt, preset, cells):
    first, second, third = cells = cells.split()
    with pytest.raises(jaxemb.JaxembError, match=f"line 3: are '{second}' and '{first}' one label"):
        learnt(preset, cells)
    assert learnt(preset, cells, **{"task.labels": cells}) == cells
    assert learnt(preset, cells, **{"task.labels": [first, third]}) == [first, first, third]


def test_codes_are_asked_about_if_all_have_two_spellings(learnt):
    with pytest.raises(jaxemb.JaxembError, match=r"are '0\.50' and '0\.5' one label"):
        learnt("classification", ["0.5", "0.50", "1.5", "1.50"])


@PRESETS
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("glad GLAD sad Sad", "glad glad sad sad"),
        ("1.00 1 -0.0 0 10.0", "1 1 0 0 10"),
        ("café cafe\u0301 ｃａｆé tea", "café café café tea"),
    ],
)
def test_spellings_are_one_where_the_file_shows_it(learnt, preset, cells, expected):
    assert learnt(preset, cells.split()) == expected.split()


def test_numbers_are_sorted_by_size():
    assert find_labels((label, "") for label in ("10", "2.0", "-1")) == ("-1", "2", "10")


def test_a_later_file_may_respell_a_word_but_not_a_code():
    labels = Labels(["GLAD", "1.1", "Vp", "10"])
    found = [labels.find(label) for label in ("glad", "10.0", "1.10", "VP", "1,000")]
    assert found == [0, 3, None, None, None]
    assert Labels(["Polish", "polish"]).find("POLISH") is None


def test_a_run_of_an_earlier_release_keeps_its_merged_labels():
    examples = [Example("", "", label=label) for label in ("1.1", "1.10", "glad", "Glad", "Vp")]
    spec = TaskSpec(kind="classification", length=8, legacy_labels=True)
    kind = Classification(Classification.for_training(spec, examples), None)
    assert [kind.gold(example) for example in examples] == [0, 0, 1, 1, 2]


def test_a_preset_says_what_numbered_labels_mean():
    published = ("CONTRADICTION", "NEUTRAL", "ENTAILMENT")
    spec = TaskSpec(kind="classification", length=8, labels=published)
    spec = Classification.for_preset(spec, FinetuneConfig.read("snli").task)
    number = Classification(spec, None).gold(Example("", "", label="0"))
    assert spec.labels[number] == "ENTAILMENT"
