"""The time that `embed_spans` takes for many phrases of one long text, at two sizes.

python -m benchmarks.speed.spans MODEL
"""

import sys
import time
import warnings

import jaxemb
from benchmarks.harness import DATA, read_sentences


def main(name):
    warnings.simplefilter("ignore", jaxemb.JaxembWarning)  # some phrases are repeated
    model = jaxemb.load(name)
    lines = read_sentences(DATA / "wikitext2/wiki.valid.tokens.gz")
    corpus = [word for line in lines for word in line]
    for mask in (False, True):
        for size in (1000, 10_000):
            words = corpus[:size]
            phrases = [" ".join(words[start : start + 2]) for start in range(0, size, 8)]
            texts, seconds = [" ".join(words)] * len(phrases), []
            for _ in range(3):  # the first also compiles
                start = time.process_time()
                model.embed_spans(texts, phrases, mask=mask)
                seconds.append(time.process_time() - start)
            print(f"mask={mask}: {len(phrases):,} phrases of {size:,} words, {min(seconds):.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
