"""Coreference: which spans of a document mention the same entity."""

import itertools
from collections.abc import Sequence
from typing import TypedDict

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxemb.batching.windows import disjoint_window_bounds
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import InputError, warn
from jaxemb.formats.readers.conll.sentences import MAX_DOCUMENT_WORDS
from jaxemb.models.architecture import Params
from jaxemb.models.heads.span_pruning import IMPOSSIBLE
from jaxemb.models.heads.span_ranker import (
    Ranking,
    SpanRanker,
    SpanRankerConfig,
    take_by_row,
    with_no_antecedent,
)
from jaxemb.tasks.data.clitics import word_parts
from jaxemb.tasks.data.cluster_reader import ClusterReader, Clusters
from jaxemb.tasks.data.examples import Example, Passage
from jaxemb.tasks.data.labels import abridged
from jaxemb.tasks.items import Item, TaskBatch, Tokenized
from jaxemb.tasks.kinds.kind import Kind, Prediction
from jaxemb.tasks.metrics.scores import Scores, coreference_scores
from jaxemb.tasks.row_layouts import DocumentRows, Packing
from jaxemb.tasks.task_config import TaskConfig
from jaxemb.text.words import Span, Text, as_string
from jaxemb.training.loss import Score

# Data that leaves singletons out may have a few by mistake. Data that marks them has mostly those.
_MIN_SINGLETON_SHARE = 0.05
_SHOWN_CHARACTERS, _SHOWN_CLUSTERS, _SHOWN_MENTIONS = 60, 8, 5


class CoreferenceConfig(TaskConfig, SpanRankerConfig):
    singletons: bool | None = None
    """Whether to predict entities with one mention. By default, if the training data marks them."""


class Mention(TypedDict):
    text: str
    start: int
    end: int


class Clustered(TypedDict):
    text: str
    clusters: list[list[Mention]]


class Coreference(Kind[Clusters, list[list[Span]], Clustered]):
    """A word is read at its first piece. A mention is known by its offsets in characters."""

    Config, Reader = CoreferenceConfig, ClusterReader
    config: CoreferenceConfig

    @classmethod
    def for_training(cls, spec: TaskSpec, examples: Sequence[Example[Clusters]]) -> TaskSpec:
        config = CoreferenceConfig.stored_in(spec)
        sizes = _entity_sizes(examples)
        _warn_of_unreachable(examples, config.max_span_words)
        if config.singletons is not None:
            return spec
        return spec.replace(singletons=sizes.count(1) > _MIN_SINGLETON_SHARE * len(sizes))

    @classmethod
    def for_scoring(cls, spec: TaskSpec, examples: Sequence[Example[Clusters]]) -> TaskSpec:
        _entity_sizes(examples)
        return spec

    @classmethod
    def describe(cls, spec: TaskSpec, examples: Sequence[Example[Clusters]]) -> str:
        sizes = _entity_sizes(examples)
        will = "will" if CoreferenceConfig.stored_in(spec).singletons else "will not"
        return (
            f"{sum(sizes):,} mentions of {len(sizes):,} entities, {sizes.count(1):,} of them"
            f" singletons, which the model {will} predict"
        )

    @classmethod
    def brief(cls, prediction: Clustered) -> Prediction:
        clusters = []
        for cluster in sorted(prediction["clusters"], key=len, reverse=True):
            mentions = [" ".join(mention["text"].split()) for mention in cluster]
            clusters.append(abridged(mentions, _SHOWN_MENTIONS, " = "))
        text = abridged(" ".join(prediction["text"].split()), _SHOWN_CHARACTERS, "")
        return {"text": text, "clusters": abridged(clusters, _SHOWN_CLUSTERS, "; ")}

    def text_of(self, passage: Passage) -> Text:
        """With clitics apart, as in the training data: the mention in "Anna's" is "Anna"."""
        return Text.of([part.text for part in word_parts(passage, True)])

    def packing(self, shortest_row: int) -> Packing:
        return DocumentRows(self.spec.length, MAX_DOCUMENT_WORDS)

    def head(self, dropout: float, dtype: DTypeLike) -> nn.Module:
        return SpanRanker(self.config, dropout, dtype)

    @property
    def metrics(self) -> Sequence[str]:
        endings = ["with_singletons", "without_singletons"]
        if not self.config.singletons:
            endings.reverse()
        names = "mean", "muc", "b_cubed", "ceaf_e"
        return [f"{name}_f1_{ending}" for ending in endings for name in names]

    def gold(self, example: Example[Clusters]) -> list[list[Span]]:
        return in_characters(example.label, example.text)

    def items(
        self, example: Example[Clusters], tokens: Tokenized, with_targets: bool
    ) -> list[Item]:
        template = self.template
        ids, _, word_ranges = tokens[example.text]
        word_starts = word_ranges[:, 0]
        sentence_ids = _sentence_ids(example.sentence_ends, len(word_starts))
        sentence_starts = word_starts[np.diff(sentence_ids, prepend=0) > 0]
        room = template.room(self.spec.length)
        bounds = disjoint_window_bounds(len(ids), room, sentence_starts, word_starts)
        segments = [template.segment(ids[start:end]) for start, end in itertools.pairwise(bounds)]
        earlier_windows = np.searchsorted(bounds, word_starts, side="right") - 1
        positions = word_starts + len(template.before) + template.count() * earlier_windows
        targets = self._entity_table(example.label, len(word_starts)) if with_targets else None
        return [Item(segments, positions, targets, groups=sentence_ids)]

    def _entity_table(self, clusters: Clusters, words: int) -> np.ndarray:
        """At `[i, w]`, the number of the entity that words `i` to `i + w` mention, or else 0."""
        table = np.zeros((words, self.config.max_span_words), np.int32)
        for number, cluster in enumerate(clusters, 1):
            for first, last in cluster:
                if last - first < self.config.max_span_words:
                    table[first, last - first] = number
        return table

    def loss(self, scores: Ranking, batch: TaskBatch, decoder: Params) -> Score:
        """For each word: the log loss of the right antecedents, and that of being a mention."""
        spans, words = scores.spans, scores.span_scores.shape[1]
        table = jnp.asarray(batch["targets"])[:, :words]
        is_span = scores.span_scores > IMPOSSIBLE
        mention_losses = optax.sigmoid_binary_cross_entropy(scores.span_scores, table > 0)

        entities = spans.pick(table)[..., None]
        is_right = take_by_row(entities[..., 0], scores.antecedents) == entities
        is_right &= (entities > 0) & (scores.link_scores > IMPOSSIBLE)
        # Where pruning has left no right antecedent, it is right to have none.
        is_right = jnp.concatenate([~is_right.any(axis=-1, keepdims=True), is_right], axis=-1)
        links = with_no_antecedent(scores.link_scores)
        right_links = jnp.where(is_right, links, IMPOSSIBLE)
        link_losses = nn.logsumexp(links, axis=-1) - nn.logsumexp(right_links, axis=-1)
        total = Score.of(link_losses, spans.is_kept).total + Score.of(mention_losses, is_span).total
        return Score(total, jnp.sum(batch["groups"] > 0))

    def decode(
        self, example: Example[Clusters], outputs: Sequence[tuple[Item, Ranking]], decoder: Params
    ) -> Clustered:
        ((_, ranking),) = outputs
        string = as_string(example.text)
        firsts, lasts = ranking.spans.firsts.tolist(), ranking.spans.lasts.tolist()
        clusters = [
            [(firsts[span], lasts[span]) for span in chain]
            for chain in _chains(ranking)
            if len(chain) > 1 or (self.config.singletons and ranking.mention_scores[chain[0]] > 0)
        ]
        mentions = [
            [Mention(text=string[start:end], start=start, end=end) for start, end in cluster]
            for cluster in in_characters(clusters, example.text)
        ]
        return Clustered(text=string, clusters=mentions)

    def score(self, predictions: Sequence[Clustered], gold: Sequence[list[list[Span]]]) -> Scores:
        predicted = [
            [[(each["start"], each["end"]) for each in cluster] for cluster in found["clusters"]]
            for found in predictions
        ]
        return coreference_scores(predicted, gold)


def _chains(ranking: Ranking) -> list[list[int]]:
    """One document's kept spans, each in the chain of its best antecedent if that beats none."""
    chain_of: list[list[int]] = []
    for span in range(ranking.spans.is_kept.sum()):
        best = ranking.link_scores[span].argmax()
        is_linked = ranking.link_scores[span, best] > 0
        chain_of.append(chain_of[ranking.antecedents[span, best]] if is_linked else [])
        chain_of[span].append(span)
    return [chain for span, chain in enumerate(chain_of) if chain[0] == span]


def in_characters(clusters: Sequence[Sequence[tuple[int, int]]], text: Passage) -> list[list[Span]]:
    spans = [part.span for part in word_parts(text, True)]
    return [[(spans[first][0], spans[last][1]) for first, last in own] for own in clusters]


def _sentence_ids(ends: Sequence[int], words: int) -> np.ndarray:
    return np.searchsorted(ends, np.arange(words), side="right") + 1


def _entity_sizes(examples: Sequence[Example[Clusters]]) -> list[int]:
    """It is an error if there is no entity at all."""
    sizes = [len(cluster) for example in examples for cluster in example.label]
    if sizes:
        return sizes
    raise InputError(
        f"{examples[0].where}: no mention is marked in this document or in any other. In a"
        " CoNLL-2012 file they are read from the last column, or from data.label_column."
    )


def _warn_of_unreachable(examples: Sequence[Example[Clusters]], longest: int) -> None:
    count = 0
    for example in examples:
        sentences = _sentence_ids(example.sentence_ends, len(example.text))
        for first, last in itertools.chain(*example.label):
            if last - first >= longest or sentences[first] != sentences[last]:
                count += 1
    if count:
        warn(
            f"{count:,} mention(s) are longer than task.max_span_words={longest} or cross the end"
            " of a sentence. The model cannot find such mentions, and scores count them as missed."
        )
