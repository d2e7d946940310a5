"""What tiny seeded models of every architecture give, through the public interface alone.

`python -m tests.recorded.cases NAME...` records cases anew. Do that only for a result that is meant
to change, and say why in the commit.
"""

import contextlib
import functools
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import jaxemb
from tests.oracles.folders import RECORDS, build
from tests.released import first_command, stored, unpack

RELEASE = "592403b"  # whose stored runs are the models here
OUTPUTS = Path(__file__).parent / "outputs.json"

SHORT = "The old miller saw a boat."
LONG = "Anna saw the river, and then the bread was gone. " * 4  # more than the 32 positions
TEXTS = [SHORT, "", ["Tom", "left", "."], LONG, "A heron \u200b saw naïve 東京."]
PAIR = ("Tom saw a boat.", "It rained.")

PRETRAINED = (
    *("bert", "albert", "electra", "gpt1", "gpt2", "modernbert", "xlnet"),
    *("elmo", "awd-lstm", "cove", "word2vec", "multi-sense", "char2vec"),
)
PUBLISHED = ("roberta", "mpnet", "deberta-v2_convolved", "sentences_xlnet")
TASKS = (
    *("classification", "regression", "multilabel", "tagging", "roles-crf", "answers", "choices"),
    *("coreference", "classification-frozen", "over-elmo", "char-tagger", "ulmfit", "generative"),
)
TRAINED = (
    *("bert", "roberta", "albert", "spanbert", "electra", "distilbert", "gpt2", "modernbert"),
    *("xlnet", "elmo", "awd-lstm", "cove", "word2vec", "cbow", "multi-sense", "char2vec"),
    *("classification", "roles-crf", "answers", "choices", "over-elmo", "generative"),
)


def summary(vectors):
    """One number for each vector, to which all of its dimensions contribute."""
    return vectors @ np.cos(np.arange(vectors.shape[-1]))


def embedded(results):
    return [[result.words, summary(result.vectors)] for result in results]


def padded(batch):
    arrays = {name: array.reshape(len(array), -1) for name, array in batch.arrays.items()}
    checksums = {name: array @ np.arange(1, array.shape[1] + 1) for name, array in arrays.items()}
    return [checksums, batch.word_numbers, batch.in_pair, batch.offsets.sum(axis=-1)]


CALLS = {
    "words": lambda model: embedded(model.embed(TEXTS, layers="all", combine="mean")),
    "pieces": lambda model: embedded(model.embed([SHORT], unit="piece")),
    "whole": lambda model: embedded(model.embed(TEXTS, unit="sentence", pooling="max")),
    "pair": lambda model: embedded(model.embed([PAIR])),
    "sentences": lambda model: summary(model.embed_sentences(TEXTS, prompt="Tom: ")),
    "spans": lambda model: summary(model.embed_spans([SHORT, LONG], ["old miller", 30])),
    "masked spans": lambda model: summary(
        model.embed_spans([SHORT, LONG, PAIR], ["old miller", 30, "rained"], mask=True)
    ),
    "inputs": lambda model: padded(model.inputs([SHORT, LONG], length=12)),
    "pair inputs": lambda model: padded(model.inputs([PAIR, (LONG, "No")], length=13)),
    "scores": lambda model: jaxemb.score([SHORT, LONG], model, prefix="Tom left."),
    "surprisal": lambda model: jaxemb.surprisal(SHORT, model),
    "masks": lambda model: jaxemb.fill_mask("Tom [MASK] a [MASK].", model, top=2),
    "attention": lambda model: summary(model.attention(*PAIR).weights[-1, 0]),
}


def outputs_of(model):
    outputs = {}
    for name, call in CALLS.items():
        try:
            outputs[name] = call(model)
        except jaxemb.JaxembError:
            outputs[name] = "refused"
    return outputs


def pretrained(name, scratch):
    return outputs_of(jaxemb.load(name))


def published(name, scratch):
    record = json.loads((RECORDS / f"{name}.json").read_text("utf-8"))
    return outputs_of(jaxemb.load(build(record, scratch)))


def predictions(name, scratch):
    inputs = {
        "answers": [{"question": "What?", "context": text} for text in (SHORT, LONG)],
        "choices": [{"text": text, "choices": ["wet", LONG]} for text in (SHORT, LONG)],
        "roles-crf": [{"words": text.split(), "predicate": 1} for text in (SHORT, LONG)],
    }
    rows = jaxemb.predict(inputs.get(name, [SHORT, LONG]), name)
    # The runners-up among answers are so close that rounding could change their order.
    return [{key: value for key, value in row.items() if key != "answers"} for row in rows]


def losses(name, scratch):
    record = stored(RELEASE)[name]
    if name in ("roberta", "gpt2", "modernbert"):  # a vocabulary of bytes has at least 261 pieces
        record = record | {"overrides": record["overrides"] | {"vocabulary.size": 280}}
    if name == "modernbert":  # The changelog's upgrade step gives the recipe that was recorded.
        recipe = {"optimizer.name": "adamw", "objective.unigram_bias": False}
        record = record | {"overrides": record["overrides"] | recipe}
    rows = first_command(record, scratch / "run")
    return [[row["loss"], row["gradient_norm"]] for row in rows if "loss" in row]


CASES = {
    f"{kind.__name__}-{name}": functools.partial(kind, name)
    for kind, names in (
        (pretrained, PRETRAINED),
        (published, PUBLISHED),
        (predictions, TASKS),
        (losses, TRAINED),
    )
    for name in names
}


def as_json(value):
    """With seven digits, which is all that float32 has."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return json.loads(text, parse_float=lambda digits: float(f"{float(digits):.7g}"))


def record(names):
    outputs = json.loads(OUTPUTS.read_text("utf-8")) if OUTPUTS.exists() else {}
    warnings.simplefilter("ignore", jaxemb.JaxembWarning)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(unpack(RELEASE, Path(folder))):
        for name in names:
            outputs[name] = as_json(CASES[name](Path(tempfile.mkdtemp(dir=folder))))
    lines = (f"{json.dumps(name)}: {json.dumps(outputs[name])}" for name in sorted(outputs))
    OUTPUTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    record(sys.argv[1:])
