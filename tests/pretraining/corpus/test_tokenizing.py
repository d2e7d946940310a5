import contextlib
import json
from pathlib import Path

import pytest
from xopen import xopen

import jaxemb
from jaxemb.devices.workers import Workers
from jaxemb.pretraining.corpus import raw_text, tokenizing
from jaxemb.pretraining.prepare import prepare
from jaxemb.storage.resumable import ShardFolder
from tests.tiny import SAMPLE, contents, tiny_config

PARAGRAPHS = [line for line in Path(SAMPLE).read_text().splitlines() if line]


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "raw").mkdir()
    for number, text in enumerate(PARAGRAPHS):
        with xopen(folder / f"{number:02}.jsonl.zst", "wt") as file:
            file.write(f"{json.dumps({'text': text})}\n" * 2)
    return folder


@pytest.fixture
def made(monkeypatch):
    """The lines of each shard that is tokenized."""
    parts = []
    for name in ("encode_documents", "encode_sentences"):
        encode = getattr(tokenizing, name)
        monkeypatch.setattr(tokenizing, name, lambda *a, f=encode: parts.append(a[0]) or f(*a))
    return parts


def run(kind, text, output, **more):
    return prepare(tiny_config(kind), output, {"data.train": text, **more})


def test_readers_of_one_file_make_the_same_bytes(kind, tmp_path, monkeypatch, made):
    monkeypatch.setattr(raw_text, "BATCH_CHARACTERS", 500)
    run(kind, SAMPLE, tmp_path / "one")
    count = len(made)
    monkeypatch.setattr(Workers, "count", 3)
    run(kind, SAMPLE, tmp_path / "three")
    assert count > 6 and len(made) == 2 * count
    assert contents(tmp_path / "one") == contents(tmp_path / "three")


def test_a_rerun_does_only_the_mended_shard(runs, shards, tmp_path, made):
    given = {"vocabulary.path": runs("bert")}
    made.clear()
    last, output = max(shards.iterdir()), tmp_path / "corpus"
    whole = last.read_bytes()
    with xopen(last, "at") as file:
        file.write('{"text": "cut sho')
    with pytest.raises(jaxemb.JaxembError, match=r"zst, line 3: not valid JSON.*skip_bad_rows"):
        run("bert", shards, output, **given)
    with pytest.raises(jaxemb.JaxembError, match="is not finished"):
        jaxemb.pretrain(tiny_config("bert"), tmp_path / "run", {"data.train": output})
    with pytest.raises(jaxemb.JaxembError, match="differs from this one in its split_sentences"):
        run("bert", shards, output, **given, **{"data.split_sentences": False})
    assert len(made) == len(PARAGRAPHS) - 1

    last.write_bytes(whole)
    run("bert", shards, output, **given)
    assert len(made) == len(PARAGRAPHS)
    run("bert", shards, tmp_path / "unbroken", **given)
    assert contents(output) == contents(tmp_path / "unbroken")
    with pytest.raises(jaxemb.JaxembError, match="already exists"):
        run("bert", shards, output, **given)


def test_a_rerun_keeps_the_vocabulary_that_it_learned(shards, tmp_path, monkeypatch, made):
    write = tokenizing.write_shard
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(tokenizing, "write_shard", lambda *all: 1 / (len(made) < 5) and write(*all))
        run("bert", shards, tmp_path / "corpus")
    monkeypatch.delattr("jaxemb.pretraining.run_vocabulary.train_vocabulary")
    max(shards.iterdir()).unlink()
    corpus = run("bert", shards, tmp_path / "corpus")
    assert len(made) == len(PARAGRAPHS) and len(corpus.documents) == 2 * (len(PARAGRAPHS) - 1)


@pytest.mark.parametrize(
    ("name", "content", "bad"),
    [
        ("a.jsonl", b'{"text": "a b"}\n{"te\n{"text": 1}\n{}\n\xff\n{"text": "c"}\n', 4),
        ("a.txt", b"a b\ncaf\xe9\n\0\nc\n", 2),
        ("a.csv", b"id,text\n1,a b\n2\n3,x,y\n4,c\n", 2),
    ],
)
def test_bad_rows_are_skipped_and_counted(tmp_path, name, content, bad):
    (tmp_path / name).write_bytes(content)
    with pytest.warns(jaxemb.JaxembWarning, match=rf"Skipped {bad} bad row.*{name}, line [23]"):
        corpus = run("elmo", tmp_path / name, tmp_path / "corpus", **{"data.skip_bad_rows": True})
    assert json.loads((tmp_path / "corpus/corpus.json").read_text())["skipped_rows"] == bad
    assert [corpus.vocabulary.words[n] for n in corpus.words(0, corpus.size)[0]] == ["a", "b", "c"]


def test_a_wrong_column_is_not_taken_for_bad_rows(shards, tmp_path):
    with pytest.raises(jaxemb.JaxembError, match="no column 'body'"):
        run("elmo", shards, tmp_path / "a", data={"skip_bad_rows": True, "column": "body"})


def test_a_vocabulary_from_a_seeded_sample(tmp_path):
    (text := tmp_path / "text").write_text("".join(f"w{number}\n" for number in range(1000)))
    sample = {"vocabulary": {"sample": 0.1, "size": 5000}}
    first, again, other = (
        run("elmo", text, tmp_path / name, seed=seed, **sample)
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert first.vocabulary.words == again.vocabulary.words != other.vocabulary.words
    assert 70 < len(first.vocabulary) < 130 and first.size == 1000


@pytest.mark.parametrize("algorithm", ["wordpiece", "bpe"])
@pytest.mark.parametrize("text", ["कुल कूल कल हैं है", "มี มือ มา ม", "かき がき かぎ"])
def test_marks_that_spell_words_are_kept_unless_told(tmp_path, algorithm, text):
    (tmp_path / "text").write_text(f"{text}\n" * 5, "utf-8")
    for strips in (None, True):
        folder = tmp_path / str(strips)
        options = {"algorithm": algorithm, "strip_accents": strips}
        jaxemb.train_vocabulary(tmp_path / "text", folder, **options)
        pieces = jaxemb.tokenize(text, folder)
        assert (pieces == text.split()) == (strips is None)


def test_a_vocabulary_learned_anew_is_not_mixed_with_the_old(shards, tmp_path, monkeypatch):
    first, second, *others = sorted(shards.iterdir())
    for path in others:
        path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(tokenizing, "write_description", lambda *_, **__: 1 / 0)
        for mended in (second, first):
            with pytest.raises(ZeroDivisionError):
                run("elmo", shards, tmp_path / "corpus")
            mended.write_text(json.dumps({"text": f"Mended shard {mended.name}"}))
    for name in ("corpus", "unbroken"):
        run("elmo", shards, tmp_path / name)
    assert contents(tmp_path / "corpus") == contents(tmp_path / "unbroken")


def test_a_worker_that_outlives_its_job_writes_nothing(tmp_path):
    stale, later = ShardFolder(tmp_path / "out"), ShardFolder(tmp_path / "out")
    worker = contextlib.ExitStack()
    with pytest.raises(KeyboardInterrupt), stale.opened({"job": 1}):
        (tmp_path / "out/part-0").write_text("done")
        worker.enter_context(stale.staged("part-1")).write_text("stale")
        raise KeyboardInterrupt
    with pytest.raises(jaxemb.JaxembError, match="has ended"):
        worker.close()
    with later.opened({"job": 2}), pytest.raises(jaxemb.JaxembError, match="has ended"):
        stale.write_receipt("1", {})
    with pytest.raises(jaxemb.JaxembError, match="has ended"):
        stale.write_receipt("1", {})
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["part-0"]


def test_a_prepared_corpus_is_not_read_as_text(tmp_path):
    run("elmo", SAMPLE, tmp_path / "all/one")
    with pytest.raises(jaxemb.JaxembError, match="all/one/ is a prepared corpus"):
        run("elmo", tmp_path / "all/*", tmp_path / "two")


def test_a_zero_in_a_json_text_leaves_the_vocabulary_readable(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a \0 b"}))
    corpus = run("elmo", tmp_path / "a.jsonl", tmp_path / "corpus")
    assert corpus.vocabulary.words[3:] == ["a", "b"] and corpus.size == 3
