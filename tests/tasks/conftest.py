import json
import zlib

import numpy as np
import pytest

import jaxemb

_GOOD, _BAD = ("warm", "bright", "clear"), ("cold", "brown", "late")
_THINGS = ("river", "mill", "bridge", "boat", "bank", "clerk", "water", "path")
_NAMES = ("Anna", "Old Tom", "Mara")


def _rows(kind, count):
    """Examples that a tiny model can learn in a few steps."""
    random = np.random.default_rng(0)
    for index in range(count):
        is_good, thing, name = index % 2, random.choice(_THINGS), random.choice(_NAMES)
        word, other = (
            str(random.choice(words)) for words in ((_GOOD, _BAD) if is_good else (_BAD, _GOOD))
        )
        text = f"the {thing} was {word}"
        if kind == "classification":
            yield {"text": text, "label": ("sad", "glad")[is_good]}
        elif kind == "multilabel":
            labels = ["glad"] * is_good + ["wet"] * (thing in ("river", "boat", "water"))
            yield {"text": text, "labels": labels}
        elif kind == "regression":
            yield {
                "sentence1": f"the {thing}",
                "sentence2": text,
                "score": is_good + index % 3 / 50,
            }
        elif kind == "multiple_choice":
            choices = [f"was {word}", f"was {other}"]
            yield {"text": f"the {thing}", "choices": choices, "label": 1 - is_good}
        elif kind == "tagging":
            words, at = ["the", str(thing), "saw"], index % 4
            tags = ["O"] * at + ["B-PER", "I-PER"][: len(name.split())] + ["O"] * (3 - at)
            yield {"words": words[:at] + name.split() + words[at:], "tags": tags}
        else:
            context = f"{text} and {name} came" if index % 3 else f"{name} saw that {text}"
            yield {"question": "who", "context": context, "answer": str(name)}


def _is_held_out(row):
    """By the input alone, so that no held-out input is also trained on."""
    inputs = [value for key, value in row.items() if key not in ("label", "labels", "score")]
    return zlib.crc32(json.dumps(inputs).encode()) % 4 == 0


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")

    def file(kind, held_out=False):
        path = folder / f"{kind}{'-held-out' * held_out}.jsonl"
        if not path.exists():
            rows = [row for row in _rows(kind, 400) if _is_held_out(row) == held_out]
            path.write_text(
                "".join(json.dumps(row) + "\n" for row in rows[: 32 if held_out else 96])
            )
        return str(path)

    return file


@pytest.fixture(scope="session")
def task_config(runs, examples):
    def config(kind, backbone="bert", method="full", **task):
        small = {"bilstm": {"width": 16, "word_width": 16, "dropout": 0}}
        task = {"kind": kind, "method": method, **task}
        return {
            "init_from": backbone and str(runs(backbone)),
            "task": (small if method == "features" else {"dropout": 0}) | task,
            "data": {"train": examples(kind), "eval": examples(kind, held_out=True)},
            "optimizer": {"learning_rate": 0.006},
            "train": {"steps": 80, "batch_size": 8, "checkpoint_every": 40, "log_every": 1},
        }

    return config


@pytest.fixture(scope="session")
def classifier(task_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    jaxemb.finetune(task_config("classification"), folder)
    return folder
