import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxemb.batching.windows import make_windows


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
