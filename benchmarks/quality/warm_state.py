"""What the state from which an ELMo starts a sentence does to its bits, and to its vectors.

python -m benchmarks.quality.warm_state RUN [bits|vectors]
"""

import sys

import numpy as np

import jaxemb
from benchmarks.harness import DATA, read_sentences
from jaxemb.analysis.language_models.likelihood import ScoringOptions
from jaxemb.analysis.language_models.word_level_scorers import ElmoScorer
from jaxemb.batching.special_tokens import Template
from jaxemb.text.words import Text, split_sentences

WARM_UP = "The town lies on the river , and it is known for its old stone bridge ."


def bits(run, sentences):
    model = jaxemb.load(run)
    from_zeros = ElmoScorer(model, ScoringOptions())
    from_zeros.warm_up = Template()
    scorers = {
        "zeros": from_zeros,
        "the default": ElmoScorer(model, ScoringOptions()),
        "a given sentence": ElmoScorer(jaxemb.load(run, warm_up=WARM_UP), ScoringOptions()),
    }
    for title, scorer in scorers.items():
        results = scorer.score(list(map(Text.of, sentences)), [0] * len(sentences))
        forward, backward = (
            2 ** np.concatenate([result.columns[key] for result in results]).mean()
            for key in ("bits", "backward_bits")
        )
        print(f"{title}: perplexity {forward:.1f}, {backward:.1f}")


def vectors(run, sentences):
    tagged = [DATA / f"ud_ewt/en_ewt-ud-{split}.conllu.gz" for split in ("train", "dev")]
    tables = []
    for title, warm_up in (("zero", ""), ("warm", WARM_UP)):
        model = jaxemb.load(run, warm_up=warm_up)
        tags = " ".join(f"{row['accuracy']:.4f}" for row in jaxemb.probe("pos", *tagged, model))
        print(f"{title}: parts of speech {tags}")
        tables.append(np.vstack([result.vectors for result in model.embed(sentences)]))
    cold, warm = (table / np.linalg.norm(table, axis=1, keepdims=True) for table in tables)
    print(f"mean cosine {(cold * warm).sum(axis=1).mean():.4f}")


def main(run, *parts):
    paragraphs = read_sentences(DATA / "wikitext2/wiki.valid.tokens.gz")
    lines = (" ".join(words) for words in paragraphs if words[0] != "=")
    sentences = [sentence.split() for line in lines for sentence in split_sentences(line)][::20]
    print(f"{len(sentences)} sentences")
    for part in parts or ("bits", "vectors"):
        {"bits": bits, "vectors": vectors}[part](run, sentences)


if __name__ == "__main__":
    main(*sys.argv[1:])
