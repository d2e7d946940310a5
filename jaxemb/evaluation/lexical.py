"""Word similarity and analogies, scored as gensim scores them."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxemb.errors import ConfigError, InputError
from jaxemb.evaluation.correlation import correlations
from jaxemb.formats.embeddings import unit_length
from jaxemb.formats.readers.word_benchmarks import Analogy, Pair, Sections
from jaxemb.formats.texts import Words
from jaxemb.formats.writers.static_vectors import read_static_vectors
from jaxemb.inference.model import Model
from jaxemb.inference.word_table import word_table
from jaxemb.progress import Progress

WordVectors = tuple[list[str], Float[np.ndarray, "words dim"]]

MAX_WORDS = 300_000
_TRIES = 5  # gensim looks no further than this for an answer that is not in the question.
_BLOCK_QUESTIONS = 4096
_BLOCK_COSINES = 1 << 19  # That is 2 MB, which a processor's cache holds.
_SYNTACTIC = "gram"  # The names of such sections begin so in Mikolov's questions.


def read_scored_words(path: str) -> WordVectors:
    """As much of a word2vec or GloVe file as a test looks at."""
    return read_static_vectors(path, limit=MAX_WORDS)


def without_case(word: str) -> str:
    """In upper case, Maße would be Masse, and Turkish would lose the dots that tell words apart."""
    return unicodedata.normalize("NFC", word).replace("İ", "i").lower()


class Lexicon:
    """The first `MAX_WORDS` words, with their vectors, in which the `asked` words are looked up.

    Words with the same `key` are looked up as the first of them.
    """

    def __init__(
        self,
        words: Sequence[str],
        vectors: Float[np.ndarray, "words dim"],
        asked: Iterable[str],
        key: Callable[[str], str] = without_case,
    ):
        self.words, self.vectors = words[:MAX_WORDS], vectors[:MAX_WORDS]
        self._key = key
        self._spellings: dict[str, list[int]] = {without_case(word): [] for word in asked}
        self._rows: dict[str, int] = {}
        for row, word in enumerate(self.words):
            spellings = self._spellings.get(without_case(word))
            if spellings is not None:
                spellings.append(row)
                self._rows.setdefault(key(word), row)

    @classmethod
    def of_words_alone(cls, words: Iterable[str], model: Model, layer: int) -> "Lexicon":
        """Each word as a text of its own, as written. One with an unknown piece has no vector."""
        distinct = list(dict.fromkeys(words))
        vocabulary = model.stored.vocabulary
        unknown = vocabulary.entries[vocabulary.unknown] if vocabulary else None
        results = model.stream((Words([word]) for word in distinct), layers=layer, unit="piece")
        known = {
            word: result.vectors.mean(axis=0)
            for word, result in zip(distinct, results, strict=True)
            if result.words and unknown not in result.words
        }
        vectors = np.array(list(known.values()), np.float32).reshape(-1, model.dim)
        return cls(list(known), vectors, distinct, key=str)

    def __contains__(self, word: str) -> bool:
        return self._key(word) in self._rows

    def rows(self, words: Iterable[str]) -> list[int]:
        return [self._rows[self._key(word)] for word in words]

    def spellings(self, word: str) -> list[int]:
        """The rows of a word in all its letter cases."""
        return self._spellings[without_case(word)]


def word_test_scores(
    test: list[Pair] | Sections, model: Model | WordVectors, name: str, layer: int | None = None
) -> dict[str, Any]:
    """`name` is the test's, for messages. `layer` is a contextual model's, by default the last."""
    if isinstance(test, dict):
        words = [word for section in test.values() for question in section for word in question]
        return analogy_scores(test, _lexicon(model, words, layer), name)
    words = [word for pair in test for word in pair[:2]]
    return similarity_scores(test, _lexicon(model, words, layer), name)


def _lexicon(model: Model | WordVectors, words: list[str], layer: int | None) -> Lexicon:
    """Static vectors have words of their own. A contextual model is given those of the test."""
    table: WordVectors | None = word_table(model.runner) if isinstance(model, Model) else model
    if not table:
        assert isinstance(model, Model)
        return Lexicon.of_words_alone(words, model, -1 if layer is None else layer)
    if layer is not None:
        raise ConfigError("'layer' is for contextual models. These words have one vector each.")
    return Lexicon(*table, words)


def similarity_scores(pairs: Sequence[Pair], lexicon: Lexicon, name: str) -> dict[str, Any]:
    """How well the cosines follow the ratings, over the pairs whose words are both known."""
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
    coverage = {"coverage": len(known) / len(pairs), "pairs": len(pairs)}
    return correlations(ratings, cosines) | coverage


def analogy_scores(sections: Sections, lexicon: Lexicon, name: str) -> dict[str, Any]:
    """The share of right answers, over the questions whose four words are known."""
    questions = [question for section in sections.values() for question in section]
    known = [q for q in dict.fromkeys(questions) if all(word in lexicon for word in q)]
    if not known:
        raise _none_known(name, "analogy", [word for q in questions for word in q], lexicon)
    is_right: dict[Analogy, bool] = {}
    with Progress("Analogies", len(known)) as progress:
        for start in range(0, len(known), _BLOCK_QUESTIONS):
            block = known[start : start + _BLOCK_QUESTIONS]
            for question, row in zip(block, _answers(block, lexicon), strict=True):
                is_right[question] = _is_right(question, row, lexicon)
            progress.advance(len(block))

    def rates(asked: list[Analogy]) -> dict[str, Any]:
        marks = [is_right[question] for question in asked if question in is_right]
        accuracy = sum(marks) / len(marks) if marks else None
        return {"accuracy": accuracy, "coverage": len(marks) / len(asked), "questions": len(asked)}

    scores = rates(questions) | {"candidates": len(lexicon.words)}
    groups: Sections = defaultdict(list)
    for section, asked in sections.items():
        groups["syntactic" if section.startswith(_SYNTACTIC) else "semantic"] += asked
    if "syntactic" in groups:  # Otherwise the file does not name its sections so.
        for group, asked in groups.items():
            scores |= {f"{group}_{key}": value for key, value in rates(asked).items()}
    scores["sections"] = {title: rates(asked) for title, asked in sections.items() if title}
    return scores


def _none_known(name: str, item: str, words: list[str], lexicon: Lexicon) -> InputError:
    lacking = [word for word in dict.fromkeys(words) if word not in lexicon]
    if not lacking:
        return InputError(f"{name} has no {item} in it.")
    return InputError(
        f"{name} has no {item} whose words the model knows. It lacks {len(lacking):,} of the"
        f" {len(set(words)):,} words, such as {', '.join(f'{w!r:.40}' for w in lacking[:3])}."
        " Use a test in the model's language, or a model with more words."
    )


def _answers(questions: Sequence[Analogy], lexicon: Lexicon) -> Int[np.ndarray, " questions"]:
    """The row nearest to b - a + c, other than those three in any letter case. -1 for none.

    That is the row with the highest cos(b) - cos(a) + cos(c). Questions share most of their
    words, so one matmul gives all their cosines with a block of the candidates.
    """
    words = list(dict.fromkeys(word for question in questions for word in question[:3]))
    indices = {word: index for index, word in enumerate(words)}
    a, b, c = np.array([[indices[word] for word in question[:3]] for question in questions]).T
    units = unit_length(lexicon.vectors[lexicon.rows(words)])
    spelled = [(index, row) for index, word in enumerate(words) for row in lexicon.spellings(word)]
    own_words, own_rows = np.array(spelled).T

    best_rows = np.full(len(questions), -1)
    best_scores = np.full(len(questions), -np.inf, np.float32)
    width = max(_BLOCK_COSINES // (len(questions) + len(words) + units.shape[1]), 1)
    for start in range(0, len(lexicon.vectors), width):
        candidates = lexicon.vectors[start : start + width]
        cosines = units @ unit_length(candidates).T
        opposites = -cosines
        # A score of minus infinity rules out the question's own words.
        is_here = (start <= own_rows) & (own_rows < start + width)
        for terms in (cosines, opposites):
            terms[own_words[is_here], own_rows[is_here] - start] = -np.inf
        cosines[:, ~candidates.any(axis=1)] = -np.inf  # A zero vector has no direction.

        scores = cosines[b]
        scores += opposites[a]
        scores += cosines[c]
        rows = scores.argmax(axis=1)
        highest = scores[np.arange(len(rows)), rows]
        is_better = highest > best_scores
        best_rows[is_better] = start + rows[is_better]
        best_scores[is_better] = highest[is_better]
    return best_rows


def _is_right(question: Analogy, found: int, lexicon: Lexicon) -> bool:
    """As in gensim, other spellings of the question's own words can crowd the answer out."""
    if found not in lexicon.spellings(question.answer):
        return False
    rows = lexicon.rows(question[:3])
    a, b, c = units = unit_length(lexicon.vectors[rows])
    others = {row for word in question[:3] for row in lexicon.spellings(word)} - set(rows)
    scores = unit_length(lexicon.vectors[[found, *others]]) @ (b - a + c)
    have_directions = units.any(axis=1).all()
    return bool(have_directions and (scores[1:] > scores[0]).sum() < _TRIES)
