"""From word2vec to BERT: six small models, frozen under the same linear tagger.

    python -m benchmarks.quality.whole_line FOLDER CHART

Each model is trained in FOLDER unless it is there already. Scores are those of the last step, so
that no checkpoint is picked on the development sets.
"""

import sys
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt

import jaxemb
from benchmarks.harness import DATA
from benchmarks.quality import cove, ulmfit

WIKITEXT = {
    "data.train": DATA / "wikitext2/wiki.train.shuffled.tokens.gz",
    "data.eval": DATA / "wikitext2/wiki.valid.tokens.gz",
}
WORDS = {"data.pretokenized": True, "data.split_sentences": False}
ELMO = WORDS | {"model.word_length": 24, "train.steps": 1000}
BERT = {"vocabulary.lowercase": False, "train.steps": 3000}


def on_wikitext(preset, settings, folder):
    return jaxemb.pretrain(preset, folder, WIKITEXT | settings)


MODELS = {
    "word2vec": partial(on_wikitext, "word2vec", WORDS),
    "CoVe": cove.train,
    "AWD-LSTM": ulmfit.pretrain_on_wikitext,
    "ELMo": partial(on_wikitext, "elmo-mini", ELMO),
    "BERT": partial(on_wikitext, "bert-mini", BERT),
    "ModernBERT": partial(on_wikitext, "modernbert-mini", {}),
}
BASELINE = "No model"
TEXTS = {BASELINE: "the task's own words", "CoVe": "Multi30k's pairs"}  # the others read WikiText-2
TASKS = {
    "pos": ("ud_ewt/en_ewt-ud-train.conllu.gz", "ud_ewt/en_ewt-ud-dev.conllu.gz", "accuracy"),
    "ner": ("conll2003/eng.train.gz", "conll2003/eng.testa.gz", "f1"),
}
TITLES = {"pos": "Parts of speech: accuracy", "ner": "Entities: F1"}
TAGGER = {
    "seeds": 3,
    "task": {"method": "features", "bilstm": {"num_layers": 0, "characters": False}},
    "optimizer.learning_rate": 0.02,
    "train": {"steps": 500, "checkpoint_every": 500, "log_every": 500},
    "data.limit": 3000,
}


def score(task, model, folder):
    """For each seed. With no model, the tagger learns a vector for each word of its own data."""
    train, held_out, metric = TASKS[task]
    data = {"data.train": DATA / train, "data.eval": DATA / held_out}
    inputs = {"init_from": model, "task.bilstm.word_width": 0 if model else 64}
    return [row[metric] for row in jaxemb.finetune(task, folder, TAGGER | data | inputs)]


def draw(scores, chart):
    figure, panels = plt.subplots(1, len(TASKS), figsize=(9, 3), layout="constrained", sharey=True)
    for axes, task in zip(panels, TASKS, strict=True):
        for row, (name, found) in enumerate(scores.items()):
            seeds, colour = found[task], "grey" if name == BASELINE else "C0"
            mean = sum(seeds) / len(seeds)
            axes.barh(row, mean, 0.6, color=colour, alpha=0.4)
            axes.text(mean + 0.015, row, f"{mean:.3f}", va="center", fontsize=9)
        axes.set(title=TITLES[task], xlim=(0, 1), ylim=(len(scores) - 0.5, -0.5))
        labels = [f"{name}, on {TEXTS.get(name, 'WikiText-2')}" for name in scores]
        axes.set_yticks(range(len(scores)), labels)
        axes.spines[["top", "right"]].set_visible(False)
    caption = "A linear tagger on small frozen models. Each bar is the mean of the tagger's seeds."
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(chart, dpi=110)


def main(folder, chart):
    scores = {}
    for name in (BASELINE, *MODELS):
        model = None if name == BASELINE else Path(folder, name)
        if model:
            MODELS[name](model)
            print(name, jaxemb.load(model))
        scores[name] = {task: score(task, model, Path(folder, task, name)) for task in TASKS}
        for task, seeds in scores[name].items():
            print(name, task, *(f"{each:.4f}" for each in seeds), flush=True)
    draw(scores, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
