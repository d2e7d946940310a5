from pathlib import Path

import numpy as np
import pytest

from jaxemb.data import prepare, streams
from jaxemb.data.corpus import Chunk, Corpus, CorpusWriter
from jaxemb.data.prepare import CorpusOptions, count_strings, count_words, prepare_corpus
from jaxemb.data.sampling import Rows
from jaxemb.errors import InputError
from jaxemb.text.vocabulary import WordVocabulary
from jaxemb.text.words import split_sentences, split_words
from tests.tiny import SAMPLE

SENTENCES = [
    split_words(s) for line in Path(SAMPLE).read_text().splitlines() for s in split_sentences(line)
]


def words_corpus(folder):
    vocabulary = WordVocabulary.most_frequent(
        count_words(count_strings([SAMPLE], CorpusOptions()), False), 50
    )
    return prepare_corpus([SAMPLE], CorpusOptions(), vocabulary, folder)


def test_shards_read_as_one_stream(numbered, tmp_path):
    everything = numbered.tokens(np.arange(numbered.size))
    writer = CorpusWriter(tmp_path, numbered.vocabulary, shard_tokens=100)
    for part in np.array_split(everything, 7):
        writer.add(Chunk(part, []))
    writer.finish({})
    sharded, positions = (
        Corpus(tmp_path),
        np.random.default_rng(0).integers(numbered.size, size=(9, 9)),
    )
    np.testing.assert_array_equal(sharded.tokens(positions), everything[positions])
    np.testing.assert_array_equal(sharded.documents, numbered.documents)

    (tmp_path / "tokens-00003.bin").write_bytes(b"short")
    with pytest.raises(InputError, match=r"tokens-00003\.bin is missing or has the wrong size"):
        Corpus(tmp_path)


def test_workers_keep_every_word_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_CHUNK_CHARACTERS", 400)
    corpus = words_corpus(tmp_path / "corpus")
    spelled = corpus.spellings[corpus.tokens(np.arange(corpus.size)) >> 3]
    assert [word.decode() for word in spelled] == [word for words in SENTENCES for word in words]
    assert np.diff(corpus.sentences).tolist() == list(map(len, SENTENCES))
    assert len(corpus.documents) - 1 == 7


def unspell(ids):
    letters = ids[1 : list(ids).index(260)]
    return {257: "<S>", 258: "</S>"}.get(letters[0]) or bytes(list(letters - 1)).decode()


@pytest.mark.parametrize("training", [True, False])
def test_an_epoch_reads_each_sentence_once_in_each_direction(tmp_path, monkeypatch, training):
    monkeypatch.setattr(streams, "_BLOCK_SENTENCES", 16)
    corpus, lanes = words_corpus(tmp_path / "corpus"), 3
    source, steps = streams.SentenceStreams(corpus, 50), corpus.size + len(SENTENCES)
    count = source.count_batches(lanes, 7)
    batches = [
        source.batch(Rows((0,), step, lanes, range(lanes), training), 7) for step in range(count)
    ]
    assert training or sum(batch["weights"].sum() for batch in batches) == 2 * steps

    def stream(name, direction):
        by_lane = np.concatenate([batch[name][:, direction] for batch in batches], axis=1)
        return np.concatenate(by_lane[:, : -(-steps // lanes)])[:steps]

    for direction, (opening, closing) in enumerate([("<S>", "</S>"), ("</S>", "<S>")]):
        read = [unspell(ids) for ids in stream("characters", direction)]
        found = [
            part.split()[:: -1 if direction else 1] for part in " ".join(read).split(opening)[1:]
        ]
        assert sorted(found) == sorted(SENTENCES)
        assert (found[:: -1 if direction else 1] == SENTENCES) != training
        following = [closing if word == opening else word for word in [*read[1:], opening]]
        known = [word if word in corpus.vocabulary.words else "<UNK>" for word in following]
        assert [corpus.vocabulary.words[n] for n in stream("targets", direction)] == known
