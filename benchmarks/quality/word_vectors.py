"""The static and character models on WikiText-2 train: how good their vectors are.

    python -m benchmarks.quality.word_vectors word2vec senses char2vec

word2vec  both presets beside gensim with equal settings, for three seeds
senses    whether multi-sense tells apart two words that were merged into one
char2vec  a small Char2vec on the analogies
"""

import argparse
import gzip
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import jaxemb
from benchmarks.harness import DATA

TRAIN = DATA / "wikitext2/wiki.train.shuffled.tokens.gz"
HELD_OUT = [DATA / "wikitext2/wiki.valid.tokens.gz", DATA / "wikitext2/wiki.test.raw.gz"]
PAIRS = [DATA / "wordsim/wordsim353.tsv", DATA / "wordsim/simlex999.txt"]
ANALOGIES = DATA / "analogies/questions-words.txt.gz"
# Unrelated nouns, each pair of about one frequency. The preset was tuned on ten other pairs.
MERGED = [
    ("song", "season"),
    ("film", "number"),
    ("family", "line"),
    ("system", "character"),
    ("video", "death"),
    ("club", "power"),
    ("story", "site"),
    ("match", "town"),
    ("television", "road"),
    ("novel", "hurricane"),
]
SMALL_CHAR2VEC = {"model": {"width": 64, "character_width": 32, "word_length": 18}}


def lines_of(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return list(filter(None, map(str.split, file)))


def train(preset, folder, corpus=TRAIN, **settings):
    jaxemb.pretrain(preset, folder, {"data.train": corpus, "data.pretokenized": True, **settings})
    return jaxemb.load(folder)


def gensim_model(preset, lines, seed, workers):
    from gensim.models import Word2Vec

    rate = {"word2vec": 0.025, "cbow": 0.05}[preset]
    settings = {"vector_size": 100, "window": 5, "negative": 5, "sample": 1e-3, "min_count": 5}
    rates = {"alpha": rate, "min_alpha": rate * 1e-4, "epochs": 5}
    return Word2Vec(lines, sg=preset == "word2vec", seed=seed, workers=workers, **settings, **rates)


def gensim_scores(vectors):
    similarities = [vectors.evaluate_word_pairs(str(path))[1][0] for path in PAIRS]
    return [*similarities, vectors.evaluate_word_analogies(str(ANALOGIES))[0]]


def word2vec(folder):
    from gensim.models import KeyedVectors

    lines = lines_of(TRAIN)
    for preset in ("word2vec", "cbow"):
        ours, theirs, gaps = [], [], []
        for seed in range(3):
            model, export = train(preset, folder / f"{preset}{seed}", seed=seed), folder / "out.bin"
            model.save(export, "word2vec")
            found = [jaxemb.evaluate(path, model) for path in (*PAIRS, ANALOGIES)]
            ours.append([found[0]["spearman"], found[1]["spearman"], found[2]["accuracy"]])
            if not seed:
                opened = KeyedVectors.load_word2vec_format(export, binary=True)
                gaps = np.subtract(gensim_scores(opened), ours[0])
            export.unlink()
            vectors = gensim_model(preset, lines, seed, 1).wv
            vectors.save_word2vec_format(str(export), binary=True)
            found = [jaxemb.evaluate(path, export) for path in (*PAIRS, ANALOGIES)]
            theirs.append([found[0]["spearman"], found[1]["spearman"], found[2]["accuracy"]])
            export.unlink()
        for name, scores in (("jaxemb", ours), ("gensim", theirs)):
            spread = zip(np.mean(scores, axis=0), np.std(scores, axis=0, ddof=1), strict=True)
            print(f"{preset}, {name}:", *(f"{mean:.3f} ± {sd:.3f}" for mean, sd in spread))
        print(f"  gensim's scores for the export differ by {abs(gaps).max():.1e}", flush=True)


def merged(line):
    names = {word: "_".join(pair) for pair in MERGED for word in pair}
    return [names.get(word, word) for word in line]


def sense_uses(model, lines):
    """For each pair, its uses: the word that stood there, and the vector that was chosen."""
    pair_of = {word: pair for pair in MERGED for word in pair}
    lines = [line for line in lines if pair_of.keys() & line]
    uses = {pair: [] for pair in MERGED}
    with warnings.catch_warnings(action="ignore"):  # of rare words
        for line, result in zip(lines, model.stream(map(merged, lines)), strict=True):
            for word, vector in zip(line, result.vectors, strict=True):
                if word in pair_of:
                    uses[pair_of[word]].append((word, vector.tobytes()))
    return uses


def senses(folder, **settings):
    """A sense stands for the word that most of its training uses were."""
    lines, corpus = lines_of(TRAIN), folder / "merged.txt"
    corpus.write_text("".join(f"{' '.join(merged(line))}\n" for line in lines), "utf-8")
    model = train("multi-sense", folder / "senses", corpus, **settings)
    seen = sense_uses(model, lines)
    held_out = sense_uses(model, [line for path in HELD_OUT for line in lines_of(path)])
    shares = []
    for pair in MERGED:
        counts = Counter(seen[pair])
        right = {word: [] for word in pair}
        for word, sense in held_out[pair]:
            right[word].append(word == max(pair, key=lambda each: counts[each, sense]))
        shares.append(np.mean([np.mean(found) for found in right.values()]))
        print(f"{' + '.join(pair)}: {shares[-1]:.3f} of {len(held_out[pair])} uses")
    print(f"Mean, with the two words of a pair weighing the same: {np.mean(shares):.3f}")


def char2vec(folder):
    model = train("char2vec", folder / "char2vec", **SMALL_CHAR2VEC, train={"epochs": 1})
    print("Char2vec:", jaxemb.evaluate(ANALOGIES, model))
    print("Skip-gram:", jaxemb.evaluate(ANALOGIES, train("word2vec", folder / "skip-gram")))
    print(jaxemb.morphemes(["unhappiness", "walking", "played", "cities"], model, top=1))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    experiments = {function.__name__: function for function in (word2vec, senses, char2vec)}
    parser.add_argument("experiments", nargs="+", choices=experiments)
    for name in parser.parse_args().experiments:
        with tempfile.TemporaryDirectory() as folder:
            experiments[name](Path(folder))


if __name__ == "__main__":
    main()
