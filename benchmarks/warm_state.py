"""What starting each sentence from a zero state costs an ELMo, against a fixed warmed-up state.

python benchmarks/warm_state.py RUN
"""

import sys

import numpy as np
from harness import DATA, read_sentences

import jaxemb
from jaxemb.text.words import split_sentences

WARM_UP = "The town lies on the river , and it is known for its old stone bridge ."


def main(run):
    paragraphs = read_sentences(DATA / "wikitext2/wiki.valid.tokens.gz")
    lines = (" ".join(words) for words in paragraphs if words[0] != "=")
    sentences = [sentence.split() for line in lines for sentence in split_sentences(line)][::20]
    tagged = [DATA / f"ud_ewt/en_ewt-ud-{split}.conllu.gz" for split in ("train", "dev")]
    vectors = []
    for title, warm_up in (("zero", ""), ("warm", WARM_UP)):
        model = jaxemb.load(run, warm_up=warm_up)
        rows = [row for words in sentences for row in jaxemb.surprisal(words, model)]
        forward, backward = (
            2 ** np.mean([row[key] for row in rows]) for key in ("bits", "backward_bits")
        )
        tags = " ".join(f"{row['accuracy']:.4f}" for row in jaxemb.probe("pos", *tagged, model))
        print(f"{title}: perplexity {forward:.1f}, {backward:.1f}; parts of speech {tags}")
        vectors.append(np.vstack([result.vectors for result in model.embed(sentences)]))
    cold, warm = (table / np.linalg.norm(table, axis=1, keepdims=True) for table in vectors)
    print(f"{len(sentences)} sentences: mean cosine {(cold * warm).sum(axis=1).mean():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
