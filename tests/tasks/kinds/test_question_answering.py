"""Answers as files give them, and answers of any length."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxemb
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.formats.reading import RecordOptions
from jaxemb.tasks.data.answer_reader import Answer, AnswerReader
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.kinds import QuestionAnswering
from tests.tasks.test_items import TEMPLATE, tokens_of

CONTEXT = "Anna left the mill at noon, and the clerk saw that Anna came back."
SECOND = CONTEXT.rindex("Anna")
SPEC = TaskSpec(kind="question_answering", length=8)


def read(path, spec=SPEC):
    (example,) = AnswerReader(spec, RecordOptions(), True).read([str(path)])
    return example


def squad_file(folder, start, **more):
    question = {"id": "a", "question": "Who", "answers": [{"text": "Anna", "answer_start": start}]}
    paragraph = {"context": CONTEXT, "qas": [question | more]}
    (folder / "a.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph]}]}))
    return folder / "a.json"


def csv_file(folder, **cells):
    row = {"question": "Who", "context": CONTEXT, **cells}
    pd.DataFrame([row]).to_csv(folder / "a.csv", index=False)
    return folder / "a.csv"


@pytest.mark.parametrize("start", [SECOND - 2, SECOND + 2, float(SECOND), f"{SECOND}.0", 999])
def test_an_answer_is_the_occurrence_nearest_to_its_start(tmp_path, start):
    path = squad_file(tmp_path, start)
    assert read(path).label == (("Anna", SECOND),)
    assert read(path, SPEC.replace(legacy_labels=True)).label == (("Anna", 0),)


@pytest.mark.parametrize("start", ["soon", 3.5, -7])
def test_a_start_that_is_no_position_is_refused(tmp_path, start):
    with pytest.raises(jaxemb.JaxembError, match="question a: 'answer_start' must be the number"):
        read(squad_file(tmp_path, start))


def test_a_question_marked_impossible_has_no_answer(tmp_path):
    assert read(squad_file(tmp_path, 0, is_impossible=True)).label == ()


def test_answers_that_nothing_locates_are_counted(tmp_path):
    example = read(csv_file(tmp_path, answer="Anna"))
    assert "1 with no answer_start" in QuestionAnswering.describe(SPEC, [example])


@pytest.mark.parametrize(
    "cells",
    [
        {"answers": {"text": ["Anna"], "answer_start": [SECOND]}},
        {"answers": {"text": "Anna", "answer_start": np.int64(SECOND)}},
        {"answers": {"text": np.array(["Anna"], object), "answer_start": np.int32([SECOND])}},
        {"answers": json.dumps([{"text": "Anna", "answer_start": SECOND, "other": None}])},
        {"answers": ["Anna"], "answer_start": [SECOND]},
        {"answer": " Anna", "answer_start": SECOND - 1.0},
    ],
)
def test_answers_as_pandas_saves_them(tmp_path, cells):
    assert read(csv_file(tmp_path, **cells)).label == (("Anna", SECOND),)


def test_no_answer_as_pandas_saves_it(tmp_path):
    empty = {"text": np.array([], object), "answer_start": np.int32([])}
    assert read(csv_file(tmp_path, answers=empty)).label == ()


def taught_and_decoded(start, size, **stored):
    """What is predicted from scores that equal the targets, in windows of 100 pieces."""
    context = "".join(chr(0x100 + n) for n in range(300))
    example = Example("", "who", (context,), (Answer(context[start : start + size], start),))
    spec = QuestionAnswering.for_training(SPEC.replace(length=105), [example])
    kind = QuestionAnswering(spec.replace(**stored), TEMPLATE)
    items = kind.items(example, {"who": tokens_of([2]), context: tokens_of([2] * 150)}, True)
    found = kind.decode(example, [(item, item.targets) for item in items], {})
    return found["start"], len(found["answer"]), kind.truncated["tokens"]


@pytest.mark.parametrize("start", range(0, 250, 10))
def test_a_long_answer_is_predicted_wherever_it_lies(start):
    assert taught_and_decoded(start, 50) == (start, 50, 0)


def test_a_model_that_stores_no_limit_keeps_that_of_30_pieces():
    assert taught_and_decoded(10, 30, longest_answer=None) == (10, 30, 0)
    assert taught_and_decoded(10, 31, longest_answer=None)[1] <= 30


def test_an_answer_that_no_window_holds_is_cut_and_counted():
    assert taught_and_decoded(60, 120) == (60, 90, 30)
