import json

import pytest

import jaxemb
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.formats.reading import RecordOptions
from jaxemb.tasks.data.datasets import read_task_data
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.kinds import KINDS, Classification, Tagging

ROWS = [("Warm, and clear", "glad"), ('He said "no"', "sad"), ("Café", "glad"), ("Late", "sad")]
BODY = '"Warm, and clear",glad\n"He said ""no""",sad\nCafé,glad\nLate,sad\n'
SEMICOLONS = 'Warm, and clear;glad\n"He said ""no""";sad\nCafé;glad\nLate;sad\n'


def read(preset, path, **settings):
    return read_task_data(
        FinetuneConfig.read(preset, {"data.train": path, "data.holdout": 0} | settings)
    )


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.csv", "text,label\n" + BODY, "utf-8"),
        ("a.csv", "Review,Mood\n" + BODY, "utf-8-sig"),
        ("a.csv", BODY, "utf-8"),
        ("a.csv", "My reviews,\n,\nReview,Mood\n" + BODY + ",\n\n", "utf-8"),
        ("a.csv", ("Review;Mood\n" + SEMICOLONS).replace("\n", "\r\n"), "utf-8"),
        ("a.csv", "sep=;\n" + SEMICOLONS.replace("\n", ";;\n"), "utf-8"),
        ("a.txt", "Review\tMood\n" + SEMICOLONS.replace(";", "\t"), "utf-16"),
        ("a.tsv", "mood\treview\n" + "".join(f"{b}\t{a}\n" for a, b in ROWS), "utf-8"),
        ("a.jsonl", "".join(json.dumps({"r": a, "m": b}) + "\n" for a, b in ROWS), "utf-8"),
        ("a.json", json.dumps([{"text": a, "label": b} for a, b in ROWS], indent=1), "utf-8"),
    ],
)
def test_two_columns_in_any_form(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    data = read("classification", tmp_path / name)
    assert [(example.text, example.label) for example in data.train] == ROWS
    again = Classification.Reader(data.spec, RecordOptions(), False).read([str(tmp_path / name)])
    assert [example.text for example in again] == [text for text, _ in ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,x\nb,\n", "line 3: the label is missing"),
        ("text,label\na,x\nb, c,y\n", "line 3: 3 cell"),
        ("who,review,mood\n1,a,x\n2,b,y\n", "which of the columns 'who', 'review', 'mood'"),
        ("id,text\n1,a\n2,b\n", "holds the label"),
        ("id,label\n1,x\n2,y\n", "holds the text"),
        ("text,label\na,x\nb,x\n", "Every example has the label 'x'"),
        ("text,label\n", "holds no examples"),
    ],
)
def test_bad_rows_are_named(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(jaxemb.JaxembError, match=message):
        read("classification", tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("preset", "file", "count", "labels", "texts"),
    [
        ("sst2", "glue/SST-2/dev.tsv", 872, 2, 1),
        ("cola", "glue/CoLA/dev.tsv", 1043, 2, 1),
        ("mrpc", "glue/MRPC/train.tsv.gz", 3668, 2, 2),
        ("stsb", "glue/STS-B/train.tsv.gz", 5749, 0, 2),
        ("rte", "glue/RTE/train.tsv.gz", 2490, 2, 2),
        ("qnli", "glue/QNLI/dev.tsv.gz", 5463, 2, 2),
        ("mnli", "glue/MNLI/dev_matched.jsonl.gz", 9815, 3, 2),
        ("snli", "snli/dev.tsv.gz", 9842, 3, 2),
        ("snli", "snli/snli_1.0_dev.head.txt", 10, 3, 2),
        ("snli", "snli/snli_1.0_dev.head.jsonl", 10, 3, 2),
        ("sst5", "sst5/dev.txt.gz", 1101, 5, 1),
        ("swag", "swag/sample.csv", 11, 0, 5),
        ("ner", "conll2003/eng.testa.gz", 3250, 9, 1),
        ("pos", "ud_ewt/en_ewt-ud-dev.conllu.gz", 2001, 17, 1),
        ("srl", "up_ewt/en_ewt-up-dev.conllu.gz", 4977, None, 1),
        ("squad", "squad/dev-v1.1.json.gz", 10_570, 0, 2),
        ("squad", "squad/dev-v2.0.rebuilt.json.gz", 11_873, 0, 2),
    ],
)
def test_the_original_files(test_data, preset, file, count, labels, texts):
    data = read(preset, test_data / "data" / file)
    assert (len(data.train), 1 + len(data.train[0].others)) == (count, texts)
    assert labels in (None, len(data.spec.labels))
    assert data.spec.no_answer == ("v2.0" in file)


def test_a_broken_row_of_qqp_is_named(test_data):
    with pytest.raises(jaxemb.JaxembError, match=r"line 1: 5 cell\(s\), but expected 6"):
        read("qqp", test_data / "data/glue/QQP/train_sample.tsv.gz")


def test_articles_stay_on_one_side(test_data):
    data = read("squad", test_data / "data/squad/dev-v1.1.json.gz", **{"data.holdout": 0.25})
    train, held_out = ({e.source for e in side} for side in (data.train, data.held_out))
    assert (len(train), len(held_out), train & held_out) == (36, 12, set())


def test_roles_in_brackets(tmp_path):
    rows = ["She (ARG0*) (ARG0*)", "tried (V*) *", "to (ARG1* *", "swim *) (V*)"]
    lines = (f"doc 0 {n} {row.replace(' ', ' TAG (NP*) - - ', 1)}" for n, row in enumerate(rows))
    (tmp_path / "a.gold_conll").write_text("\n".join(lines))
    assert [(e.predicate, e.label) for e in read("srl", tmp_path / "a.gold_conll").train] == [
        (1, ("B-ARG0", "O", "B-ARG1", "I-ARG1")),
        (3, ("B-ARG0", "O", "O", "O")),
    ]


def test_unlabelled_rows_are_counted(tmp_path):
    (tmp_path / "a.tsv").write_text("premise\thypothesis\tlabel\na\tb\t-\nc\td\tneutral\n")
    with pytest.warns(jaxemb.JaxembWarning, match=r"1 row\(s\) are marked"):
        assert len(read("snli", tmp_path / "a.tsv").train) == 1


def test_a_real_tfds_data_set(need, tmp_path, monkeypatch):
    tfds = need("tensorflow_datasets")

    class Tagged(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            tag, sequence = tfds.features.ClassLabel(names=["O", "B-PER"]), tfds.features.Sequence
            features = {"tokens": sequence(tfds.features.Text()), "ner": sequence(tag)}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"tokens": ["Zoë", "ran"], "ner": ["B-PER", "O"]}

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    reader = Tagging.Reader(TaskSpec(kind="tagging", length=8), RecordOptions(), True)
    assert [(e.text, e.label) for e in reader.read(["tfds:tagged"])] == [
        (("Zoë", "ran"), ("B-PER", "O"))
    ]


@pytest.mark.parametrize("first", [1, 14])
def test_a_label_that_is_a_usual_name_is_no_header(tmp_path, first):
    labels = ["claim"] * first + ["premise", "claim"] * 4
    rows = "".join(f"segment number {n},{label}\n" for n, label in enumerate(labels))
    (tmp_path / "a.csv").write_text("segment,role\n" + rows)
    assert [e.label for e in read("classification", tmp_path / "a.csv").train] == labels


@pytest.mark.parametrize(
    "content", ["words\ttags\nJohn runs\tB-PER O\n", "Word\tTag\nJohn\tB-PER\nruns\tO\n"]
)
def test_tags_in_a_tsv_file(tmp_path, content):
    (tmp_path / "a.tsv").write_text(content)
    (example,) = read("ner", tmp_path / "a.tsv").train
    assert (example.text, example.label) == (("John", "runs"), ("B-PER", "O"))


def test_a_stray_tag_is_named(tmp_path):
    (tmp_path / "a.conll").write_text("Old B-PER\nTom I-PER\nran 0\noff O\n")
    with pytest.raises(jaxemb.JaxembError, match="line 3: the other tags mark spans"):
        read("ner", tmp_path / "a.conll")


def test_given_labels_keep_their_numbers(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"tokens": ["Tom", "ran"], "ner_tags": [1, 0]}\n')
    labels = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
    assert read("ner", tmp_path / "a.jsonl", **{"task.labels": labels}).spec.labels == labels


@pytest.mark.parametrize(("start", "expected"), [("", 8), ("19", 19)])
def test_an_answer_is_found_at_its_start_or_as_a_whole_word(tmp_path, start, expected):
    rows = f"question,context,answer,answer_start\nHow many,In 1925 5 cats and 5 dogs,5,{start}\n"
    (tmp_path / "a.csv").write_text(rows)
    assert read("squad", tmp_path / "a.csv").train[0].label == (("5", expected),)


def test_one_label_in_several_encodings(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,label\na,café\nb,cafe\u0301\nc,ｃａｆé\nd,café\ne,tea\n", "utf-8")
    assert read("classification", path).spec.labels == ("café", "tea")


def test_an_empty_text_is_pointed_out(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(f"text,label\n{BODY} ,sad\n", "utf-8")
    with pytest.warns(jaxemb.JaxembWarning, match=r"empty text.*line 6"):
        assert len(read("classification", path).train) == 5


@pytest.mark.parametrize(("begin", "middle", "end"), [("B-X", "M-X", "E-X"), ("B", "I", "I")])
def test_bmes_and_bare_tags_are_scored_by_span(tmp_path, begin, middle, end):
    tags = [begin, middle, end, "O", begin, end]
    (tmp_path / "a.conll").write_text("".join(f"word {tag}\n" for tag in tags))
    data = read("ner", tmp_path / "a.conll")
    kind = Tagging(data.spec, template=None)
    gold = kind.gold(data.train[0])
    said = {"words": ["word"] * len(gold), "tags": [*gold[:-1], "O"]}
    assert kind.score([said], [gold]).overall["f1"] == 0.5


@pytest.mark.filterwarnings("error::jaxemb.errors.JaxembWarning")
def test_parquet_names_its_classes(need, tmp_path):
    datasets, path = need("datasets"), tmp_path / "a.parquet"
    tags = datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER", "I-PER"]))
    rows = datasets.Dataset.from_dict({"tokens": [["Anna", "left"]], "ner_tags": [[1, 0]]})
    rows.cast_column("ner_tags", tags).to_parquet(path)
    data = read("ner", path)
    assert KINDS["tagging"](data.spec, None).gold(data.train[0]) == ["B-PER", "O"]

    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]})
    rows.cast_column("label", datasets.ClassLabel(names=["sad", "glad"])).to_parquet(path)
    data = read("classification", path)
    kind = Classification(data.spec, None)
    assert data.spec.labels[kind.gold(data.train[0])] == "glad"
    with pytest.raises(jaxemb.JaxembError, match="row 3: the label '-1'"):
        kind.gold(data.train[2])
