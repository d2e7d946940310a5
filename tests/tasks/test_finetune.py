import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxemb
from jaxemb.checkpoint import arrays
from jaxemb.cli import display
from jaxemb.config import override, preset_names
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.predict import predict_files
from tests.tiny import SAMPLE, assert_trees_close, losses, tiny_config


@pytest.mark.parametrize(
    ("kind", "backbone", "method", "task", "metric"),
    [
        ("multilabel", "bert", "full", {}, "f1"),
        ("tagging", "bert", "full", {"crf": True}, "f1"),
        ("question_answering", "bert", "full", {}, "exact_match"),
        ("multiple_choice", "elmo", "full", {}, "accuracy"),
        ("regression", "elmo", "features", {}, "pearson"),
        ("question_answering", None, "features", {}, "exact_match"),
    ],
)
@pytest.mark.slow
def test_each_task_is_learnt(task_config, examples, tmp_path, kind, backbone, method, task, metric):
    longer = {"train.steps": 240, "train.checkpoint_every": 120, "optimizer.learning_rate": 0.003}
    settings = longer if kind == "multilabel" else None  # which has two rules to learn
    rows = jaxemb.finetune(task_config(kind, backbone, method, **task), tmp_path, settings)
    scores = jaxemb.evaluate(examples(kind, held_out=True), tmp_path)
    assert scores[metric] > 0.9
    logged = [row[f"eval_{metric}"] for row in rows if f"eval_{metric}" in row]
    assert np.abs(np.subtract(logged, scores[metric])).min() < 1e-4
    if backbone == "elmo":
        assert sum(scores["layer_weights"]) == pytest.approx(1)
        assert np.ptp(scores["layer_weights"]) > 1e-3


@pytest.mark.parametrize("preset", preset_names("tasks"))
def test_presets_are_valid(preset):
    own_epochs = {"gpt1": 3, "ulmfit": 16, "coref": 20, "contrastive": 1, "mirror": 1, "wic": 1}
    assert FinetuneConfig.read(preset).train.epochs == own_epochs.get(preset, 3)
    if preset not in own_epochs:
        assert FinetuneConfig.read(preset, {"task.method": "features"}).train.epochs == 10


def test_a_saved_classifier_predicts_and_embeds(classifier, tmp_path):
    jaxemb.load(classifier).save(tmp_path / "saved")
    model = jaxemb.load(tmp_path / "saved")
    found = jaxemb.predict(["the mill was cold", "", ["the", "boat", "was", "warm"]], model)
    assert [found[0]["label"], found[2]["label"]] == ["sad", "glad"]
    assert jaxemb.predict("the mill was cold", model)["scores"] == pytest.approx(found[0]["scores"])
    assert model.embed("the mill").vectors.shape == (2, 32)
    with pytest.warns(jaxemb.JaxembWarning, match=r"1 example\(s\) were too long.* 54 token"):
        jaxemb.predict("the " * 100, model)


def test_a_model_of_the_first_release_exports_as_its_class(classifier, tmp_path):
    run = shutil.copytree(classifier, tmp_path / "run")
    stored = json.loads((run / "model.json").read_text())
    for later in ("hub_class", "hidden_bias", "norm_epsilon", "mean_pooling"):
        del stored["task"][later]
    (run / "model.json").write_text(json.dumps(stored))
    jaxemb.load(run).save(tmp_path / "export", "huggingface")
    settings = json.loads((tmp_path / "export/config.json").read_text())
    assert settings["architectures"] == ["BertForSequenceClassification"]


def test_tables_and_files_are_inputs(classifier, tmp_path):
    model, frame = jaxemb.load(classifier), pd.DataFrame({"body": ["it was cold", "it was warm"]})
    frame.assign(other="x").to_csv(tmp_path / "new.csv")
    for inputs in (frame.assign(text="x"), tmp_path / "new.csv"):
        found = jaxemb.predict(inputs, model, {"data.column": "body"})
        assert list(found[:2].to_pandas()["text"]) == list(frame["body"])


def test_load_opens_the_best_checkpoint(classifier, tmp_path):
    run = shutil.copytree(classifier, tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    params = jaxemb.load(classifier).stored.params
    folder = arrays.epath.Path(run / "checkpoints")
    checkpointer = arrays.Checkpointer(folder, keep=1, every=None, also=())
    for step, score in ((1, 0.5), (2, 0.9), (3, 0.7), (4, 0.6)):
        marked = override(params, {"heads.task.output.bias": np.full(2, step, np.float32)})
        checkpointer.save(step, {"params": marked}, -score)
    checkpointer.close()
    assert jaxemb.load(run).stored.params["heads"]["task"]["output"]["bias"][0] == 2


def test_resuming_is_exact_and_changes_are_refused(task_config, classifier, tmp_path):
    config = override(task_config("classification"), {"train.keep_checkpoints": 2})
    config["data"]["train"] = shutil.copy(config["data"]["train"], tmp_path)
    whole = losses(jaxemb.finetune(config, tmp_path / "run"))
    final = jaxemb.load(tmp_path / "run/checkpoints/80").stored.params
    shutil.rmtree(tmp_path / "run/checkpoints/80")
    assert losses(jaxemb.finetune(config, tmp_path / "run")) == whole
    assert_trees_close(jaxemb.load(tmp_path / "run/checkpoints/80").stored.params, final, 0)
    with pytest.raises(jaxemb.JaxembError, match=r"data\.length"):
        jaxemb.finetune(config, tmp_path / "run", {"data.length": 16})
    with (tmp_path / "classification.jsonl").open("a") as file:
        file.write('{"text": "more", "label": "sad"}\n')
    with pytest.raises(jaxemb.JaxembError, match="examples have changed"):
        jaxemb.finetune(config, tmp_path / "run")
    with pytest.raises(jaxemb.JaxembError, match="holds a run of `jaxemb finetune`"):
        jaxemb.pretrain(tiny_config("bert"), classifier)


@pytest.mark.slow
def test_sharding_and_accumulation_change_nothing(task_config, tmp_path, use_devices):
    config = override(task_config("tagging", crf=True), {"train.steps": 5, "train.batch_size": 40})
    alone = losses(jaxemb.finetune(config, tmp_path / "one"))
    use_devices(2)
    split = {"train.sharding": "fsdp", "train.accumulation": 2}
    assert losses(jaxemb.finetune(config, tmp_path / "two", split)) == pytest.approx(
        alone, abs=1e-4
    )


def _only_reads(open_memmap):
    def checked(file, mode, *rest, **more):
        assert mode == "r", "computed again"
        return open_memmap(file, mode, *rest, **more)

    return checked


def test_without_lstm_layers_a_tagger_sees_no_context(task_config, tmp_path):
    bilstm = {"num_layers": 0, "word_width": 8, "characters": False}
    rows = [{"words": [word, "bank"], "tags": ["O", word]} for word in ("river", "money")] * 8
    config = task_config("tagging", None, "features", bilstm=bilstm)
    found = jaxemb.finetune(config, tmp_path, {"data": {"train": rows, "eval": rows}})
    assert found[-1]["eval_accuracy"] == 0.75


@pytest.mark.slow
def test_features_are_computed_once_and_static_vectors_are_kept(
    task_config, examples, tmp_path, monkeypatch
):
    (tmp_path / "glove.txt").write_text("warm 1 0\ncold 0 1\nunseen 1 1\n")
    bilstm = {"width": 8, "layers": [-1, 0], "mix_above": True, "vectors": tmp_path / "glove.txt"}
    config = task_config("classification", "bert", "features", bilstm=bilstm)
    jaxemb.finetune(config, tmp_path / "first", {"train.steps": 2})
    with monkeypatch.context() as patch:
        patch.setattr(np.lib.format, "open_memmap", _only_reads(np.lib.format.open_memmap))
        jaxemb.finetune(config, tmp_path / "second", {"train.steps": 2, "seed": 1})
    (tmp_path / "glove.txt").unlink()
    model = jaxemb.load(tmp_path / "second")
    assert model.stored.task.static_words == ("warm", "cold", "unseen")
    assert_trees_close(model.params, jaxemb.load(config["init_from"]).params, 0)
    scores = jaxemb.evaluate(examples("classification", held_out=True), model)
    assert len(scores["layer_weights"]) == len(scores["layer_weights_above"]) == 2
    with pytest.raises(jaxemb.JaxembError, match="no place for a BiLSTM"):
        model.save(tmp_path / "out", "huggingface")


@pytest.mark.slow
def test_the_commands(classifier, examples, command, tmp_path):
    (tmp_path / "new.txt").write_text("=the mill was cold\n\nthe boat was warm\n")
    assert not command(
        "predict", tmp_path / "new.txt", "-m", classifier, "-o", tmp_path / "p.csv"
    ).stdout
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text("utf-8-sig").splitlines()))
    assert [row["text"] for row in rows] == ["'=the mill was cold", "", "the boat was warm"]
    assert rows[2]["label"] == "glad"
    held_out = Path(examples("classification", held_out=True))
    ran = command("evaluate", held_out, "-m", classifier, "--json")
    perfect = {"precision": 1, "recall": 1, "f1": 1, "support": held_out.read_text().count("glad")}
    assert json.loads(ran.stdout)["classes"]["glad"] == perfect


def test_the_confusion_matrix_is_scikit_learns(classifier, tmp_path, capsys):
    from sklearn.metrics import confusion_matrix

    texts = ["the mill was cold", "the day was warm", "a bright river", "a dull road"] * 2
    table = [{"text": text, "label": "glad" if n % 3 else "sad"} for n, text in enumerate(texts)]
    predicted = [row["label"] for row in jaxemb.predict(texts, classifier)]
    expected = confusion_matrix([row["label"] for row in table], predicted, labels=["glad", "sad"])
    found = jaxemb.evaluate(table, classifier)["confusion"]
    assert [list(found[label].values()) for label in ("glad", "sad")] == expected.tolist()
    assert expected[0, 1] != expected[1, 0]

    display.confusion(found)
    assert capsys.readouterr().out.split()[-3:] == ["sad", *map(str, expected[1])]
    display.confusion({f"label{n}": {"label0": n} for n in range(50)})
    assert capsys.readouterr().out.splitlines()[1].split() == ["label49", "label0", "49"]


def test_a_terminal_is_shown_a_short_row_for_each_input(classifier, tmp_path):
    (tmp_path / "new.txt").write_text("the mill was cold\n")
    (row,) = predict_files([str(tmp_path / "new.txt")], classifier, None, None, brief=True)
    assert list(row) == ["line", "text", "label", "score"]


def test_mistakes_are_named(classifier, runs, tmp_path):
    (tmp_path / "dev.csv").write_text("text,label\nfine,glad\nodd,mad\n")
    with pytest.raises(jaxemb.JaxembError, match=r"dev.csv, line 3: the label 'mad'"):
        jaxemb.evaluate(tmp_path / "dev.csv", classifier)
    with pytest.raises(jaxemb.JaxembError, match="has no head for a task"):
        jaxemb.predict("text", runs("bert"))
    with pytest.raises(jaxemb.JaxembError, match="The task squad is question_answering"):
        jaxemb.predict("text", classifier, task="squad")


def test_a_loaded_run_is_scored_with_its_settings(runs, models):
    assert jaxemb.evaluate(SAMPLE, models("bert")) == jaxemb.evaluate(SAMPLE, runs("bert"))
