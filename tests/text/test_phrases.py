import re

import pytest

from jaxemb.errors import InputError
from jaxemb.text.phrases import find_phrase


@pytest.mark.parametrize(
    ("phrase", "marked"),
    [
        ("bank", "[Bank] on the [bank], banker, embank, river-[bank]"),
        ("world", "The [world]'s end, the [WORLD]’S, worldly"),
        ("world's", "The [world’s] end, the world"),
        ("amour", "L'[amour], d’[amour], glamour"),
        ("arte", "dell'[arte]"),
        ("can", "I can't, you [can], he cannot"),
        ("CA", "I can't go to [CA]"),
        ("won", "She [won], he won't"),
        ("should", "[should]n't've"),
        ("clock", "one o'clock by the [clock]"),
        ("New York", "[New York], [new\n\u00a0york]'s, NewYork, New Yorker, New, York"),
        ("very very", "[very very] [very very] very"),
        ("straße", "ßß [STRASSE] İ [Straße]"),
        ("银行", "他去[银行]了，银色行人"),
        ("3", "3.14 or [3]."),
        ("C++", "[C++] and C"),
    ],
)
def test_whole_words_are_found(phrase, marked):
    text = re.sub(r"[][]", "", marked)
    for start, end in reversed(find_phrase(phrase, text)):
        text = f"{text[:start]}[{text[start:end]}]{text[end:]}"
    assert text == marked


def test_letter_case_can_matter():
    assert find_phrase("Bill", "a bill for Bill", match_case=True) == [(11, 15)]


def test_a_blank_phrase_is_refused():
    with pytest.raises(InputError, match="word or phrase"):
        find_phrase(" ", "a b")
