"""How often a language model prefers the grammatical sentence of a pair, as in BLiMP."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jaxemb.analysis.language_models.scoring import score
from jaxemb.errors import InputError
from jaxemb.formats.readers.pairs.sentence_pairs import MinimalPair
from jaxemb.inference.model import Model

_QUIET_PAIRS = 100  # Fewer are scored with no progress bar.


def minimal_pair_scores(pairs: Sequence[MinimalPair], model: Model) -> dict[str, Any]:
    """A tie counts as wrong."""
    texts = dict.fromkeys(text for pair in pairs for text in (pair.good, pair.bad))
    rows = score([{"text": text} for text in texts], model, progress=len(pairs) > _QUIET_PAIRS)
    bits = {text: row["bits"] for text, row in zip(texts, rows, strict=True)}
    if unscored := [text for text in texts if bits[text] is None]:
        raise InputError(
            f"{unscored[0]!r:.60} is a single piece, and this model cannot score a text's first."
        )

    def rates(own: Sequence[MinimalPair]) -> dict[str, Any]:
        verdicts = [bits[pair.good] < bits[pair.bad] for pair in own]
        return {"accuracy": statistics.fmean(verdicts), "pairs": len(own)}

    by_phenomenon = defaultdict(list)
    for pair in pairs:
        by_phenomenon[pair.phenomenon].append(pair)
    sections = {name: rates(own) for name, own in sorted(by_phenomenon.items()) if name}
    return rates(pairs) | {"sections": sections}
