import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import xopen
from hypothesis import given
from hypothesis import strategies as st

from jaxemb.errors import InputError
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS
from jaxemb.formats.reading import ReadOptions, read_corpus_lines, texts_in
from jaxemb.formats.sources import find_sources

LINES = ["A naïve café.", "", "one\u2028line\x0cstill\x85", "東京"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def run(name, content, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(texts_in(str(folder / name), ReadOptions(**options)))

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_text_in_any_form(read, encoding, end, pack):
    assert read("a.txt", pack(end.join(LINES).encode(encoding))) == LINES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: not valid UTF-8.*--encoding"),
        ("a.txt", b"\x7fELF\x02\x01\x01\0\0\0\0", "binary"),
        ("a.csv", b"PK\x03\x04\x14\0\0\0 a spreadsheet", "binary file.*--format xlsx"),
        ("a.txt", b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n", "line 2: not valid UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "zero byte.*--encoding utf-16-le"),
        ("a.txt", "a mark".encode("utf-32"), "zero byte.*--encoding"),
        ("a.txt", "cut".encode("utf-16")[:-1], "does not decode.*--encoding"),
        ("a.txt", gzip.compress(bz2.compress(b"twice"), mtime=0), "--encoding"),
        ("a.json", b'["a",\n"caf\xe9"]', "line 2: not valid UTF-8"),
        ("a.json", '["a", "b"', "item 3: not valid JSON.*cut short"),
        ("a.json", '["a", "b",]', "item 3: not valid JSON"),
        ("a.json", '["a"]\n["b"]\n', "more follows the array"),
        ("a.gz", gzip.compress(b"text\n" * 1000, mtime=0)[:-12], "cut short"),
        ("a.txt", b"a" * (MAX_LINE_CHARACTERS + 1), "line 1: longer than the limit"),
        ("a.csv", "id,body\n1,x\n", "which of the columns 'id', 'body'"),
        ("a.csv", "id,text\n1,x\n2,one, two\n", "line 3: 3 cell.*double quotes"),
        ("a.csv", 'id,text\n1,"open\n2,x\n', "line 2: the quotes"),
        ("a.csv", "text,text\n1,2\n", "2 columns are named"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": 4}\n', "line 1: expected a string"),
        ("a.conllu", "The\tDT\n", "--format conll"),
        ("a.parquet", "not parquet", "as Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_the_content_tells_the_compression(read, tmp_path):
    with xopen.xopen(tmp_path / "a.zst", "wb", threads=0) as file:
        file.write(b"text")
    assert read("a.bz2", (tmp_path / "a.zst").read_bytes()) == read("a.gz", "text") == ["text"]


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1", "cp437", "utf-16-be", "utf-32-le"])
def test_an_encoding_can_be_named_and_a_mark_outranks_it(read, encoding):
    for saved in (encoding, "utf-8-sig", "utf-16"):
        assert read("a.txt", "café".encode(saved), encoding=encoding) == ["café"]


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("hex", "not a text encoding"), ("nope", "not a text encoding"), ("utf-16", "utf-16-le")],
)
def test_an_encoding_that_will_not_do(read, encoding, message):
    with pytest.raises(InputError, match=message):
        read("a.txt", "text".encode("utf-16-le"), encoding=encoding)


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, b"\n2,c\n',
        "ID; Text \n1;a, b\n\n;\n2;c\n",
        "sep=|\nid|text\n1|a, b\n2|c\n",
        'Reviews, 2024\nExported today\n\n"id","text",\n"1","a, b",\n"2","c",\n',
        "text\ta\na, b\t1\nc\t2\n",
        'Text\n"a, b"\nc\n',
        "text\na, b\nc\n",
        'id, text\n1, "a, b"\n2, c\n',
    ],
)
def test_tables_as_people_save_them(read, content):
    assert read("a.CSV", content) == ["a, b", "c"]


def test_a_table_without_a_header_takes_a_number(read):
    assert read("a.tsv", "1\t\ta b\n0\t*\tc\n", column="3") == ["a b", "c"]


def test_quotes_in_a_data_sets_tsv_are_text(read):
    texts = ['"Yes," he said', '"open', '"whole"']
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == texts


@given(st.lists(st.text('ab ,;\t"\né').map(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_what_a_spreadsheet_writes_is_read_back(read, texts, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    # Between tabs, a quoted cell whose lines could each be a row is asked about.
    has_two_readings = delimiter == "\t" and any("\n" in text and "\t" in text for text in texts)
    format = "tsv:quoted" if has_two_readings else None
    assert read("a.csv", file.getvalue(), format=format) == texts


def test_json_lines_and_parquet(read):
    rows = [{"Body": "a b"}, {"Body": None}]
    assert read("a.jsonl", "\n\n".join(map(json.dumps, rows)), column="body") == ["a b", ""]
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"n": [1], "text": [["a b", "c"]]}), file)
    assert read("a.parquet", file.getvalue()) == [["a b", "c"]]


def test_conllu_has_syntactic_words(read):
    rows = ["# text = x", "1-2\tcan't\t_", "1\tca\t_", "2\tn't\t_", "2.1\tgone\t_", "3\t1 000\t_"]
    assert read("a.conllu", "\n".join([*rows, "", "", "1\t#\t_"])) == [
        ["ca", "n't", "1 000"],
        ["#"],
    ]


def test_conll_2003(read):
    content = "-DOCSTART- -X- O O\n\nEU NNP I-NP I-ORG\n# # O O\n\nNo DT O O\n"
    assert read("a.conll", content) == [["EU", "#"], ["No"]]


def test_folders_and_globs(tmp_path):
    for name in ("b.txt", "deep/a.txt", ".DS_Store", "[1].txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")

    def names(given):
        return [
            found.removeprefix(f"{tmp_path}/") for found in find_sources([f"{tmp_path}/{given}"])
        ]

    assert names("") == names("**/*.txt") == ["[1].txt", "b.txt", "deep/a.txt"]
    assert names("[1].txt") == ["[1].txt"]
    with pytest.raises(InputError, match=r"No such file.*Did you mean.*b\.txt"):
        names("bb.txt")


def test_links_are_followed_and_names_stay_as_given(tmp_path, monkeypatch):
    for folder in ("elsewhere", "[work]/texts"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "elsewhere/a.txt").write_text("x")
    monkeypatch.chdir(tmp_path / "[work]")
    Path("texts/linked").symlink_to(tmp_path / "elsewhere")
    assert find_sources(["texts", "texts/*/*.txt", "./texts/**"]) == 3 * ["texts/linked/a.txt"]

    Path("texts/broken").symlink_to("gone")
    with pytest.raises(InputError, match="Cannot read texts/broken"):
        list(texts_in(find_sources(["texts"])[0], ReadOptions()))


def test_rows_are_documents(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a\\n\\nb"}\n{"text": "c"}\n')
    lines = read_corpus_lines(str(tmp_path / "a.jsonl"), ReadOptions())
    assert list(lines) == ["a\n\nb", "", "c", "", ""]
