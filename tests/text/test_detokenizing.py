import pytest

from jaxemb.errors import InputError
from jaxemb.text.detokenizing import detokenize


@pytest.mark.parametrize(
    "marked",
    [
        "It rained|.",
        "He is|n't the miller|'s son|, is he|?!",
        'She said|, "|Go|.|" (|Twice|.|)',
        "The growers|' '|best|' crop",
        "A well|-|known and|/|or rare word|...",
        "It cost $|5|, or 4 € plus 20|%|.",
        "¿|Qué|? “|Nada|”",
        "C'|est l'|amour",
        "私|は|iPhone|を|使う|。",
        "the word 水 means water",
        "",
    ],
)
def test_words_get_the_usual_spaces(marked):
    words = marked.replace("|", " ").split()
    text = detokenize(words)
    assert text.string == marked.replace("|", "")
    assert [text.string[start:end] for start, end in text.spans] == words


def test_a_blank_word_is_refused():
    with pytest.raises(InputError, match="blank word"):
        detokenize(["It", "", "rained"])
