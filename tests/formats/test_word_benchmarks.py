import gzip

import pandas
import pytest

from jaxemb import JaxembError
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.readers import word_benchmarks
from jaxemb.formats.readers.word_benchmarks import read_word_test, recognize
from jaxemb.formats.reading import RecordOptions

pytestmark = pytest.mark.filterwarnings("error::jaxemb.errors.JaxembWarning")

PAIRS = [("oak", "elm", 7.5), ("Rain", "nan", 0.25), ("w1", "sail", 9.0)]
TABLE = pandas.DataFrame(PAIRS, columns=["word1", "word2", "score"])


def rows(form):
    return "".join(f"{form.format(*pair, n=n)}\n" for n, pair in enumerate(PAIRS))


@pytest.fixture
def saved(tmp_path):
    def save(text, name="test.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / name)

    return save


def read(source, kind=None, **options):
    return read_word_test(source, RecordOptions(**options), kind)


SIMLEX = (
    "word1\tword2\tPOS\tSimLex999\tconc(w1)\tconc(w2)\tconcQ\tAssoc(USF)\tSimAssoc333\tSD(SimLex)\n"
)
FORMATS = {
    "comments": '# From "a, b, c\n# Word 1\tWord 2\tHuman (mean)\n' + rows("{}\t{}\t{}\n#"),
    "spaces": rows("  {}   {} \t{} "),
    "commas": "Word 1,Word 2,Human (mean)\n" + rows("{}, {}, {}"),
    "quotes": '"a","b","similarity"\r\n' + rows('"{}","{}","{}",,\r'),
    "decimal commas": rows("{};{};{}").replace(".", ","),
    "a title": "Ratings\n\nword1|word2|gold\n" + rows("{}|{}|{}"),
    "an index": ",word1,word2,gold\n" + rows("{n},{},{},{}"),
    "another order": "score,word2,word1\n" + rows("{2},{1},{0}"),
    "simlex": SIMLEX + rows("{}\t{}\tN\t{}\t2.5\t1.5\t2\t0.5\t1\t0.4"),
    "judges": "Word 1\tWord 2\tHuman (mean)\t1\t2\n" + rows("{}\t{}\t{}\t3\t4"),
    "joined": rows("word1,word2,sim\n{},{},{}"),
    "gzip": gzip.compress(rows("{}\t{}\t{}").encode("utf-16")),
}


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("name", ["test.txt", "test.csv"])
def test_pairs_as_people_have_them(saved, layout, name):
    source = saved(FORMATS[layout], name)
    assert read(source) == PAIRS
    assert recognize(source, RecordOptions()) == "word-similarity"


def test_pairs_in_tables(tmp_path):
    TABLE.to_parquet(tmp_path / "a.parquet")
    TABLE.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    TABLE.to_excel(tmp_path / "a.xlsx", index=False)
    for source in [*map(str, tmp_path.iterdir()), MemorySource(TABLE)]:
        assert read(source) == PAIRS
        assert recognize(source, RecordOptions()) == "word-similarity"


def test_a_phrase_is_one_word(saved):
    assert read(saved("New York\tcity\t7\noak\telm\t2\n"))[0] == ("New York", "city", 7)


def test_columns_in_doubt_are_asked_for(saved):
    source = saved(rows("t\t{}\t{}\t{}"))
    with pytest.raises(JaxembError, match=r"line 1: which two of 't', 'oak', 'elm', '7.5' are"):
        read(source)
    assert read(source, column="2", pair_column="3") == PAIRS
    source = saved("gold,left,right\n" + rows("{2},{0},{1}"))
    assert read(source, column="left", pair_column="right", label_column="gold") == PAIRS
    with pytest.raises(JaxembError, match="no column 'gild'"):
        read(source, column="left", pair_column="right", label_column="gild")


def test_a_rating_in_doubt_is_asked_for(saved):
    source = saved(rows("{}\t{}\t1\t{}"))
    with pytest.raises(JaxembError, match=r"line 1: which of .* is the rating"):
        read(source)
    assert read(source, label_column="4") == PAIRS
    source = saved("word1,word2,similarity,relatedness\n" + rows("{},{},1,{}"))
    with pytest.raises(JaxembError, match="'similarity' or 'relatedness'"):
        read(source)
    assert read(source, label_column="relatedness") == PAIRS


def test_a_first_row_with_no_rating_is_asked_about(saved):
    source = saved("ash yew gold\n" + rows("{} {} {}"))
    with pytest.raises(JaxembError, match="line 1: is 'ash', 'yew', 'gold' a header, or a pair"):
        read(source)
    assert read(source, label_column="gold") == PAIRS


@pytest.mark.parametrize("row", ["ash,yew", "ash,yew,nan", "ash,yew,6,5", ",yew,6", "a,b,1e999"])
def test_a_bad_pair_is_not_dropped(saved, row):
    with pytest.raises(JaxembError, match=r"test\.txt, line 4: expected words in columns 1 and 2"):
        read(saved(rows("{},{},{}") + row))


@pytest.mark.parametrize("gap", [" ", "\t", ",", "\xa0"])
def test_analogies(saved, gap):
    text = ": in town\na-b-c-d\n\n# note\n:gram1\n:)-:(-good-bad\n: in town\nE-F-G-H\n"
    source = saved(text.replace("-", gap))
    assert read(source) == {
        "in town": [tuple("abcd"), tuple("EFGH")],
        "gram1": [(":)", ":(", "good", "bad")],
    }
    assert recognize(source, RecordOptions()) == "analogies"
    with pytest.raises(JaxembError, match="line 9: expected an analogy of four words"):
        read(saved(f"{text}x-y-z".replace("-", gap)))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "The river rose again\nWe left at dawn\n",
        "A man sings.\tA man is singing.\t4.8\n",
        "text,author,stars\ngreat,ann,5\nbad,bo,1\n",
        "It rose by 3\nmore than it had the year before\nand fell again\n",
        "word " * 10_000,
    ],
    ids=lambda text: text[:12],
)
def test_corpora_and_examples_are_no_word_tests(saved, text):
    assert recognize(saved(text), RecordOptions()) is None


def test_limits(saved, monkeypatch):
    with pytest.raises(JaxembError, match="has no word pairs or analogies"):
        read(saved("# nothing\n"))
    monkeypatch.setattr(word_benchmarks, "MAX_ROWS", 2)
    with pytest.raises(JaxembError, match="line 3: past the limit of 2 "):
        read(saved(rows("{} {} {}")))
