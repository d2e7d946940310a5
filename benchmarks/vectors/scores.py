"""Published models, scored on similarity, retrieval, alignment, BERTScore and semantic change.

python -m benchmarks.vectors.scores [similarity retrieval alignment bertscore change]
"""

import csv
import gzip
import io
import re
import sys
import tarfile
from collections import defaultdict

import numpy as np
from scipy.stats import spearmanr

import jaxemb
from benchmarks.harness import DATA

BERT = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
STSB = DATA / "sts/stsb-test.csv.gz"
CHANGE_LAYER = 5


def similarity():
    print("STS-B test:", jaxemb.evaluate(STSB, MINILM))


def retrieval():
    print("SciFact:", jaxemb.evaluate(DATA / "scifact", MINILM))


def lines_of(name):
    with gzip.open(DATA / name, "rt", encoding="utf-8") as file:
        return file.read().splitlines()


def parallel_words(languages):
    """The sources and the targets."""
    pairs = [line.split("|||") for line in lines_of(f"alignment/{languages}.src-tgt.gz")]
    return [[text.split() for text in side] for side in zip(*pairs, strict=True)]


def alignment_error(links_by_line, languages):
    found = {(line, *link) for line, links in enumerate(links_by_line) for link in links}
    sure, possible = set(), set()
    for line, gold in enumerate(lines_of(f"alignment/{languages}.gold.gz")):
        for source, mark, target in re.findall(r"(\d+)([-p])(\d+)", gold):
            link = line, int(source) - 1, int(target) - 1
            (sure if mark == "-" else possible).add(link)
    right = len(found & sure) + len(found & (sure | possible))
    return 1 - right / (len(found) + len(sure))


def alignment():
    model = jaxemb.load(MULTILINGUAL)
    for languages in ("enfr", "roen"):
        rows = jaxemb.align(*parallel_words(languages), model)
        error = alignment_error([row["links"] for row in rows], languages)
        print(f"{languages}: alignment error {error:.4f}")


def stsb_sides(count):
    rows = list(csv.reader(lines_of("sts/stsb-test.csv.gz")))
    chosen = rows[:: len(rows) // count][:count]
    return [row[0] for row in chosen], [row[1] for row in chosen]


def bertscore():
    import bert_score
    import transformers

    sides = stsb_sides(50)
    for name in (BERT, "FacebookAI/roberta-base"):
        layer = bert_score.utils.model2layers[name.partition("/")[2]]
        model = jaxemb.load(name)
        scorer = bert_score.BERTScorer(name, layer, nthreads=0)
        # bert-score asks for this space with each text, which transformers 5 ignores.
        scorer._tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
        scorer.compute_idf(sides[1])
        for idf in (False, True):
            ours = jaxemb.bertscore(*sides, model, idf=idf).to_pandas()
            scorer._idf = idf
            theirs = np.transpose(scorer.score(*sides))
            gap = abs(ours[["precision", "recall", "f1"]].to_numpy() - theirs).max()
            print(f"{name}, idf {idf}: the largest gap to bert-score is {gap:.1e}")


def read_dwug():
    """Each period's contexts, each word's forms as they occur there, and its graded change."""
    periods, forms = defaultdict(dict), defaultdict(set)
    with tarfile.open(DATA / "dwug_en/dwug_en.tar.gz") as archive:

        def rows(name):
            text = io.TextIOWrapper(archive.extractfile(name), "utf-8")
            return csv.DictReader(text, delimiter="\t", quoting=csv.QUOTE_NONE)

        names = archive.getnames()
        for name in (name for name in names if name.endswith("uses.csv")):
            for row in rows(name):
                start, end = map(int, row["indexes_target_token"].split(":"))
                periods[row["grouping"]][row["context"]] = None
                forms[row["lemma"]].add(row["context"][start:end].lower())
        (graded,) = (name for name in names if name.endswith("opt/stats_groupings.csv"))
        gold = {row["lemma"]: float(row["change_graded"]) for row in rows(graded)}
    return {name: list(contexts) for name, contexts in periods.items()}, forms, gold


def change():
    periods, forms, gold = read_dwug()
    rows = jaxemb.change(forms, periods, BERT, layer=CHANGE_LAYER, limit=100)
    for measure in ("apd", "prt"):
        found = spearmanr([row[measure] for row in rows], [gold[row["word"]] for row in rows])
        print(f"DWUG English, {len(rows)} words, {measure}: Spearman {found.statistic:.3f}")
    print("The most changed:", *(row["word"] for row in rows[:8]))
    return rows


if __name__ == "__main__":
    measures = {f.__name__: f for f in (similarity, retrieval, alignment, bertscore, change)}
    for name in sys.argv[1:] or measures:
        measures[name]()
