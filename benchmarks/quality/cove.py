"""CoVe on Multi30k, English to German: BLEU on the validation set, by jaxemb and by sacrebleu.

python -m benchmarks.quality.cove FOLDER [key=value...]

The files are the lower-cased, tokenized ones, so sacrebleu is told not to tokenize them again.
Scores are those of the last step: no checkpoint is picked on the validation set.
"""

import gzip
import sys
import time

import jaxemb
from benchmarks.harness import DATA
from jaxemb.config import parse_assignments


def files(split):
    return [DATA / f"multi30k/{split}.lc.norm.tok.{language}.gz" for language in ("en", "de")]


def train(folder, overrides=None):
    """Train the model in `folder`, or finish the run that is there."""
    data = {"data.train": files("train"), "data.eval": files("val"), "data.pretokenized": True}
    return jaxemb.pretrain("cove-tiny", folder, data | (overrides or {}))


def main(folder, *arguments):
    import sacrebleu

    start = time.perf_counter()
    train(folder, parse_assignments(list(arguments)))
    print(f"Trained in {(time.perf_counter() - start) / 60:.1f} minutes")
    print("jaxemb evaluate:", jaxemb.evaluate(files("val"), folder))
    english, german = (gzip.decompress(f.read_bytes()).decode().splitlines() for f in files("val"))
    translations = jaxemb.translate([line.split() for line in english], folder)
    metric = sacrebleu.BLEU(tokenize="none", force=True)
    score = metric.corpus_score([" ".join(words) for words in translations], [german])
    print("sacrebleu:", score, metric.get_signature())


if __name__ == "__main__":
    main(*sys.argv[1:])
