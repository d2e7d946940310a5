"""The order of labels, their type, and their weights."""

import json
from collections import Counter

import pandas as pd
import pytest

import jaxemb
from jaxemb.checkpoint.migrations import Legacy
from jaxemb.checkpoint.task_spec import label_values
from jaxemb.tasks.data.datasets import read_task_data
from jaxemb.tasks.finetune_config import FinetuneConfig

TEXTS = ["the mill was cold", "the boat was warm", "the path was clear"]


def read(data, preset="classification", **settings):
    return read_task_data(FinetuneConfig.read(preset, {"data.train": data} | settings))


def test_a_tensorflow_data_set_keeps_its_order_of_labels(need, tmp_path, monkeypatch):
    tfds, names = need("tensorflow_datasets"), ("not_equivalent", "equivalent")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class Paraphrases(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "text": tfds.features.Text(),
                "label": tfds.features.ClassLabel(names=names),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from ((n, {"text": text, "label": n % 2}) for n, text in enumerate(TEXTS))

    builder = Paraphrases(data_dir=tmp_path)
    download = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(file_format="array_record", download_config=download)
    for source in (builder.data_dir, f"tfds:{builder.data_dir}@train"):
        data = read(source, "mrpc")
        assert data.spec.labels == names
        assert "F1 is for equivalent" in data.summary
    assert read(builder.data_dir, **{"task.labels": names[::-1]}).spec.labels == names[::-1]


def test_a_hugging_face_data_set(need, classifier):
    datasets = need("datasets")
    features = {
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["sad", "glad"]),
    }
    table = datasets.Dataset.from_dict(
        {"text": TEXTS, "label": [0, 1, 0]}, datasets.Features(features)
    )
    assert read(table).spec.labels == ("sad", "glad")
    assert jaxemb.evaluate(table, classifier)["accuracy"] == 2 / 3
    assert [row["label"] for row in jaxemb.predict(table, classifier)] == ["sad", "glad", "glad"]


@pytest.mark.parametrize(
    "cells", [[10, 2, 2], [True, False, True], [0.5, 1.0, 1.0], ["1", "0", "1"]]
)
def test_labels_keep_the_type_that_a_table_has(tmp_path, cells):
    frame = pd.DataFrame({"text": TEXTS, "label": cells})
    for table in (frame, frame.to_dict("records")):
        data = read(table)
        values = label_values(data.spec.labels, data.spec.label_type)
        assert repr([values[example.label] for example in data.train]) == repr(cells)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    assert read(tmp_path / "a.jsonl").spec.label_type == "str"


def test_any_model_can_predict_integers(classifier):
    found = jaxemb.predict(TEXTS[:2], classifier, {"data.label_type": "int"})
    assert [row["label"] for row in found] == [1, 0]  # sad and glad, in the model's order
    assert label_values(("07", "-1"), "int") == {"07": 7, "-1": -1}
    with pytest.raises(jaxemb.JaxembError, match="cannot tell the labels 1, other apart"):
        label_values(("1", "other"), "int")


def test_choices_are_in_the_order_of_their_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("text,choice1,choice0,label\nit was,cold,warm,0\n")
    assert read(tmp_path / "a.csv", "swag").train[0].others == ("warm", "cold")


def labelled(cells, column="label"):
    return [{"text": f"the mill {number}", column: cell} for number, cell in enumerate(cells)]


def asked(starts):
    context = "Anna left the mill, and the clerk saw that Anna came back"
    answers = ([{"text": "Anna", "answer_start": start}] for start in starts)
    return [
        {"question": f"who {n}", "context": context, "answers": each}
        for n, each in enumerate(answers)
    ]


@pytest.mark.parametrize(
    ("preset", "rows", "stored_by_592403b"),
    [
        (
            "classification",
            labelled(["1.1", "1.10", "2.0", "Glad", "glad", "Vp", "VP", "2"]),
            "f5b4d72f70645ad9",
        ),
        ("regression", labelled(f"{n}000.0" for n in range(8)), "fe18ca5da5838a1c"),
        (
            "multilabel",
            labelled(["a#b", "a\nb", "a", "1.0", "b c", "A", "a", "b"], "labels"),
            "3bd6ccd7a6e11abd",
        ),
        ("squad", asked([41, 43, 43.0, 0, "x", 45, 43, 43]), "64362181cadc796b"),
    ],
)
def test_an_earlier_run_reads_the_examples_that_it_stored(
    tmp_path, preset, rows, stored_by_592403b
):
    (tmp_path / "a.json").write_text(json.dumps(rows))
    config = FinetuneConfig.read(preset, {"data.train": tmp_path / "a.json"})
    data = read_task_data(config.with_legacy(Legacy(run_format=2)))
    assert data.fingerprint().startswith(stored_by_592403b)
    assert (data.spec.target_scale, data.spec.longest_answer) == (1, None)


def test_a_run_shows_its_first_example(classifier):
    assert "line 1:\n  text (text): 'the " in (classifier / "run.log").read_text()


def weights_of(given, **settings):
    settings = {"task.class_weights": given, "task.labels": ["v1.0", 2], **settings}
    return FinetuneConfig.read("classification", settings).task.softmax_weights(Counter())


def test_a_label_with_a_weight_may_be_a_number_or_have_a_dot():
    assert weights_of({"v1.0": 3, 2: 0.5}).tolist() == [3, 0.5]


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ("balance", {}, "expected 'balanced', or weights"),
        ([1, 0], {}, "each from 1e-06"),
        ([1, 2, 3], {}, "has 3 weight.*2 labels"),
        ({"v1": 2}, {}, "task.class_weights: the label 'v1' is not one of"),
        ("balanced", {"task.kind": "tagging", "task.crf": True}, "CRF"),
        ("balanced", {"task.kind": "regression", "task.labels": []}, "does not apply"),
    ],
)
def test_bad_weights_are_refused(given, settings, message):
    with pytest.raises(jaxemb.JaxembError, match=message):
        weights_of(given, **settings)
