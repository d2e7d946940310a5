"""Train each kind of vocabulary twice, and set our WordPiece beside the tokenizers library's.

python -m benchmarks.speed.vocabularies
"""

import argparse
import tempfile
from pathlib import Path

import tokenizers

import jaxemb
from benchmarks.harness import DATA, jaxemb_command, read_sentences, time_command
from jaxemb.text.words import split_words


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--corpus", type=Path, default=DATA / "wikitext2/wiki.train.shuffled.tokens.gz"
    )
    parser.add_argument("--held-out", type=Path, default=DATA / "wikitext2/wiki.test.raw.gz")
    parser.add_argument("--size", type=int, default=8000)
    options = parser.parse_args()
    corpus, held_out = (
        list(map(" ".join, read_sentences(path))) for path in (options.corpus, options.held_out)
    )
    words = sum(len(split_words(line)) for line in held_out)

    for algorithm in ("wordpiece", "bpe", "byte-bpe", "unigram", "sentencepiece-bpe", "words"):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            command = jaxemb_command(
                "vocab", "train", options.corpus, "--algorithm", algorithm, "--size", options.size
            )
            seconds = max(time_command(*command, "-o", folder)[0] for folder in (first, second))
            files = [{p.name: p.read_bytes() for p in Path(f).iterdir()} for f in (first, second)]
            rate = sum(map(len, jaxemb.tokenize(held_out, first))) / words
        same = "the same" if files[0] == files[1] else "DIFFERENT"
        print(
            f"{algorithm:<20}{seconds:5.1f} s  {rate:.4f} pieces per word  {same} bytes twice",
            flush=True,
        )

    peer = tokenizers.BertWordPieceTokenizer()
    peer.train_from_iterator(corpus, vocab_size=options.size, show_progress=False)
    rate = sum(map(len, peer.encode_batch(held_out, add_special_tokens=False))) / words
    print(f"{'tokenizers WordPiece':<29}{rate:.4f} pieces per word")


if __name__ == "__main__":
    main()
