"""Labelled files that could be misread: each is read back whole or refused, never changed."""

import csv
import io
import random
import types
import warnings

import numpy as np
import pytest

from jaxemb.errors import InputError
from jaxemb.formats.reading import ReadOptions, RecordOptions, texts_in
from jaxemb.tasks.data.datasets import preview
from jaxemb.tasks.data.example_reader import ExampleReader
from jaxemb.tasks.data.tag_reader import TagReader
from jaxemb.tasks.metrics.tag_schemes import are_span_tags, forbidden_transitions, to_iob2, to_spans


def make_reader(reader, labelled=True, labels=(), **options):
    spec = types.SimpleNamespace(
        columns=RecordOptions(), labels=labels, pairs=False, predicates=False, legacy_labels=False
    )
    return reader(spec, RecordOptions(**options), labelled)


@pytest.fixture
def read(tmp_path):
    def run(reader, name, content, **options):
        (tmp_path / name).write_text(content, "utf-8", newline="")
        examples = make_reader(reader, **options).read([str(tmp_path / name)])
        return [(example.text, example.label) for example in examples]

    return run


def as_table(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


TAGGED = [(("EU", "NA", '"', ","), ("B-ORG", "O", "O", "O")), (("Rain",), ("O",))]
WORDS = [[*zip(*sentence, strict=True)] for sentence in TAGGED]
NUMBERED = [(n, at, *row) for n, rows in enumerate(WORDS) for at, row in enumerate(rows, 1)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", as_table([("tokens", "tags"), *(map(list, pair) for pair in TAGGED)])),
        ("a.csv", as_table([("tokens", "tags"), *(map(np.array, pair) for pair in TAGGED)])),
        ("a.csv", as_table([("word", "tag"), *WORDS[0], ("", ""), *WORDS[1]])),
        ("a.tsv", as_table([("Token", "Label"), *WORDS[0], (), *WORDS[1]], delimiter="\t")),
        ("a.csv", as_table([("sentence_id", "n", "words", "labels"), *NUMBERED])),
        (
            "a.csv",
            "Sentence #,Word,POS,Tag\n"
            + as_table((f"Sentence: {n}" * (at == 1), w, "X", t) for n, at, w, t in NUMBERED),
        ),
        (
            "a.tsv",
            "\n".join(
                "#\tsource\t[2011-03-04]\n"
                + "".join(f"{n}\t{word}\t{tag}\tO\n" for n, (word, tag) in enumerate(rows, 1))
                for rows in WORDS
            ),
        ),
        (
            "a.txt",
            "\n".join(
                "# id 5f2c domain=en\n" + "".join(f"{word} _ _ {tag}\n" for word, tag in rows)
                for rows in WORDS
            ),
        ),
    ],
    ids=["pandas", "numpy", "empty row", "tabs", "ids", "kaggle", "germeval", "multiconer"],
)
def test_tagged_sentences_in_any_form(read, name, content):
    assert read(TagReader, name, content) == TAGGED


def test_words_that_nothing_parts_are_refused(read):
    with pytest.raises(InputError, match=r"line 2: .* nothing separates the sentences"):
        read(TagReader, "a.csv", "doc,word,tag\n1,Rain,O\n2,Snow,O\n")


def test_a_named_column_is_a_tables(read):
    found = read(TagReader, "a.txt", "doc\tbody\n1\tRain fell\n", labelled=False, column="body")
    assert found == [("Rain fell", None)]


def test_a_list_that_was_cut_short_is_refused(read):
    rows = [("tokens", "tags"), (np.array(["a"] * 2000), np.array(["O"] * 2000))]
    with pytest.raises(InputError, match=r"line 2: .* not a whole list"):
        read(TagReader, "a.csv", as_table(rows))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,body\n1,hello there\n2,text\n3,more words\n4,and more\n", "which of the columns"),
        ("n,body\n1,hello there\n2,text\n3,more words\n", "which of the columns"),
        ("It was a fine film.,rare\nbad,neg\nworse,neg\n", "line 1: .* a header, or an example"),
        ("text,pos\nfine,pos\nbad,neg\n", "line 1: .* a header, or an example"),
        ("About,Score\nReview,Stars\na,1\nb,2\nc,1\n", "a header, or an example"),
        *((f"text,label\na,x\nb,{cell}\n", "line 3: .* missing") for cell in ("NA", "#N/A", "NaN")),
    ],
)
def test_a_doubt_is_a_question(read, content, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match=message):
        read(ExampleReader, "a.csv", content)


def test_joined_files_and_a_listed_na(read):
    content = "text,label\na,EU\n\ufeffText,Label\nb,NA\n"
    assert read(ExampleReader, "a.csv", content, labels=("EU", "NA")) == [("a", "EU"), ("b", "NA")]


def test_text_that_is_nearly_a_tree(read):
    lines = ["(1 of 2) the river rose (again)", "(2 of 2)"]
    found = read(ExampleReader, "a.txt", "\n".join(lines), labelled=False)
    assert [text for text, _ in found] == lines


@pytest.mark.parametrize(
    ("tags", "spans", "iob2"),
    [
        ("B-X M-X E-X S-X O", [("X", 0, 3), ("X", 3, 4)], "B-X I-X I-X B-X O"),
        ("B I O B B", [("", 0, 2), ("", 3, 4), ("", 4, 5)], "B I O B B"),
        ("B M E S", [("", 0, 3), ("", 3, 4)], "B I I B"),
    ],
)
def test_bmes_and_bare_tags(tags, spans, iob2):
    assert are_span_tags(tags.split())
    assert (to_spans(tags.split()), to_iob2(tags.split())) == (spans, iob2.split())


def test_letters_that_are_no_spans():
    assert not any(map(are_span_tags, (["O", "S", "L", "E"], ["B", "M"], ["B", "I-X"])))
    assert forbidden_transitions(["O", "B", "I"])[:, 2].tolist() == [True, False, False, True]


def test_the_first_example_is_shown_as_it_was_read(tmp_path):
    (tmp_path / "a.csv").write_text("Text,mood\n \x1b[0mWarm,glad\nCold,sad\n")
    reader = make_reader(ExampleReader)
    example = next(reader.read([str(tmp_path / "a.csv")]))
    assert preview(example, reader.columns).splitlines() == [
        f"The first example, as read from {tmp_path}/a.csv, line 2:",
        r"  text (Text): ' \x1b[0mWarm'",
        "  label (mood): 'glad'",
    ]


# Cells that look like headers, comments, quotes and numbers.
WORDLIKE = [
    *("text", "label", "sentence", "id", "word", "tag", "tokens", "sep=;", "NA", "O", "B-X"),
    *("#", "#tag", "=", '"', '""', '"open', '5"', "'", ",", ";", "|", "[1]", "(1", "{"),
    *("0", "1", "2", "1.0", "007", "rain", "fell", "é"),
]
SEEDS = range(400)


def random_text(rng, breaks=(" ", " ", ", ", "\t", "\n")):
    words = rng.choices(WORDLIKE, k=rng.choice([1, 1, 2, 3]))
    return rng.choice(["", "", "", " "]) + rng.choice(breaks).join(words)


def share_read(cases):
    """Each case is a function that reads, and what it must give unless it refuses."""
    whole = []
    for seed, (read, expected) in zip(SEEDS, map(cases, map(random.Random, SEEDS)), strict=True):
        with warnings.catch_warnings(action="ignore"):
            try:
                found = read()
            except InputError:
                found = None
        assert found in (expected, None), f"Seed {seed}"
        whole.append(found == expected)
    return sum(whole) / len(whole)


def test_random_tables(read, tmp_path):
    def case(rng):
        labels = rng.sample(["text", "label", "premise", "0", "1", "glad", "#", "sad"], 2)
        rows = [(random_text(rng), rng.choice(labels)) for _ in range(rng.randint(2, 8))]
        header = rng.choice([("text", "label"), ("Text", "mood"), ("body", "label"), ("a", "b")])
        rows = [row for row in rows if [cell.strip() for cell in row] != [*map(str.lower, header)]]
        table = [header, *rows]
        if rng.random() < 0.5:
            table = [(number or "id", *row) for number, row in enumerate(table)]
        delimiter = rng.choice(",;\t")
        name = "a.tsv" if delimiter == "\t" else "a.csv"
        content = as_table(table, delimiter=delimiter, quoting=rng.choice([0, 0, csv.QUOTE_ALL]))
        if rng.random() < 0.5:
            return lambda: read(ExampleReader, name, content), rows
        (tmp_path / name).write_text(content, "utf-8", newline="")
        options = ReadOptions(column=rng.choice([None, header[0]]))
        return lambda: list(texts_in(str(tmp_path / name), options)), [text for text, _ in rows]

    assert share_read(case) > 0.6


def test_random_tables_whose_quotes_are_text(read):
    def case(rng):
        texts = [random_text(rng, breaks=" ") for _ in range(rng.randint(2, 8))]
        # An empty pair of quotes, or a doubled quote inside a pair, is how programs write cells.
        texts = [text for text in texts if not ('""' in text and text[0] == '"' == text[-1])]
        rows = [(text, rng.choice("xy")) for text in texts]
        content = "".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *rows])
        return lambda: read(ExampleReader, "a.tsv", content), rows

    assert share_read(case) > 0.8


def test_random_tagged_files(read):
    def case(rng):
        tags = rng.choice([("O", "O", "B-X", "I-X"), ("NN", "#", "CD", "SYM")])
        lengths = [rng.randint(1, 5) for _ in range(rng.randint(2, 5))]
        sentences = [(*rng.choices(WORDLIKE, k=n), "end") for n in lengths]
        tagged = [(words, tuple(rng.choices(tags, k=len(words)))) for words in sentences]
        rows = [[*zip(*sentence, strict=True)] for sentence in tagged]
        form = rng.choice(["conll", "conll", "lists", "empty rows", "ids"])
        if form == "conll":
            gap, middle = rng.choice(" \t"), rng.choice([[], ["_"], ["_", "_"]])
            comment = rng.choice(["", "", "# id 5f2c domain=en\n", "# text = a b\n", "# note\n"])
            content = "\n".join(
                comment + "".join(gap.join([word, *middle, tag]) + "\n" for word, tag in sentence)
                for sentence in rows
            )
            name = rng.choice(["a.conll", "a.txt", "a.tsv"])
            return lambda: read(TagReader, name, content), tagged
        table = {
            "lists": [("tokens", "tags"), *(map(list, pair) for pair in tagged)],
            "empty rows": [("word", "tag"), *(row for each in rows for row in [*each, ()])],
            "ids": [
                ("sentence", "word", "tag"),
                *((number, *row) for number, each in enumerate(rows) for row in each),
            ],
        }[form]
        return lambda: read(TagReader, "a.csv", as_table(table)), tagged

    assert share_read(case) > 0.85
