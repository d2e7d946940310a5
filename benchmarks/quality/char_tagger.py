"""The tagger of dos Santos and Zadrozny on UD English, with and without its characters.

python -m benchmarks.quality.char_tagger FOLDER [VARIANT...] [key=value...]

The variant `vectors` needs init_from=WORD2VEC_RUN. Scores are those of the last step, so that no
checkpoint is picked on the development set.
"""

import sys
from pathlib import Path

import jaxemb
from benchmarks.harness import DATA
from jaxemb.config import parse_assignments

FILES = {
    "data.train": DATA / "ud_ewt/en_ewt-ud-train.conllu.gz",
    "data.eval": DATA / "ud_ewt/en_ewt-ud-dev.conllu.gz",
}
VARIANTS = {
    "characters": {"init_from": None},
    "no-characters": {"init_from": None, "task.window.characters": False},
    "vectors": {},
}


def main(folder, *arguments):
    given = parse_assignments([argument for argument in arguments if "=" in argument])
    names = [argument for argument in arguments if "=" not in argument]
    for name in names or ("characters", "no-characters"):
        if name == "vectors" and "init_from" not in given:
            sys.exit("The variant `vectors` needs init_from=WORD2VEC_RUN.")
        rows = jaxemb.finetune("char-tagger", Path(folder, name), FILES | given | VARIANTS[name])
        last = rows[-1]
        print(
            f"{name}: accuracy {last['eval_accuracy']:.4f}, and {last['eval_unseen_accuracy']:.4f}"
            f" on the {last['eval_unseen_share']:.1%} of words that are unseen",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
