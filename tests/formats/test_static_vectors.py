import gzip

import numpy as np
import pytest

from jaxemb.errors import InputError, JaxembWarning
from jaxemb.formats.static_vectors import read_static_vectors

ONE, TWO = (np.array(row, "<f4").tobytes() for row in ([0.5, 1], [2, 3]))


@pytest.fixture
def read(tmp_path):
    def from_bytes(content):
        (tmp_path / "vectors").write_bytes(gzip.compress(content))
        words, vectors = read_static_vectors(str(tmp_path / "vectors"))
        return dict(zip(words, vectors.tolist(), strict=True))

    return from_bytes


@pytest.mark.parametrize(
    "content",
    [
        b"2 2\ncaf\xc3 0.5 1\nb 2 3\n",
        b"2 2\ncaf\xc3\t0.5\t1\r\nb\t2\t3\r\n",
        b"caf\xc3 0.5 1\nb 2 3",
        b"2 2\ncaf\xc3 %s\nb %s\n" % (ONE, TWO),
    ],
)
def test_a_word_cut_inside_a_letter_loads_with_a_warning(read, content):
    with pytest.warns(JaxembWarning, match=r"1 word\(s\) are not valid UTF-8.*(line|word) [12]"):
        assert read(content) == {"caf\ufffd": [0.5, 1], "b": [2, 3]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_words_may_hold_spaces_and_numbers(read, encoding):
    words = ["é", ". . .", "web 2.0", "3.14159", "\xa0"]
    text = "".join(f"{word} 0.5 {number} \n" for number, word in enumerate(words))
    assert read(text.encode(encoding)) == {word: [0.5, n] for n, word in enumerate(words)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 0.5 1\nb 0.25 2 3\n", "line 2: expected a word and 2"),
        (b"a 0.5 1\nb 2\n", "line 2: expected a word and 2"),
        (b"a 0.5 1\nb 1e99 3\n", "line 2: the numbers are not finite"),
        (b"3 2\na 0.5 1\n", "cut short"),
        (b"1 2\na %s\nb %s\n" % (ONE, TWO), "more than the 1 words"),
        (b"999999999999 0\n\0\0\0\0\0", "0 numbers a word"),
        (b"1 2\n" + bytes(20_000), "limit of 10,000 bytes"),
        (b"\n" * 200_000, "100,000 blank lines"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
