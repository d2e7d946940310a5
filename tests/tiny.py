"""Models small enough to train in a test."""

import functools
from pathlib import Path

import jax
import numpy as np

import jaxemb
from jaxemb.config import override
from jaxemb.devices.workers import Workers
from jaxemb.pretraining.corpus.raw_text import CorpusOptions, RawText
from jaxemb.pretraining.corpus.tokenizing import prepare_corpus
from jaxemb.storage.paths import locate
from jaxemb.text.words import split_sentences

ROOT = Path(__file__).parent.parent
SAMPLE = str(ROOT / "configs" / "sample.txt")
PAIRS = str(ROOT / "configs" / "sample-pairs.tsv")

_MODELS = {
    "bert": {
        "preset": "bert-tiny",
        "model": {"width": 32, "mlp_width": 64, "num_positions": 48},
        "vocabulary": {"size": 300},
        "data": {"length": 32},
    },
    "xlnet": {
        "preset": "xlnet-tiny",
        "model": {"width": 32, "mlp_width": 64, "num_positions": 48, "dropout": 0.1},
        "vocabulary": {"size": 300},
        "data": {"length": 32},
    },
    "elmo": {
        "preset": "elmo-tiny",
        "model": {"width": 16, "cell_width": 64, "filters": [[1, 8], [3, 16]]},
        "vocabulary": {"size": 200},
        "objective": {"negatives": 32},
        "data": {"length": 8},
    },
    "cove": {
        "preset": "cove-tiny",
        "model": {"word_width": 8, "width": 16, "vocab_size": 200},
        "vocabulary": {"min_count": 1},
        "data": {"train": PAIRS, "length": 24},
    },
    "awd-lstm": {
        "preset": "awd-lstm-tiny",
        "model": {"width": 12, "hidden_width": 16},
        "vocabulary": {"min_count": 1},
        "data": {"length": 8},
    },
    **{
        preset: {
            "preset": preset,
            "model": {"width": 16, **sizes},
            "vocabulary": {"min_count": 1},
            "objective": {"subsample": 0.01},
            "data": {"length": 8},
        }
        for preset, sizes in {
            "word2vec": {},
            "cbow": {},
            "multi-sense": {},
            "char2vec": {"character_width": 8, "word_length": 16},
        }.items()
    },
}
NO_DROPOUT = {
    "bert": {"model.dropout": 0, "model.attention_dropout": 0},
    "elmo": {"model.dropout": 0},
}


def tiny_config(kind):
    train = {"steps": 12, "batch_size": 8, "log_every": 1, "checkpoint_every": 4}
    return override({"data": {"train": SAMPLE}}, _MODELS[kind] | {"train": train})


def prepared(files, vocabulary, folder, **options):
    text = RawText(list(map(str, files)), CorpusOptions(**options))
    return prepare_corpus(text, vocabulary, folder, Workers())


def train(kind, folder, *overrides):
    return jaxemb.pretrain(tiny_config(kind), folder, functools.reduce(override, overrides, {}))


def steps_kept(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").glob("[0-9]*"))


def contents(folder):
    """Of a folder that should hold nothing but files."""
    return {path.name: path.read_bytes() for path in locate(folder).iterdir()}


def losses(rows):
    return [row["loss"] for row in rows if "loss" in row]


def assert_trees_close(found, expected, atol):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=0), found, expected)


def trace_phase(trainer, number):
    """The training step of a phase, traced without a corpus."""
    phase = trainer.config.phases[number]
    return trainer.trace(trainer.objective.blank_batch(phase.batch_size, phase.length))


def sample_sentences():
    sentences = split_sentences(" ".join(Path(SAMPLE).read_text("utf-8").split()))
    return list(dict.fromkeys(sentences))
