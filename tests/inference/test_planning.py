import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxemb.batching.packing import Shape, pack_lanes, pack_rows
from jaxemb.batching.windows import make_windows

SHAPES = [Shape(rows, length, 16 + rows * length) for rows in (1, 4) for length in (16, 64)]


def assert_apart(places, lengths, rows, length):
    taken = np.zeros((rows, length), int)
    for sequence, row, start in places:
        assert start + lengths[sequence] <= length
        taken[row, start : start + lengths[sequence]] += 1
    assert taken.max(initial=0) <= 1


@given(st.lists(st.integers(1, 64)))
def test_rows_hold_each_sequence_once(lengths):
    calls = list(pack_rows(lengths, SHAPES))
    assert sorted(place.sequence for _, places in calls for place in places) == [
        *range(len(lengths))
    ]
    for shape, places in calls:
        assert_apart(places, lengths, shape.rows, shape.length)


def test_rows_are_nearly_full():
    lengths = np.random.default_rng(0).geometric(1 / 15, 2000).clip(3, 64).tolist()
    room = sum(shape.rows * shape.length for shape, _ in pack_rows(lengths, SHAPES))
    assert sum(lengths) / room > 0.97


@given(st.lists(st.integers(0, 50), min_size=1), st.integers(1, 8))
def test_lanes_are_even(lengths, lanes):
    places, steps = pack_lanes(lengths, lanes)
    assert [place.sequence for place in places] == [*range(len(lengths))]
    assert_apart(places, lengths, lanes, steps)
    assert steps <= sum(lengths) / lanes + max(lengths)


@given(
    st.lists(st.integers(1, 3) | st.integers(1, 90), min_size=1, max_size=80),
    st.integers(2, 40),
    st.booleans(),
)
def test_windows_keep_each_piece_once(word_sizes, size, causal):
    count = sum(word_sizes)
    windows = make_windows(count, size, np.cumsum(word_sizes) - word_sizes, causal)
    assert [n for window in windows for n in range(count)[window.kept]] == [*range(count)]
    for seen, kept in windows:
        assert seen.start <= kept.start <= kept.stop <= seen.stop <= count
        assert seen.stop - seen.start == min(size, count)


@given(st.integers(21, 200))
def test_a_word_comes_from_the_window_that_centres_it(count):
    windows = make_windows(count, 20, np.arange(count))
    centres = np.array([window.seen.start + 9.5 for window in windows])
    for centre, window in zip(centres, windows, strict=True):
        for piece in range(count)[window.kept]:
            assert abs(piece - centre) == abs(piece - centres).min()
