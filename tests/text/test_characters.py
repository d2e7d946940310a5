import pytest

import jaxemb


def test_ids_follow_the_original():
    ids = jaxemb.batch_to_ids([["é", "a"], []])
    assert ids.shape == (2, 2, 50)
    assert ids[0, 0].tolist() == [259, 0xC3 + 1, 0xA9 + 1, 260] + [261] * 46
    assert not ids[1].any()


def test_long_words_are_cut_with_one_warning():
    with pytest.warns(jaxemb.JaxembWarning, match="2 word.*48 bytes") as caught:
        ids = jaxemb.batch_to_ids([["図" * 16 + "書", "図" * 16 + "館"]])
    assert len(caught) == 1
    assert (ids[0, 0] == ids[0, 1]).all()
    assert ids[0, 0, -1] == 260


def test_a_string_is_not_taken_for_words():
    with pytest.raises(jaxemb.JaxembError, match="lists of words"):
        jaxemb.batch_to_ids(["The bank"])
