import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxemb.errors import Caveats, ModelError
from jaxemb.text.alignment import align
from jaxemb.text.tokenizers import BERT_SPECIAL_TOKENS, Tokenizer
from jaxemb.text.words import Text

TOKENIZER = Tokenizer.wordpiece([*BERT_SPECIAL_TOKENS, *"ab[]'", "##a", "##b", "sep", "и", "й"])


def pieces(tokenizer, text):
    return [tokenizer.piece(index) for index in tokenizer.tokenize([text])[0].ids]


def test_special_tokens_in_text_stay_text():
    for tokenizer in (TOKENIZER, pickle.loads(pickle.dumps(TOKENIZER))):
        assert pieces(tokenizer, "a [SEP]") == ["a", "[", "sep", "]"]


def test_a_bare_vocabulary_gets_special_tokens_and_keeps_its_ids():
    tokenizer = Tokenizer.from_files({"vocab.txt": "the\nThe\n"}, "test")
    assert tokenizer.tokenize(["The the"])[0].ids.tolist() == [1, 0]
    assert tokenizer.special_ids == [2, 3, 4, 5, 6]


def test_case_and_accents_are_separate_and_stored():
    files = Tokenizer.wordpiece(["и", "й"], lowercase=True, strip_accents=False).files()
    for kept in (files, {name: text for name, text in files.items() if name != "tokenizer.json"}):
        assert pieces(Tokenizer.from_files(kept, "test"), "Й") == ["й"]
    assert pieces(TOKENIZER, "Й") == ["и"]


def test_a_vocab_txt_may_have_trailing_spaces_but_not_be_empty():
    clean, spaced = (
        Tokenizer.from_files({"vocab.txt": text}, "test") for text in ("a\nb\n", "a \nb\t\n  \n")
    )
    assert spaced.files() == clean.files()
    with pytest.raises(ModelError, match="is empty"):
        Tokenizer.from_files({"vocab.txt": ""}, "test")


ALPHABET = st.one_of(
    st.sampled_from("ab' \u200b\u0301\xad🙂"), st.characters(exclude_categories=())
)


@given(st.lists(st.one_of(st.text(ALPHABET), st.lists(st.text(ALPHABET, max_size=4))), max_size=4))
def test_each_word_gets_the_pieces_that_overlap_it(given_texts):
    texts = list(map(Text.of, given_texts))
    cuts = TOKENIZER.tokenize([text.string for text in texts])
    caveats = Caveats()
    alignments = align(texts, TOKENIZER, caveats)
    all_bare = 0
    for text, cut, aligned in zip(texts, cuts, alignments, strict=True):
        bare = 0
        for (start, end), (first, last) in zip(text.spans, aligned.word_ranges, strict=True):
            overlapping = cut.ids[(cut.spans[:, 0] < end) & (cut.spans[:, 1] > start)].tolist()
            assert aligned.ids[first:last].tolist() == (overlapping or [TOKENIZER.unknown])
            bare += not overlapping
        assert bare == len(aligned.ids) - len(cut.ids)
        all_bare += bare
    assert caveats.total() == all_bare
