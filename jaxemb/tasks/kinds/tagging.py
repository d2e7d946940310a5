"""A label for each word: parts of speech, entities, or a predicate's roles."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NotRequired, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import model_validator

from jaxemb.batching.windows import make_windows
from jaxemb.checkpoint.task_spec import HubClass, TaskSpec, Value
from jaxemb.errors import ConfigError, InputError, warn
from jaxemb.layers.basic import apply
from jaxemb.models.architecture import Params
from jaxemb.models.heads.crf import CRF, best_path
from jaxemb.tasks.data.clitics import Part, one_entity_a_word, word_parts
from jaxemb.tasks.data.examples import Example, Passage
from jaxemb.tasks.data.labels import Labels, find_labels, in_order
from jaxemb.tasks.data.tag_reader import TagReader, Tags
from jaxemb.tasks.items import HeadScores, Item, Outputs, TaskBatch, Tokenized
from jaxemb.tasks.kinds.kind import Kind, Prediction, class_loss, softmax
from jaxemb.tasks.metrics.scores import Rates, Scores, classification_scores, micro_scores
from jaxemb.tasks.metrics.tag_schemes import are_span_tags, forbidden_transitions, to_iob2, to_spans
from jaxemb.tasks.task_config import WeightedConfig
from jaxemb.text.words import Text, as_string, normal_form
from jaxemb.training.loss import Score


class TaggingConfig(WeightedConfig):
    predicates: bool = False
    crf: bool = False

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.crf and self.class_weights:
            raise ValueError("a CRF scores whole sentences, so it takes no task.class_weights")
        return self


class Entity(TypedDict):
    label: str
    text: str
    start: int
    end: int
    score: float


class Tagged(TypedDict):
    text: str
    words: Sequence[str]
    spans: list[tuple[int, int]]
    tags: list[str]
    scores: list[float]
    predicate: NotRequired[int]
    entities: NotRequired[list[Entity]]


class Tagging(Kind[Tags, list[str], Tagged]):
    """A word is read at its first piece. Spans in any scheme are learnt and reported in IOB2."""

    Config, Reader = TaggingConfig, TagReader
    hub_class = HubClass("TokenClassification")
    decoder_names = ("crf",)
    config: TaggingConfig

    @classmethod
    def for_training(cls, spec: TaskSpec, examples: Sequence[Example[Tags]]) -> TaskSpec:
        if are_span_tags(spec.labels):
            completed = dict.fromkeys([*spec.labels, *_iob2_tags(_span_labels(spec.labels))])
            return spec.replace(labels=tuple(completed))
        if spec.labels:
            return spec
        if are_span_tags(tag for example in examples for tag in example.label):
            uses = ((tag[2:], where) for tag, where in _uses(examples) if tag.upper() != "O")
            return spec.replace(labels=_iob2_tags(find_labels(uses, spec.legacy_labels)))
        tags = find_labels(_uses(examples), spec.legacy_labels)
        _check_for_stray_tags(tags, examples)
        if len(examples) >= 20 and all(len(example.label) == 1 for example in examples):
            warn("Every example has one word. With a word a line, use CoNLL's layout.")
        return spec.replace(labels=tags)

    @classmethod
    def brief(cls, prediction: Tagged) -> Prediction:
        if "entities" not in prediction:
            return {"text": " ".join(map("{}/{}".format, prediction["words"], prediction["tags"]))}
        entities = (f"{entity['text']} ({entity['label']})" for entity in prediction["entities"])
        return {"text": prediction["text"], "entities": ", ".join(entities)}

    @classmethod
    def with_values(cls, prediction: Tagged, values: Mapping[str, Value]) -> Prediction:
        if missing := set(prediction["tags"]) - values.keys():
            raise ConfigError(
                f"Spans are predicted in IOB2, and the model has no number for {min(missing)}."
                " Set data.label_type=str."
            )
        return {**prediction, "tags": [values[tag] for tag in prediction["tags"]]}

    def adapt_to_labels(self, gold: Sequence[list[str]]) -> None:
        self.class_weights = self.config.softmax_weights(Counter(itertools.chain(*gold)))

    def text_of(self, passage: Passage) -> Text:
        """Always a list of words, as in training: many tokenizers mark a space before each."""
        return Text.of([part.text for part in word_parts(passage, self._has_spans)])

    def init_decoder(self, key: jax.Array) -> Params:
        if not self.spec.crf:
            return {}
        ids = jnp.zeros((1, 1), jnp.int32)
        return {"crf": CRF().init(key, jnp.zeros((1, 1, self.outputs)), ids, ids)["params"]}

    @functools.cached_property
    def _has_spans(self) -> bool:
        return are_span_tags(self.spec.labels)

    @functools.cached_property
    def _span_labels(self) -> Labels:
        return Labels(_span_labels(self.spec.labels), merges_codes=self.spec.legacy_labels)

    @functools.cached_property
    def _penalties(self) -> np.ndarray:
        penalty = 1e6 if self._has_spans else 0.0
        return penalty * forbidden_transitions(self.spec.labels)

    @property
    def metrics(self) -> Sequence[str]:
        return ("f1", "accuracy") if self._has_spans else ("accuracy", "macro_f1", "matthews")

    def gold(self, example: Example[Tags]) -> list[str]:
        tags = list(map(self._known, example.label, _word_locations(example)))
        return to_iob2(tags) if self._has_spans else tags

    def _known(self, tag: str, where: str) -> str:
        number = self.labels.find(tag)
        if number is not None:
            return self.spec.labels[number]
        # It may be of another scheme.
        if self._has_spans and are_span_tags([tag, *self.spec.labels]):
            number = self._span_labels.find(tag[2:])
            if number is not None:
                return tag[:2] + self._span_labels.names[number]
        raise self.labels.unseen(tag, where)

    def items(self, example: Example[Tags], tokens: Tokenized, with_targets: bool) -> list[Item]:
        template = self.template
        ids, _, word_ranges = tokens[example.text]
        word_starts = word_ranges[:, 0]
        if example.predicate is not None:
            bounds = word_ranges[example.predicate]
            ids = np.insert(ids, bounds, template.mark)
            word_starts = word_starts + np.searchsorted(bounds, word_starts, side="right")
        if with_targets:
            numbers = [self.labels.number(tag, example.where) for tag in self.gold(example)]

        items = []
        room = template.room(self.spec.length)
        for seen, kept in make_windows(len(ids), room, word_starts, template.causal):
            words = slice(*np.searchsorted(word_starts, [kept.start, kept.stop]))
            positions = word_starts[words] - seen.start + len(template.before)
            targets = np.array(numbers[words], np.int32) if with_targets else None
            items.append(Item([template.segment(ids[seen])], positions, targets))
        return items

    def loss(self, scores: HeadScores, batch: TaskBatch, decoder: Params) -> Score:
        tags, groups = batch["targets"], batch["groups"]
        if not self.spec.crf:
            return class_loss(scores, batch, self.class_weights)
        losses = apply(CRF(), decoder["crf"], scores, tags, groups)
        return Score(losses.sum(), jnp.sum(groups > 0))

    def decode(self, example: Example[Tags], outputs: Outputs, decoder: Params) -> Tagged:
        scores = np.concatenate([scores for _, scores in outputs])
        path = scores.argmax(axis=1).tolist()
        if self.spec.crf and path:
            path = best_path(scores, decoder["crf"]["transitions"] - self._penalties)
        probabilities = softmax(scores)[np.arange(len(path)), path].tolist()
        tags = [self.spec.labels[number] for number in path]
        string = as_string(example.text)
        parts = word_parts(example.text, self._has_spans)
        if self._has_spans:
            tags = to_iob2(one_entity_a_word(parts, to_iob2(tags)))

        spans, chosen = [], []
        for _, group in itertools.groupby(range(len(parts)), lambda index: parts[index].word):
            indices = list(group)
            spans.append((parts[indices[0]].span[0], parts[indices[-1]].span[1]))
            # A word has the tag of its first part that is in an entity, if any is.
            chosen.append(next((index for index in indices if tags[index] != "O"), indices[0]))
        tagged = Tagged(
            text=string,
            words=[string[start:end] for start, end in spans],
            spans=spans,
            tags=[tags[index] for index in chosen],
            scores=[probabilities[index] for index in chosen],
        )
        if example.predicate is not None:
            tagged["predicate"] = example.predicate
        if self._has_spans:
            tagged["entities"] = list(_entities(string, parts, tags, probabilities))
        return tagged

    def score(self, predictions: Sequence[Tagged], gold: Sequence[list[str]]) -> Scores:
        # In IOB2 no span runs on into the next sentence, so the sentences can be joined.
        predicted = [tag for prediction in predictions for tag in prediction["tags"]]
        true = [tag for tags in gold for tag in tags]
        tag_scores = classification_scores(predicted, true)
        words = [word for prediction in predictions for word in prediction["words"]]
        unseen = self._unseen_scores(words, predicted, true)
        if not self._has_spans:
            return Scores(tag_scores.overall | unseen, tag_scores.classes)
        found, wanted = set(to_spans(predicted)), set(to_spans(true))
        counts = [Counter(s.label for s in spans) for spans in (found & wanted, found, wanted)]
        overall, classes = micro_scores(*counts)
        return Scores(overall | {"accuracy": tag_scores.overall["accuracy"]} | unseen, classes)

    def _unseen_scores(self, words: list[str], predicted: list[str], true: list[str]) -> Rates:
        """On the words that training did not see. Only a model that lists its words can tell."""
        seen = set(map(normal_form, self.spec.words))
        if not seen:
            return {}
        tagged = zip(words, predicted, true, strict=True)
        right = [tag == truth for word, tag, truth in tagged if normal_form(word) not in seen]
        if not right:
            return {}
        return {"unseen_accuracy": sum(right) / len(right), "unseen_share": len(right) / len(words)}


def _entities(
    string: str, parts: list[Part], tags: list[str], probabilities: list[float]
) -> Iterator[Entity]:
    for label, first, stop in to_spans(tags):
        start, end = parts[first].span[0], parts[stop - 1].span[1]
        score = float(np.mean(probabilities[first:stop]))
        yield Entity(label=label, text=string[start:end], start=start, end=end, score=score)


def _span_labels(tags: Iterable[str]) -> tuple[str, ...]:
    return in_order(tag[2:] for tag in tags if tag.upper() != "O")


def _iob2_tags(labels: Sequence[str]) -> tuple[str, ...]:
    return ("O", *(f"{letter}-{label}" if label else letter for label in labels for letter in "BI"))


def _check_for_stray_tags(tags: Sequence[str], examples: Sequence[Example[Tags]]) -> None:
    """One slip, such as a zero for O, would turn spans into plain tags."""
    odd = {tag for tag in tags if tag.upper() != "O" and not are_span_tags([tag])}
    if len(odd) < sum(are_span_tags([tag]) for tag in tags):
        for tag, where in _uses(examples):
            if tag in odd:
                raise InputError(
                    f"{where}: the other tags mark spans, and {tag!r:.60} does not."
                    " If they are plain tags, list them all as task.labels."
                )


def _uses(examples: Sequence[Example[Tags]]) -> Iterator[tuple[str, str]]:
    """Every word's tag, with where it is."""
    for example in examples:
        yield from zip(example.label, _word_locations(example), strict=True)


def _word_locations(example: Example[Tags]) -> Sequence[str]:
    return example.word_locations or [example.where] * len(example.label)
