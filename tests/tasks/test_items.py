"""From tokens to items, and from items to rows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.tasks.data.answer_reader import Answer
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.items import Item, TaskTemplate
from jaxemb.tasks.kinds import QuestionAnswering, Tagging
from jaxemb.tasks.row_layouts import Packing
from jaxemb.text.alignment import Tokens

TEMPLATE = TaskTemplate([1], [2], [2], mark=2, second_type=1)


def tokens_of(sizes):
    """Words of these numbers of pieces, each piece one character."""
    places, ends = np.arange(sum(sizes)), np.cumsum(sizes)
    return Tokens(10 + places, places[:, None] + [0, 1], np.stack([ends - sizes, ends], axis=1))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.data())
def test_every_word_is_tagged_once_at_its_first_piece(sizes, data):
    predicate = data.draw(st.none() | st.integers(0, len(sizes) - 1))
    tokens, kind = tokens_of(sizes), Tagging(TaskSpec(kind="tagging", length=10), TEMPLATE)
    items = kind.items(Example("", "text", predicate=predicate), {"text": tokens}, False)
    read = np.concatenate([item.segments[0].tokens[item.positions] for item in items])
    assert read.tolist() == tokens.ids[tokens.word_ranges[:, 0]].tolist()
    assert max(item.size() for item in items) <= 10


@given(st.integers(0, 56), st.integers(1, 4))
def test_an_answer_survives_windows(start, size):
    context = "".join(chr(0x100 + n) for n in range(60))
    example = Example("", "who", (context,), (Answer(context[start : start + size], start),))
    kind = QuestionAnswering(TaskSpec(kind="question_answering", length=24), TEMPLATE)
    items = kind.items(example, {"who": tokens_of([2]), context: tokens_of([2] * 30)}, True)
    found = kind.decode(example, [(item, item.targets) for item in items], {})
    assert (found["answer"], found["start"]) == example.label[0]


@given(st.lists(st.integers(1, 70), min_size=1, max_size=40), st.sampled_from([1, 4]))
def test_packing_keeps_every_item_whole_and_apart(sizes, row_multiple):
    segments = [TEMPLATE.segment(np.full(size, 10 + index)) for index, size in enumerate(sizes)]
    items, packing = [Item([segment], np.array([1])) for segment in segments], Packing(32)
    (rows, length, _), slots = packing.plan_step(items, row_multiple)
    batch = packing.fill(items, slots, range(rows), length)
    assert rows % row_multiple == 0 and (batch["groups"] > 0).sum() == len(items)
    for index, size in enumerate(sizes):
        row, columns = np.nonzero(batch["tokens"] == 10 + index)
        segment = batch["segment_ids"][row[0]] == batch["segment_ids"][row[0], columns[0]]
        assert batch["tokens"][row[0], segment].tolist() == [1, *[10 + index] * size, 2]
