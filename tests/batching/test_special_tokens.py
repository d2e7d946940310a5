import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from jaxemb.batching.special_tokens import Template, add_special_tokens
from jaxemb.batching.truncation import truncate_pair

BERT = Template([1], [2], [2], second_type=1)
XLNET = Template([], [2], [2, 1], second_type=1, last_type=2)
FIRST, SECOND = np.array([10, 11]), np.array([20])


@pytest.mark.parametrize(
    ("template", "second", "tokens", "type_ids"),
    [
        (BERT, None, [1, 10, 11, 2], [0, 0, 0, 0]),
        (BERT, SECOND, [1, 10, 11, 2, 20, 2], [0, 0, 0, 0, 1, 1]),
        (XLNET, None, [10, 11, 2, 1], [0, 0, 0, 2]),
        (XLNET, SECOND, [10, 11, 2, 20, 2, 1], [0, 0, 0, 1, 1, 2]),
        (Template(), SECOND, [10, 11, 20], [0, 0, 0]),
    ],
)
def test_the_layouts_of_the_papers(template, second, tokens, type_ids):
    segment = add_special_tokens(template, FIRST, second)
    assert (segment.tokens.tolist(), segment.type_ids.tolist()) == (tokens, type_ids)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(2, 20))
def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it(first, second, room):
    theirs = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    theirs.enable_truncation(room, strategy="longest_first")
    ids = theirs.encode(["a"] * first, ["b"] * second, is_pretokenized=True).ids
    kept = truncate_pair(np.zeros(first), np.ones(second), room)
    assert list(map(len, kept)) == [ids.count(0), ids.count(1)]


@given(st.integers(0, 12), st.integers(0, 12), st.integers(1, 20))
def test_favouring_the_first_takes_from_the_longer_and_at_a_tie_the_second(first, second, room):
    lengths = [first, second]
    while sum(lengths) > room:
        lengths[0 if lengths[0] > lengths[1] else 1] -= 1
    kept = truncate_pair(np.zeros(first), np.ones(second), room, favour_first=True)
    assert list(map(len, kept)) == lengths
