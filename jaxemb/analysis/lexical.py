"""Word similarity and analogies, scored as gensim scores them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemb.analysis.uses import unit_length
from jaxemb.errors import InputError
from jaxemb.formats.word_tests import Analogy, Pair, Sections
from jaxemb.inference.model import Model
from jaxemb.progress import Progress

MAX_WORDS = 300_000
_TRIES = 5  # gensim looks no further than this for an answer that is not in the question
_BLOCK_COSINES = 1 << 25  # 128 MB
_SYNTACTIC = "gram"  # how the names of such sections begin in Mikolov's questions


class Lexicon:
    """The first `MAX_WORDS` words, with their vectors.

    Words with the same `key` are looked up as the first of them.
    """

    def __init__(
        self,
        words: Sequence[str],
        vectors: Float[np.ndarray, "words dim"],
        key: Callable[[str], str] = str.upper,
    ):
        self.words, self.vectors, self._key = words[:MAX_WORDS], vectors[:MAX_WORDS], key
        self._rows = {key(self.words[row]): row for row in reversed(range(len(self.words)))}

    @classmethod
    def of_words_alone(cls, words: Iterable[str], model: Model, layer: int) -> "Lexicon":
        """Each word as a text of its own, as written. One with an unknown piece has no vector."""
        distinct, vocabulary = list(dict.fromkeys(words)), model._stored.vocabulary
        unknown = vocabulary.entries[vocabulary.unknown] if vocabulary else None
        results = model.stream(([word] for word in distinct), layers=layer, unit="piece")
        known = {
            word: result.vectors.mean(axis=0)
            for word, result in zip(distinct, results, strict=True)
            if result.words and unknown not in result.words
        }
        vectors = np.array(list(known.values()), np.float32).reshape(-1, model.dim)
        return cls(list(known), vectors, key=str)

    def __contains__(self, word: str) -> bool:
        return self._key(word) in self._rows

    def rows(self, words: Iterable[str]) -> list[int]:
        return [self._rows[self._key(word)] for word in words]


def similarity_scores(pairs: Sequence[Pair], lexicon: Lexicon, name: str) -> dict[str, Any]:
    """How well the cosines follow the ratings, over the pairs whose words are both known."""
    from scipy import stats  # which takes a second to import

    known = [pair for pair in pairs if pair.first in lexicon and pair.second in lexicon]
    if not known:
        raise _none_known(name, "pair", [word for pair in pairs for word in pair[:2]], lexicon)
    ratings = [pair.rating for pair in known]
    units = (unit_length(lexicon.vectors[lexicon.rows(pair[:2])]) for pair in known)
    cosines = [float((first * second).sum()) for first, second in units]
    for values, what in ((ratings, "rating"), (cosines, "cosine")):
        if len(set(values)) == 1:
            raise InputError(
                f"{name}: the model knows {len(known):,} of the {len(pairs):,} pairs, with only one"
                f" {what} among them. A correlation needs at least two."
            )
    return {
        "spearman": float(stats.spearmanr(ratings, cosines).statistic),
        "pearson": float(stats.pearsonr(ratings, cosines).statistic),
        "coverage": len(known) / len(pairs),
        "pairs": len(pairs),
    }


def analogy_scores(sections: Sections, lexicon: Lexicon, name: str) -> dict[str, Any]:
    """The share of right answers, over the questions whose four words are known."""
    questions = [question for section in sections.values() for question in section]
    known = [q for q in dict.fromkeys(questions) if all(word in lexicon for word in q)]
    if not known:
        raise _none_known(name, "analogy", [word for q in questions for word in q], lexicon)
    answers = _answers(known, lexicon)
    is_right = {q: found == q.answer.upper() for q, found in zip(known, answers, strict=True)}

    def rates(asked: list[Analogy]) -> dict[str, Any]:
        marks = [is_right[question] for question in asked if question in is_right]
        accuracy = sum(marks) / len(marks) if marks else None
        return {"accuracy": accuracy, "coverage": len(marks) / len(asked), "questions": len(asked)}

    scores = rates(questions) | {"candidates": len(lexicon.words)}
    groups: Sections = defaultdict(list)
    for section, asked in sections.items():
        groups["syntactic" if section.startswith(_SYNTACTIC) else "semantic"] += asked
    if "syntactic" in groups:  # or else the file does not follow that custom
        for group, asked in groups.items():
            scores |= {f"{group}_{key}": value for key, value in rates(asked).items()}
    return scores | {
        "sections": {title: rates(asked) for title, asked in sections.items() if title}
    }


def _none_known(name: str, item: str, words: list[str], lexicon: Lexicon) -> InputError:
    lacking = [word for word in dict.fromkeys(words) if word not in lexicon]
    if not lacking:
        return InputError(f"{name} has no {item} in it.")
    return InputError(
        f"{name} has no {item} whose words the model knows. It lacks {len(lacking):,} of the"
        f" {len(set(words)):,} words, such as {', '.join(f'{w!r:.40}' for w in lacking[:3])}."
        " Use a test in the model's language, or a model with more words."
    )


def _answers(questions: Sequence[Analogy], lexicon: Lexicon) -> Iterator[str | None]:
    """In upper case, the word nearest to b - a + c, where those three have unit length.

    That is the word with the highest cos(b) - cos(a) + cos(c). Questions share most of their
    words, so one matrix product gives the cosines for a whole block of them.
    """
    vectors = lexicon.vectors
    lengths = np.sqrt(np.einsum("wd,wd->w", vectors, vectors))
    zeros = np.flatnonzero(lengths == 0)  # which have no direction
    lengths[zeros] = 1
    asked = (lexicon.rows(question[:3]) for question in questions)
    with Progress("Analogies", len(questions)) as progress:
        for block, rows in _blocks(asked, _BLOCK_COSINES // len(vectors)):
            products = unit_length(vectors[rows]) @ vectors.T
            products /= lengths
            cosines = dict(zip(rows, products, strict=True))
            for a, b, c in block:
                scores = cosines[b] - cosines[a]
                scores += cosines[c]
                scores[zeros] = scores[[a, b, c]] = -np.inf
                has_direction = vectors[[a, b, c]].any(axis=1).all()
                yield _best(scores, lexicon.words, (a, b, c)) if has_direction else None
            progress.advance(len(block))
            del products, cosines  # or two blocks would be held at once


def _blocks(
    questions: Iterable[list[int]], size: int
) -> Iterator[tuple[list[list[int]], list[int]]]:
    """Runs of questions that have about `size` distinct words, each with those words."""
    block: list[list[int]] = []
    words: set[int] = set()
    for question in questions:
        if len(words) >= size:
            yield block, sorted(words)
            block, words = [], set()
        block.append(question)
        words.update(question)
    yield block, sorted(words)


def _best(scores: np.ndarray, words: Sequence[str], asked: Iterable[int]) -> str | None:
    """The question's own words are passed over in their other letter cases too."""
    given, answer = {words[row].upper() for row in asked}, None
    for _ in range(_TRIES):
        row = int(scores.argmax())
        if scores[row] == -np.inf or (answer := words[row].upper()) not in given:
            break
        scores[row] = -np.inf
    return answer
