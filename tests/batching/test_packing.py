import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxemb.batching.packing import Shape, fill_rows, pack, plan_batches
from jaxemb.batching.special_tokens import Template, add_special_tokens

SHAPES = [Shape(rows, length, 16 + rows * length) for rows in (1, 4) for length in (16, 64)]


def assert_apart(places, lengths, rows, length):
    taken = np.zeros((rows, length), int)
    for sequence, row, start in places:
        assert start + lengths[sequence] <= length
        taken[row, start : start + lengths[sequence]] += 1
    assert taken.max(initial=0) <= 1


@given(st.lists(st.integers(1, 64)))
def test_rows_hold_each_sequence_once(lengths):
    calls = list(plan_batches(lengths, SHAPES))
    assert sorted(place.segment for _, places in calls for place in places) == [
        *range(len(lengths))
    ]
    for shape, places in calls:
        assert_apart(places, lengths, shape.rows, shape.length)


def test_rows_are_nearly_full():
    lengths = np.random.default_rng(0).geometric(1 / 15, 2000).clip(3, 64).tolist()
    room = sum(shape.rows * shape.length for shape, _ in plan_batches(lengths, SHAPES))
    assert sum(lengths) / room > 0.97


@given(st.lists(st.integers(1, 50), min_size=1))
def test_filled_rows_give_each_segment_back_under_an_id_of_its_own(lengths):
    segments = [
        add_special_tokens(Template(), np.full(length, index + 1))
        for index, length in enumerate(lengths)
    ]
    slots = pack(lengths, 50)
    rows = fill_rows(segments, slots, Shape(slots[-1].row + 1, 50))
    assert (rows.segment_ids > 0).sum() == sum(lengths)
    for index, row, start in slots:
        own = rows.segment_ids[row] == rows.segment_ids[row, start]
        assert rows.tokens[row, own].tolist() == [index + 1] * lengths[index]
