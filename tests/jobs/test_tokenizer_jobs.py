import itertools
import json
import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import jaxemb
from jaxemb.pretraining.prepare import prepare
from jaxemb.text.vocabularies.merges import letters, merge_pairs
from tests.tiny import SAMPLE, losses, tiny_config

LINES = [line for line in Path(SAMPLE).read_text().splitlines() if line]
SUBWORDS = ["wordpiece", "bpe", "unigram", "sentencepiece-bpe"]
SIZES = {"byte-bpe": 400}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in [*SUBWORDS, "words", "byte-bpe"]}
    for name, folder in folders.items():
        jaxemb.train_vocabulary(SAMPLE, folder, algorithm=name, size=SIZES.get(name, 200))
    return folders


def test_the_classic_bpe_example(tmp_path):
    (tmp_path / "text").write_text("low " * 5 + "lower " * 2 + "newest " * 6 + "widest " * 3)
    report = jaxemb.train_vocabulary(
        tmp_path / "text", tmp_path / "v", algorithm="bpe", size=5 + 10 + 3
    )
    merges = json.loads((tmp_path / "v" / "tokenizer.json").read_text())["model"]["merges"]
    assert merges == [["e", "s"], ["es", "t"], ["l", "o"]]
    assert jaxemb.tokenize("lowest", tmp_path / "v") == ["lo", "w", "est"]
    assert report == {"size": 18, "pieces_per_word": (10 + 8 + 24 + 12) / 16, "unknown_rate": 0}


@pytest.mark.hub
def test_a_published_vocabulary():
    assert jaxemb.tokenize("Hypatia", "google-bert/bert-base-uncased") == [
        "h",
        "##yp",
        "##ati",
        "##a",
    ]


def recounting_merges(counts, mark, by_likelihood):
    words = {word: letters(word, mark) for word in counts}
    while True:
        singles, pairs = Counter(), Counter()
        for word, symbols in words.items():
            singles.update(symbols * counts[word])
            pairs.update(list(itertools.pairwise(symbols)) * counts[word])
        gains = {
            (a, b): n * math.log(n * singles.total() / (singles[a] * singles[b]))
            if by_likelihood
            else n
            for (a, b), n in pairs.items()
        }
        if not gains:
            return
        a, b = min(gains, key=lambda pair: (-gains[pair], pair))
        yield a, b, a + b.removeprefix(mark)
        for symbols in words.values():
            for index in range(len(symbols)):
                if symbols[index : index + 2] == [a, b]:
                    symbols[index : index + 2] = [a + b.removeprefix(mark)]


@given(
    st.dictionaries(st.text("abc", min_size=1, max_size=7), st.integers(1, 9), min_size=1),
    st.booleans(),
)
def test_the_incremental_loop_equals_recounting(counts, is_wordpiece):
    arguments = counts, "##" * is_wordpiece, is_wordpiece
    assert list(merge_pairs(*arguments)) == list(recounting_merges(*arguments))


@pytest.mark.parametrize("algorithm", [*SUBWORDS, "words", "byte-bpe"])
def test_another_process_writes_the_same_bytes(trained, command, tmp_path, algorithm):
    options = "--algorithm", algorithm, "--size", SIZES.get(algorithm, 200)
    ran = command("vocab", "train", SAMPLE, "-o", tmp_path, *options)
    assert "Pieces per word" in ran.stdout and "Unknown rate" in ran.stdout
    files = [
        {path.name: path.read_bytes() for path in f.iterdir()}
        for f in (tmp_path, trained[algorithm])
    ]
    assert files[0] == files[1]


@pytest.mark.parametrize("algorithm", SUBWORDS)
def test_too_small_a_size_gives_the_least(tmp_path, algorithm):
    (tmp_path / "text").write_text(" ".join(chr(0x4E00 + n) for n in range(200)), "utf-8")
    least = 205 if algorithm in ("wordpiece", "bpe") else 206  # with the space mark
    with pytest.raises(jaxemb.JaxembError, match=f"least size is {least}"):
        jaxemb.train_vocabulary(tmp_path / "text", tmp_path / "v", algorithm=algorithm, size=50)
    assert (
        jaxemb.train_vocabulary(tmp_path / "text", tmp_path / "v", algorithm=algorithm, size=least)[
            "unknown_rate"
        ]
        == 0
    )


@pytest.mark.parametrize("algorithm", SUBWORDS)
@pytest.mark.parametrize(("strip_accents", "letter"), [(False, "й"), (True, "и")])
def test_case_and_accents_are_separate(tmp_path, algorithm, strip_accents, letter):
    (tmp_path / "text").write_text("й и Й", "utf-8")
    options = {
        "algorithm": algorithm,
        "size": 20,
        "lowercase": True,
        "strip_accents": strip_accents,
    }
    jaxemb.train_vocabulary(tmp_path / "text", tmp_path / "v", **options)
    assert "".join(jaxemb.tokenize("Й", tmp_path / "v")).lstrip("▁") == letter


@pytest.mark.parametrize("algorithm", ["unigram", "sentencepiece-bpe"])
def test_we_cut_as_sentencepiece_does(trained, algorithm):
    model = trained[algorithm] / "sentencepiece.model"
    texts = [*LINES, "  The ﬁeld,\tｔｈｅ  bank "]
    expected = sentencepiece.SentencePieceProcessor(str(model)).encode(texts, out_type=str)
    assert jaxemb.tokenize(texts, trained[algorithm]) == jaxemb.tokenize(texts, model) == expected
    assert "[SEP]" not in jaxemb.tokenize("a [SEP]", model)


@pytest.mark.parametrize("algorithm", ["unigram", "sentencepiece-bpe"])
def test_sampling(trained, algorithm):
    def draw(seed):
        return jaxemb.tokenize([LINES[0]] * 5, trained[algorithm], sample=0.2, seed=seed)

    assert draw(1) == draw(1) != draw(2)
    assert len(set(map(tuple, draw(1)))) == 5
    assert {"".join(pieces).replace("▁", " ").strip() for pieces in draw(1)} == {LINES[0]}


def test_n_best(trained, command):
    ran = command("tokenize", "-", "-m", trained["unigram"], "--nbest", 3, stdin="the river\n")
    cuts = [cut.split() for cut in ran.stdout.rstrip("\n").split("\t")]
    assert len(set(map(tuple, cuts))) == 3 and cuts[0] == jaxemb.tokenize(
        "the river", trained["unigram"]
    )
    with pytest.raises(jaxemb.JaxembError, match="need a sentencepiece model"):
        jaxemb.tokenize("the river", trained["bpe"], nbest=3)


def test_words(trained):
    assert jaxemb.tokenize("The zebra, <S>", trained["words"]) == [
        "The",
        "<UNK>",
        ",",
        *["<UNK>"] * 3,
    ]


@pytest.mark.parametrize("algorithm", [*SUBWORDS, "byte-bpe"])
def test_train_embed_and_export_with_each(trained, transformers, tmp_path, algorithm):
    settings = {
        "vocabulary.path": trained[algorithm],
        "objective.mask_unit": "word",
        "train.steps": 4,
    }
    assert len(losses(jaxemb.pretrain(tiny_config("bert"), tmp_path / "run", settings))) == 4
    model, text = jaxemb.load(tmp_path / "run"), "The ferrymen's zebra, again."
    assert model.embed(text).vectors.shape == (6, 32)
    model.save(tmp_path / "export", "huggingface")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    pieces = theirs.convert_ids_to_tokens(theirs(text)["input_ids"])
    assert pieces == ["[CLS]", *model.embed(text, unit="piece").words, "[SEP]"]


def test_transformers_cuts_with_the_bare_vocab_txt(trained, transformers, tmp_path):
    (tmp_path / "vocab.txt").write_bytes((trained["wordpiece"] / "vocab.txt").read_bytes())
    theirs = transformers.BertTokenizer.from_pretrained(tmp_path)
    assert jaxemb.tokenize(LINES, trained["wordpiece"]) == list(map(theirs.tokenize, LINES))


def test_modernberts_own_vocabulary_gives_any_text_back_whole(tmp_path):
    learned = prepare("modernbert-base", tmp_path / "learned", {"data.train": SAMPLE})
    text = "def ﬁ(x):\n\treturn  x² # ｔｈｅ e\u0301 é [SEP]\n    ภาษา 東京 🙂 "
    (tmp_path / "unseen.txt").write_text(text, "utf-8")
    given = {"data.train": tmp_path / "unseen.txt", "vocabulary.path": learned.folder}
    corpus = prepare("modernbert-base", tmp_path / "unseen", given)
    library = tokenizers.Tokenizer.from_file(str(learned.folder / "tokenizer.json"))
    assert library.decode((corpus.tokens(np.arange(corpus.size)) >> 3).tolist()) == text


def test_byte_bpe_needs_room_for_every_byte(tmp_path):
    with pytest.raises(jaxemb.JaxembError, match="least size is 261"):
        jaxemb.train_vocabulary(SAMPLE, tmp_path / "v", algorithm="byte-bpe", size=260)


def test_an_output_that_cannot_be_written_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.delattr("jaxemb.pretraining.corpus.vocabulary_training.train_vocabulary")
    if os.geteuid():
        (tmp_path / "locked").mkdir(mode=0o555)
    else:  # root can write into any folder, but not beneath a file
        (tmp_path / "locked").touch()
    with pytest.raises(jaxemb.JaxembError, match="locked"):
        jaxemb.train_vocabulary(SAMPLE, tmp_path / "locked/v")


def test_tokenize_shows_the_words_that_embed_reads(runs):
    model = jaxemb.load(runs("word2vec"))
    for named in (model, runs("word2vec")):
        assert jaxemb.tokenize("RIVER zzz", named) == ["river", "<UNK>"]
    np.testing.assert_array_equal(model.embed("RIVER").vectors, model.embed("river").vectors)
