"""Files that describe themselves, or whose cells could be taken for something else."""

import csv
import json
import tracemalloc
import zipfile

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from jaxemb.errors import InputError
from jaxemb.formats import decoding
from jaxemb.formats.readers import json as json_format
from jaxemb.formats.reading import ReadOptions, RecordOptions, read_records, texts_in
from jaxemb.formats.writers.prediction_files import prediction_writer

pytestmark = pytest.mark.filterwarnings("error::jaxemb.errors.JaxembWarning")


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_text(content, "utf-8")
        return tmp_path / name

    return save


def texts(path, **options):
    return list(texts_in(str(path), ReadOptions(**options)))


def examples(path, tags=False, predicates=False, **options):
    wanted = {"labelled": True, "tags": tags, "predicates": predicates}
    records = read_records(str(path), RecordOptions(**options), ["text", "label"], True, **wanted)
    return [tuple(record.fields.values()) for record in records]


def workbook_with(path, cell, is_computed):
    """Its second text is stored as this XML."""
    book = openpyxl.Workbook()
    book.calculation.fullCalcOnLoad = not is_computed
    for row in [("id", "text"), (1, "first"), (2, "=hello"), (3, "last")]:
        book.active.append(row)
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            before, found, after = part.partition('<c r="B3"')
            changed = f"{before}{found} {cell}</c>{after.partition('</c>')[2]}"
            archive.writestr(name, changed if found else part)
    return path


@pytest.mark.parametrize(
    ("cell", "is_computed"),
    [
        ("><f>hello</f><v/>", False),
        ("><f>hello</f><v>0</v>", False),
        ('t="e"><f>hello</f><v>#NAME?</v>', True),
    ],
    ids=["openpyxl", "xlsxwriter", "excel"],
)
def test_a_text_stored_as_a_formula_is_not_lost(tmp_path, cell, is_computed):
    path = workbook_with(tmp_path / "a.xlsx", cell, is_computed)
    with pytest.raises(InputError, match=r"row 3: '=hello' is stored as a formula"):
        texts(path)
    assert texts(path, column="id") == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('t="str"><f>B2</f><v>first</v>', "first"),
        ('t="str"><f>""</f><v></v>', ""),
        ("><f>A2-1</f><v>0</v>", "0"),
        ('t="inlineStr"><is><t>=hello</t></is>', "=hello"),
    ],
)
def test_a_saved_value_is_read(tmp_path, cell, text):
    assert texts(workbook_with(tmp_path / "a.xlsx", cell, True)) == ["first", text, "last"]


PLUS = "# global.columns = ID FORM HEAD UPOS\n1-2\tcan't\t_\t_\n1\tca\t0\tAUX\n2\tn't\t1\tPART\n"


@pytest.mark.parametrize("name", ["a.conllu", "a.conllup", "a.conll", "a.tsv", "a.txt"])
def test_conllu_plus_has_the_columns_that_it_declares(saved, name):
    joined = "\n# global.columns = NER FORM\nB-LOC\tRome\n"
    assert examples(saved(name, PLUS + joined), tags=True) == [
        (["ca", "n't"], ["AUX", "PART"]),
        (["Rome"], ["B-LOC"]),
    ]
    assert examples(saved(name, PLUS), tags=True, label_column="HEAD")[0][1] == ["0", "1"]


def test_conllu_takes_its_words_from_the_column_given(saved):
    path = saved("a.conllu", "1\tRivers\triver\tNOUN\n")
    assert [texts(path, column=name) for name in ("text", "lemma")] == [[["Rivers"]], [["river"]]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# global.columns = ID FORM HEAD NER\n1\ta\t0\tO\n", "--label-column.*form, head, ner"),
        (PLUS + "3\tgo\tVERB\n", "line 5: 3 cell.*declares 4"),
        ("Rome B-LOC rome\nfell O fall\n", "are the tags in column 2"),
        ("Rome B-LOC\nfell O\n\nNew York B-LOC\n", "line 4: 3 cells.*holds a space"),
        ("1 Rome\n2 fell\n", "no column 3"),
    ],
)
def test_columns_of_words_that_do_not_fit(saved, content, message):
    with pytest.raises(InputError, match=message):
        examples(saved("a.conll", content), tags=True)


def test_a_header_of_tagged_words_may_follow_comments(saved):
    path = saved("a.tsv", "# Source: us\nword\ttag\nRome\tB-LOC\n\nword\tlabel\n")
    assert examples(path, tags=True) == [(["Rome"], ["B-LOC"]), (["word"], ["label"])]


def test_a_role_that_is_never_closed(saved):
    path = saved("a.conll", "d 0 0 Go (V*)\nd 0 1 home (ARG4*\nd 0 2 now *\n")
    with pytest.raises(InputError, match=r"'\(ARG4\*' in column 5 never closes"):
        examples(path, tags=True, predicates=True)


@pytest.mark.parametrize("text", ["To be", "To be, or not"])
def test_a_cell_in_quotes_from_end_to_end_is_asked_about(saved, text):
    path = saved("a.tsv", f'text\tlabel\nplain\t0\n"{text}"\t1\n')
    with pytest.raises(InputError, match=r"line 3: do the quotes.*tsv:quoted.*tsv:plain"):
        texts(path)
    assert texts(path, format="tsv:plain") == ["plain", f'"{text}"']
    assert texts(path, format="tsv:quoted") == ["plain", text]


@pytest.mark.parametrize(
    "content",
    [
        '"text"\t"n"\n"a, b"\t1\n"c"\tNA\n"d, e"\t3\n"f, g"\t4\n',
        'text\tn\n"a, b"\t1\nc\t2\n"d, e"\t3\n"f, g"\t4\n',
    ],
    ids=["r", "excel"],
)
def test_quotes_that_follow_a_rule_enclose_cells(saved, content):
    assert texts(saved("a.tsv", content)) == ["a, b", "c", "d, e", "f, g"]


BELOW = "\nA fine film.,pos\nDull.,neg\nWorse.,neg\n"


@pytest.mark.parametrize("first", ["text,rare", "good film,rare", "review,rare"])
def test_a_first_row_with_a_rare_label_is_asked_about(saved, first):
    path = saved("a.csv", first + BELOW)
    with pytest.raises(InputError, match=r"line 1: .* a header, or an example"):
        examples(path)
    assert examples(path, column="1")[0] == tuple(first.split(","))
    assert len(examples(path, label_column="rare")) == 3


@pytest.mark.parametrize(
    "first", ["text,sentiment", "Tweet,Category", "text,is_fine", "text,airline_sentiment"]
)
def test_common_names_make_a_header(saved, first):
    assert len(examples(saved("a.csv", first + BELOW))) == 3


def test_a_name_over_truth_values_is_a_header(saved):
    assert len(examples(saved("a.csv", "text,spam\nBuy now.,True\nHello.,False\n"))) == 2


def test_predictions_stay_text_and_come_back_whole(saved, tmp_path):
    given = ["+1", "=A1", " @you", "- so", "'+1", "''=", "-1", "'-1", "'tis"]
    rows = [{"text": text, "label": "+", "score": 0.5, "scores": {"+": 0.5}} for text in given]
    prediction_writer(str(tmp_path / "out.csv"))(rows)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        cells = [row["text"] for row in csv.DictReader(file)]
    assert [cell for cell in cells if not cell.startswith("'")] == ["-1"]
    assert [row[:2] for row in examples(tmp_path / "out.csv")] == [(text, "+") for text in given]
    assert texts(saved("mine.csv", "text,score\n'+1,3\n")) == ["'+1"]


def test_predictions_lose_no_column(tmp_path):
    with pytest.raises(InputError, match="Some inputs have 'id'"):
        prediction_writer(str(tmp_path / "out.csv"))([{"text": "a"}, {"id": "7", "text": "b"}])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_is_read_in_flat_memory(saved, monkeypatch, indent):
    monkeypatch.setattr(json_format, "MAX_LINE_CHARACTERS", 10_000)
    monkeypatch.setattr(decoding, "_BLOCK_CHARACTERS", 999)
    monkeypatch.setattr(decoding, "_SAMPLE_CHARACTERS", 999)
    rows = [{"text": f"{n} \ud83d é " * 40, "n": 10**30, "x": float("nan")} for n in range(3000)]
    path = saved("a.json", "\ufeff" + json.dumps(rows, indent=indent))
    tracemalloc.start()
    with decoding.TextFile(path, limit=10_000) as file:
        records = json_format.JSON.read(file, json_format.Request())
        same = [one.fields["text"] == row["text"] for one, row in zip(records, rows, strict=True)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(same)
    assert peak < path.stat().st_size / 4


@pytest.mark.parametrize("indent", [None, 1])
def test_a_dict_of_columns_is_not_one_text(saved, indent):
    columns = {"text": ["It rained.", "We left."]}
    with pytest.raises(InputError, match="a column of texts, or the words of one"):
        texts(saved("a.json", json.dumps(columns, indent=indent)))
    assert texts(saved("a.json", json.dumps([columns]))) == [columns["text"]]


TEXTS = ["A naïve café", "+1", "A naïve café"]
TABLE = pyarrow.table({"text": TEXTS, "label": [1, 0, 1]})


@pytest.mark.parametrize(
    ("table", "options"),
    [
        *((TABLE, {"compression": name}) for name in ("none", "gzip", "zstd")),
        (TABLE, {"row_group_size": 1}),
        (TABLE.select([1, 0]), {}),
        (TABLE.rename_columns(["Text ", "label"]), {}),
        (TABLE.append_column("image", [[b"\xff"] * 3]), {}),
        *(
            (TABLE.set_column(0, "text", pyarrow.array(TEXTS).cast(kind)), {})
            for kind in (pyarrow.binary(), pyarrow.large_string())
        ),
        (TABLE.set_column(0, "text", pyarrow.array(TEXTS).dictionary_encode()), {}),
    ],
)
def test_parquet_as_programs_save_it(tmp_path, table, options):
    pyarrow.parquet.write_table(table, tmp_path / "a.PARQUET", **options)
    assert texts(tmp_path / "a.PARQUET") == TEXTS


def test_parquet_columns(tmp_path):
    frame = pandas.DataFrame({"text": ["a", "b", "c"]}, index=[7, 2, 5])
    frame.to_parquet(tmp_path / "a.parquet")
    assert examples(tmp_path / "a.parquet") == [("a",), ("b",), ("c",)]
    twice = pyarrow.table([["a"], ["x"], ["y"]], ["text", "label", "label"])
    pyarrow.parquet.write_table(twice, tmp_path / "a.parquet")
    with pytest.raises(InputError, match="2 columns are named 'label'"):
        examples(tmp_path / "a.parquet")
