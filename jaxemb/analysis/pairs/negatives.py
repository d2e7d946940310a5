"""Mining hard negatives: texts that a model finds near an anchor, and that do not match it."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from jaxemb.analysis.shared_arguments import check_positive, find_corpus
from jaxemb.errors import warn
from jaxemb.formats.embeddings import unit_length
from jaxemb.formats.inputs import Data, each_text, index_of, name_inputs
from jaxemb.formats.readers.pairs.sentence_pairs import read_matches
from jaxemb.formats.readers.pairs.text_benchmarks import read_pairs
from jaxemb.formats.reading import ReadOptions, RecordOptions
from jaxemb.formats.results import Table
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.inference.search.retriever import Retriever
from jaxemb.text.words import as_string

_SPARE_CANDIDATES = 100


def mine_negatives(
    pairs: Data,
    model: ModelSource,
    *,
    count: int = 1,
    corpus: Data | None = None,
    below_positive: bool = True,
    **reading: Any,
) -> Table:
    """The pairs' `anchor` and `positive`, with `negative_1`... for `finetune contrastive`.

    The candidates are all the positives, and any `corpus`. An anchor's own text and its known
    positives are never its negatives.

    below_positive: also pass over any text that scores above the pair's positive, since that is
        often a match that nobody has listed. A pair may then get fewer than `count`.
    """
    check_positive(count=count)
    options = RecordOptions.parse(reading, "mine_negatives")
    matches = read_pairs(read_matches, name_inputs(pairs, "files"), options)
    positives = dict.fromkeys(match.positive for match in matches)
    sources = [] if corpus is None else find_corpus(corpus)
    more = map(as_string, each_text(sources, ReadOptions(encoding=options.encoding), "files"))
    others = [text for text in dict.fromkeys(more) if text not in positives]
    known: dict[str, set[str]] = defaultdict(set)
    for match in matches:
        known[match.anchor] |= {match.anchor, match.positive, *match.negatives}

    retriever = Retriever(as_model(model))
    anchors = retriever.embed_queries(list(known))
    documents = retriever.embed_documents([*positives, *others], len(positives) + len(others))
    of_positives = list(itertools.islice(documents, len(positives)))
    depth = count + _SPARE_CANDIDATES
    found = retriever.search(anchors, itertools.chain(of_positives, documents), depth)

    scaled = unit_length if retriever.by_cosine else np.asarray
    anchor_vectors = dict(zip(known, scaled(anchors), strict=True))
    positive_vectors = {each.text: scaled(each.vector) for each in of_positives}
    hits = dict(zip(known, found, strict=True))
    num_columns = count + max(len(match.negatives) for match in matches)
    rows, num_short = Table(), 0
    for anchor, positive, given in matches:
        ceiling = anchor_vectors[anchor] @ positive_vectors[positive] if below_positive else np.inf
        usable = (hit for hit in hits[anchor] if hit.text not in known[anchor])
        mined = [hit.text for hit in usable if hit.score < ceiling][:count]
        num_short += len(mined) < count
        cells = itertools.zip_longest(range(1, num_columns + 1), [*given, *mined])
        negatives = {f"negative_{number}": text for number, text in cells}
        rows.append({"anchor": anchor, "positive": positive, **negatives})
    if num_short:
        warn(f"{num_short:,} pair(s) have fewer than {count} negative(s) among their best {depth}.")
    return rows.with_index(index_of(pairs))
