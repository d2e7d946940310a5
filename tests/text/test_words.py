import time
import tracemalloc

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from jaxemb.errors import InputError
from jaxemb.text.words import Text, split_sentences, split_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("We sat on the bank.", "We|sat|on|the|bank|."),
        ("An 18th co-op can't", "An|18th|co|-|op|can't"),
        ("It’s 3.14, or 1,000.", "It’s|3.14|,|or|1,000|."),
        ("'quoted' snake_case", "'|quoted|'|snake_case"),
        ("nai\u0308ve co\xadoperate", "nai\u0308ve|co\xadoperate"),
        ("nice🙂 👩‍👩‍👧🇫🇷", "nice|🙂|👩‍👩‍👧|🇫🇷"),
        ("東京のカメラ", "東|京|の|カメラ"),
        ("नमस्ते दुनिया", "नमस्ते|दुनिया"),
        ("a\u2028b\x0cc\xa0d", "a|b|c|d"),
    ],
)
def test_the_rule(text, words):
    assert split_words(text) == words.split("|")


@given(st.text(st.characters(exclude_categories=())))
def test_every_character_but_white_space_is_in_one_word(string):
    text = Text.of(string)
    assert "".join(text.words) == "".join(string.split())
    assert [string[start:end] for start, end in text.spans] == text.words


@given(st.text("🇫🇷🇩\u200d\ufe0f\u0301\u0903👩!"))
def test_flags_are_paired_as_unicode_pairs_them(string):
    assert split_words(string) == regex.findall(r"\X", string)


@pytest.mark.parametrize("unit", ["🇫🇷", "é", "a'", "1,", "e\u0301", "👩\u200d"])
def test_long_runs_take_little_time_and_memory(unit):
    tracemalloc.start()
    started = time.process_time()
    words = split_words(unit * 50_000)
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seconds < 3 and peak < 1_000_000 + 300 * len(words)


@given(st.lists(st.text()))
def test_word_lists_are_kept(words):
    text = Text.of(words)
    assert text.words == words == [text.string[start:end] for start, end in text.spans]


@pytest.mark.parametrize("bad", [None, 3, b"bytes", ["a", 1], float("nan")])
def test_other_things_are_refused(bad):
    with pytest.raises(InputError, match="string or a list of strings"):
        Text.of(bad)


def test_sentences():
    paragraph = 'Dr. Lee met J. Smith at 3.15 p.m. today. "Why?" He left . It rained。次の文'
    assert split_sentences(paragraph) == [
        "Dr. Lee met J. Smith at 3.15 p.m. today.",
        '"Why?"',
        "He left .",
        "It rained。",
        "次の文",
    ]


@given(st.text('aB. !"。'))
def test_sentences_lose_nothing(paragraph):
    assert "".join("".join(split_sentences(paragraph)).split()) == "".join(paragraph.split())
