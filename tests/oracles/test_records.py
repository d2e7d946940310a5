"""Every family against what `record.py` got from the oracles. These tests need no PyTorch."""

import json

import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint.families import FAMILIES
from tests.oracles.folders import RECORDS, build

NAMES = sorted(path.stem for path in RECORDS.glob("*.json"))
SENTENCE_MODELS = [name for name in NAMES if name.startswith("sentences_")]


def read(name):
    return json.loads((RECORDS / f"{name}.json").read_text("utf-8"))


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=2e-5)


def test_every_family_has_a_record():
    assert set(FAMILIES) <= set(NAMES)


@pytest.mark.filterwarnings("ignore:.*no surprisal for their first:jaxemb.JaxembWarning")
@pytest.mark.parametrize("name", [name for name in NAMES if name not in SENTENCE_MODELS])
def test_against_transformers(name, tmp_path):
    record = read(name)
    model = jaxemb.load(build(record, tmp_path))
    for case in record["inputs"]:
        text, pair = [*case["texts"], None][:2]
        assert model.inputs(text, pair).arrays["piece_ids"][0].tolist() == case["ids"]
        for pooling, expected in case["layers"].items():
            result = model.embed(text, pairs=pair, layers="all", unit="sentence", pooling=pooling)
            close(result.vectors[:, 0, ::8], expected)
    if "scored" in record:
        (row,) = jaxemb.score(record["scored"]["text"], model)
        close(row["bits"] * np.log(2), record["scored"]["nats"])
    if "masked" in record:
        rows = jaxemb.fill_mask(record["masked"]["text"], model, top=3)
        close([row["score"] for row in rows], record["masked"]["probabilities"])


@pytest.mark.filterwarnings("ignore:.*were cut to:jaxemb.JaxembWarning")
@pytest.mark.parametrize("name", SENTENCE_MODELS)
def test_against_sentence_transformers(name, tmp_path):
    record = read(name)
    model = jaxemb.load(build(record, tmp_path))
    for prompt, expected in record["vectors_by_prompt"].items():
        close(model.embed_sentences(record["sentences"], prompt=prompt), expected)
