import gzip
import tracemalloc

import numpy as np
import pytest

from jaxemb.errors import InputError, JaxembWarning
from jaxemb.formats.writers.static_vectors import (
    StaticVectors,
    read_static_vectors,
    write_static_vectors,
)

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


@pytest.mark.parametrize("end", [b"", b"\n"])
@pytest.mark.parametrize("dim", [2, 50])
def test_a_binary_file_may_hold_phrases(read, end, dim):
    words = ["king queen", "a", "new york city", "x abc", "東京 都", "b", "so " + "long" * 80]
    vectors = np.random.default_rng(0).normal(size=(len(words), dim)).astype("<f4")
    entries = zip(words, vectors, strict=True)
    body = b"".join(b"%s %s%s" % (word.encode(), row.tobytes(), end) for word, row in entries)
    found = read(b"%d %d\n" % vectors.shape + body)
    assert found == dict(zip(words, vectors.tolist(), strict=True))


@pytest.mark.parametrize("scale", [1, 1e-20, 1e9])
def test_numbers_that_look_like_text_stay_numbers(tmp_path, scale):
    vectors = np.random.default_rng(0).normal(size=(3000, 20)).astype(np.float32) * scale
    words = [f"w{number}" for number in range(len(vectors))]
    write_static_vectors(tmp_path / "v.bin", StaticVectors(words, vectors))
    found = read_static_vectors(str(tmp_path / "v.bin"))
    assert found.words == words
    np.testing.assert_array_equal(found.vectors, vectors)


def test_a_fasttext_model_is_named_as_such(need, read, tmp_path):
    fasttext = need("gensim.models.fasttext")
    model = fasttext.FastText([["a", "b"]], vector_size=4, min_count=1, bucket=10, epochs=1)
    fasttext.save_facebook_model(model, str(tmp_path / "model.bin"))
    with pytest.raises(InputError, match=r"is a fastText model.*\.vec"):
        read((tmp_path / "model.bin").read_bytes())


def test_a_repeated_word_is_pointed_out(read):
    with pytest.warns(JaxembWarning, match="1 word.* come again.*line 2, 'a'"):
        assert read(b"a 0.5 1\na 2 3\n") == {"a": [0.5, 1]}


def test_the_first_word_of_each_form_is_kept(tmp_path):
    (tmp_path / "v.txt").write_text("The 1.5\nthe 2.5\nmill 3.5\n")
    words, vectors = read_static_vectors(str(tmp_path / "v.txt"), form=str.lower)
    assert (words, vectors.tolist()) == (["The", "mill"], [[1.5], [3.5]])


@pytest.mark.parametrize("wanted", [{"limit": 1500}, {"only": {f"w{n}" for n in range(1500)}}])
def test_only_the_vectors_used_take_memory(tmp_path, wanted):
    vectors = np.random.default_rng(0).normal(size=(5000, 300)).astype(np.float32)
    words = [f"w{number}" for number in range(len(vectors))]
    write_static_vectors(tmp_path / "v.bin", StaticVectors(words, vectors))
    tracemalloc.start()
    found = read_static_vectors(str(tmp_path / "v.bin"), **wanted)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found.vectors, vectors[:1500])
    assert peak < 1.3 * found.vectors.nbytes
