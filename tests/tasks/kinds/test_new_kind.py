"""A kind of task that jaxemb does not have, added with one class and one line of the registry."""

import json

import flax.linen as nn
import numpy as np
import pytest

import jaxemb
from jaxemb.tasks.data.columns import UsualColumns
from jaxemb.tasks.data.example_reader import ExampleReader
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.items import Item
from jaxemb.tasks.kinds import KINDS
from jaxemb.tasks.kinds.kind import Kind, choice_loss
from jaxemb.tasks.metrics.scores import Scores
from jaxemb.tasks.task_config import TaskConfig


class KeywordConfig(TaskConfig):
    shout: bool = False


class KeywordReader(ExampleReader):
    usual_columns = UsualColumns(texts=("line",), labels=("keyword",))
    pairs = False

    def label(self, value, record, texts):
        return texts[0].split().index(value)


class KeywordHead(nn.Module):
    @nn.compact
    def __call__(self, states, segment_ids, deterministic):
        return nn.Dense(1, name="pointer")(states)


class Keyword(Kind):
    """Points at one word of a text."""

    Config, Reader = KeywordConfig, KeywordReader
    metrics = ("hits",)

    def head(self, dropout, dtype):
        return KeywordHead()

    def gold(self, example):
        return example.text.split()[example.label]

    def items(self, example, tokens, with_targets):
        ids, _, words = tokens[example.text]
        targets = np.eye(len(words), dtype=np.float32)[:, [example.label]] if with_targets else None
        positions = len(self.template.before) + words[:, 0]
        return [Item([self.template.segment(ids)], positions, targets)]

    def loss(self, scores, batch, decoder):
        return choice_loss(scores, batch["targets"], batch["groups"])

    def decode(self, example, outputs, decoder):
        ((_, scores),) = outputs
        word = example.text.split()[scores.argmax()]
        return {"keyword": word.upper() if self.config.shout else word}

    def score(self, predictions, gold):
        said = [prediction["keyword"].lower() for prediction in predictions]
        return Scores({"hits": float(np.mean(np.equal(said, gold)))})


def _write(path, things):
    rows = []
    for thing in things:
        for word in ("warm", "cold"):
            for place in range(4):
                words = ["the", thing, "was"]
                words.insert(place, word)
                rows.append({"note": "unused", "line": " ".join(words), "keyword": word})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.slow
def test_a_new_kind_is_trained_saved_loaded_and_predicts(task_config, tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "keyword", Keyword)
    held_out = _write(tmp_path / "dev.jsonl", ["path"])
    train = _write(tmp_path / "train.jsonl", ["river", "mill", "boat", "bank", "water"])
    settings = {
        "task.kind": "keyword",
        "task.shout": True,
        "data.train": train,
        "data.eval": held_out,
    }
    rows = jaxemb.finetune(task_config("classification"), tmp_path / "run", settings)
    assert [row["eval_hits"] for row in rows if "eval_hits" in row][-1] == 1

    jaxemb.load(tmp_path / "run").save(tmp_path / "saved")
    model = jaxemb.load(tmp_path / "saved")
    assert jaxemb.predict("the cold path was", model) == {"keyword": "COLD"}
    assert jaxemb.evaluate(held_out, model) == {"examples": 8, "hits": 1}
    with pytest.raises(jaxemb.JaxembError, match="transformers has no place for this head"):
        model.save(tmp_path / "exported", "huggingface")
    monkeypatch.delitem(KINDS, "keyword")
    with pytest.raises(jaxemb.JaxembError, match="head is for keyword, which this version"):
        jaxemb.predict("the cold path was", model)


def test_a_setting_of_another_kind_is_refused_unless_it_is_unset():
    assert (
        FinetuneConfig.read("stsb", {"task.crf": False, "task.labels": []}).task.kind
        == "regression"
    )
    with pytest.raises(jaxemb.JaxembError, match=r"'task\.crf' does not apply"):
        FinetuneConfig.read("stsb", {"task.crf": True})
