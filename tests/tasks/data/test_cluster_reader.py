"""Documents and their clusters, from CoNLL-2012 files, tables and plain text."""

import json

import pandas
import pytest

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import InputError
from jaxemb.formats.readers.conll import sentences
from jaxemb.formats.reading import RecordOptions, texts_in
from jaxemb.formats.sources import find_sources
from jaxemb.tasks.data.cluster_reader import ClusterReader

CONLL = """\
#begin document (tales/mill); part 002
tales/mill 2 0 Anna NNP * (7|(3)
tales/mill 2 1 's POS * -
tales/mill 2 2 boat NN * 7)
tales/mill 2 3 sank VBD * -
tales/mill 2 4 /. . * -

tales/mill 2 0 She PRP * (3)
tales/mill 2 1 left VBD * -
tales/mill 2 2 it PRP * (7)

#end document
"""
SENTENCES = [["Anna", "'s", "boat", "sank", "."], ["She", "left", "it"]]
WORDS = tuple(word for sentence in SENTENCES for word in sentence)
CLUSTERS = (((0, 2), (7, 7)), ((0, 0), (5, 5)))
ROW = {"sentences": SENTENCES, "clusters": json.loads(json.dumps(CLUSTERS))}


@pytest.fixture
def read(tmp_path):
    def examples(text, name="a.conll", labelled=True, **options):
        (tmp_path / name).write_text(text, newline="")
        reader = ClusterReader(TaskSpec(length=8), RecordOptions(**options), labelled)
        return list(reader.read(find_sources([tmp_path])))

    return examples


def only_columns(*numbers):
    lines = [(line, line.split()) for line in CONLL.splitlines()]
    return "\n".join(" ".join(c[n] for n in numbers) if len(c) == 7 else s for s, c in lines)


@pytest.mark.parametrize(
    ("text", "name", "options"),
    [
        (CONLL, "a.v4_gold_conll", {}),
        (CONLL.replace("\n", "\r\n").replace("|", ""), "a.txt", {}),
        (
            CONLL.replace(" * -", " speaker1 ")
            .replace(" ", "\t")
            .replace("n\td", "n d")
            .replace("d\td", "d d"),
            "a.conll",
            {},
        ),
        (CONLL.replace("\n\ntales", "\n\n# A comment\ntales"), "a.conll", {}),
        (only_columns(3, 6), "a.conll", {}),
        (only_columns(6, 3, 4), "a.conll", {"column": "2", "label_column": "1"}),
        (json.dumps(ROW), "a.jsonl", {}),
        (json.dumps(ROW | {"sentences": WORDS}), "a.jsonl", {}),
        (json.dumps(ROW | {"sentences": " ".join(WORDS)}), "a.jsonl", {"pretokenized": True}),
        (pandas.DataFrame([ROW]).to_csv(), "a.csv", {}),
    ],
    ids=[
        "ontonotes",
        "windows",
        "litbank",
        "comment",
        "two-columns",
        "chosen",
        "json",
        "words",
        "spaces",
        "pandas",
    ],
)
def test_one_document_in_each_form(read, text, name, options):
    (example,) = read(text, name, **options)
    assert (example.text, example.label, example.sentence_ends) == (WORDS, CLUSTERS, (5, 8))


def test_a_folder_gives_every_part_of_every_file(read):
    read(CONLL + CONLL.replace("002", "003"), "a.conll")
    found = read(CONLL.replace("(tales/mill)", "(b)"), "b.conll")
    assert [example.id for example in found] == ["tales/mill_2", "tales/mill_3", "b_2"]
    assert found[0].source == found[1].source != found[2].source  # so a holdout keeps them together
    assert found[1].where.endswith("a.conll, line 13")


def test_mentions_of_one_entity_nest(read):
    (example,) = read("#begin document\nthe (1\nman (1)\nhimself 1)\n#end document")
    assert example.label == (((0, 2), (1, 1)),)


def test_a_repeated_span_stays_in_its_first_entity(read):
    with pytest.warns(match=r"1 mention\(s\) repeat a span"):
        (example,) = read(CONLL.replace("* (7)", "* (7)|(3)"))
    assert example.label == CLUSTERS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONLL.replace("* 7)", "* -"), r"line 2: '\(7' opens a mention that is never closed"),
        (CONLL.replace("(7|", ""), r"line 4: '7\)' closes a mention that is not open"),
        (CONLL.replace("* (3)", "* -3"), "line 8: expected mentions such as .* found '-3'"),
        (CONLL.replace("* (3)", "* (3]"), "line 8: expected mentions"),
        (CONLL.replace("#end document", ""), "line 1: the document .* has no '#end document'"),
        (CONLL.replace("#end document\n", CONLL), "line 12: a document begins inside"),
        (CONLL.partition("\n")[2], "line 1: this line is in no document"),
        (CONLL.replace(" left VBD * -", ""), "line 9: there is no column 4"),
        (only_columns(3, 4, 6), "line 2: these are not CoNLL-2012's columns"),
    ],
    ids=[
        "unclosed",
        "unopened",
        "negative",
        "bracket",
        "no-end",
        "no-first-end",
        "no-begin",
        "short",
        "columns",
    ],
)
def test_a_fault_in_a_conll_file_is_refused_with_its_line(read, text, message):
    with pytest.raises(InputError, match=rf"a\.conll, {message}"):
        read(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clusters": [[[7, 8]]]}, "from 0 to 7. The last word is included"),
        ({"clusters": [[[2, 1]]]}, "is not a mention's"),
        ({"clusters": [[0, 1]]}, "0 is not a mention's"),
        ({"clusters": None}, "expected a list of clusters"),
        ({"sentences": "Anna left"}, "clusters count words, and the text is one string"),
    ],
)
def test_a_fault_in_a_row_is_refused_with_its_line(read, change, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read(f"{json.dumps(ROW)}\n{json.dumps(ROW | change)}", "a.jsonl")


@pytest.mark.parametrize(
    ("text", "name"), [("Anna left.", "a.txt"), ("text,label\nAnna left.,news\n", "a.csv")]
)
def test_a_file_of_another_task_is_told_what_is_needed(read, text, name):
    with pytest.raises(InputError, match="CoNLL-2012 files, or rows of sentences"):
        read(text, name)


def test_a_plain_file_is_one_document_unless_it_is_read_by_lines(read):
    text = "The mill\n\nAnna's boat\nsank. She left."
    (example,) = read(text.replace("\n", "\r\n"), "a.txt", labelled=False)
    assert (example.text, example.sentence_ends) == (text, (2, 7, 10))
    assert example.id.endswith("a.txt")
    by_line = read(text, "a.txt", labelled=False, format="text:lines")
    assert [example.text for example in by_line] == text.split("\n")


@pytest.mark.parametrize(("text", "name"), [(CONLL, "a.conll"), ("a,b,c,d,e", "a.txt")])
def test_a_document_past_the_limit_is_refused(read, monkeypatch, text, name):
    monkeypatch.setattr(sentences, "MAX_DOCUMENT_WORDS", 7)
    with pytest.raises(InputError, match="passes the limit of 7 words"):
        read(text, name, labelled=False)


def test_other_jobs_read_its_sentences(tmp_path):
    (tmp_path / "a").write_text(CONLL)
    assert list(texts_in(str(tmp_path / "a"), RecordOptions(format="conll2012"))) == SENTENCES


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("extra", [{"subtoken_map": [0, 0, 0, 1, 1]}, {}])
def test_spanberts_pieces_are_not_words(read, labelled, extra):
    row = {"sentences": [["[CLS]", "Par", "##is", "slept", "[SEP]"]], "clusters": [[[1, 2]]]}
    with pytest.raises(InputError, match=r"line 1: this is SpanBERT's layout.*CoNLL-2012"):
        read(json.dumps(row | extra), "a.jsonl", labelled)
