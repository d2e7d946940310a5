"""The training and held-out examples of a fine-tuning run."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import ConfigError
from jaxemb.formats.records import RecordOptions
from jaxemb.formats.sources import find_sources
from jaxemb.tasks.examples import Example
from jaxemb.tasks.kinds import KINDS
from jaxemb.tasks.settings import FinetuneConfig

_LEAST_FOR_HOLDOUT = 20


class TaskData(NamedTuple):
    spec: TaskSpec
    """All of the task that follows from the config and the data."""
    train: list[Example]
    held_out: list[Example]
    summary: str

    def fingerprint(self) -> str:
        content = [
            [[e.text, e.others, e.label, e.predicate] for e in examples]
            for examples in (self.train, self.held_out)
        ]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _sources(given: str | Sequence[str]) -> list[str]:
    return find_sources([given] if isinstance(given, str) else given)


def read_task_data(config: FinetuneConfig) -> TaskData:
    task, data = config.task, config.data
    if not data.train:
        raise ConfigError("There are no examples to read. Set data.train=FILE.")
    kind = KINDS[task.kind]
    described = {"kind": task.kind, "hub_class": kind.hub_class, "length": data.length or 512}
    spec = TaskSpec.parse(described | task.own_settings(), "task")
    reader = kind.Reader(spec, data.options, labelled=True)
    train = list(reader.read(_sources(data.train)))
    assert reader.columns
    text, pair, label = reader.columns
    columns = RecordOptions(
        column=text,
        pair_column=pair,
        label_column=label,
        header=data.header,
        skip_labels=data.skip_labels,
        pretokenized=data.pretokenized,
    )
    if len({bool(example.others) for example in train}) > 1:
        raise ConfigError("data.train: some files hold pairs of texts, and some do not.")
    spec = spec.replace(columns=columns, pairs=bool(train[0].others))
    summary = f"text from '{text}'{f' and {pair!r}' if pair else ''}, labels from '{label}'"

    # Before any are set aside, so that a rare label is known on both sides.
    spec = kind.for_training(spec, train)
    if remark := kind.describe(spec, train):
        summary += f" ({remark})"
    if data.eval:
        held_out = list(kind.Reader(spec, data.options, True).read(_sources(data.eval)))
    else:
        train, held_out = _split(train, data.holdout * (len(train) >= _LEAST_FOR_HOLDOUT))
    train = train[: data.limit]
    origin = "" if data.eval or not held_out else " from data.train"
    summary = f"{len(train):,} examples, and {len(held_out):,} held out{origin}: {summary}."
    return TaskData(spec, train, held_out, summary)


def _split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """The same split for every seed. Examples of one article, or of one text, stay together."""
    for key in (lambda example: example.source or example.text, lambda example: example.text):
        groups = [hashlib.sha256(ascii(key(example)).encode()).digest() for example in examples]
        if len(distinct := sorted(set(groups))) >= _LEAST_FOR_HOLDOUT // 2:
            break
    held = set(distinct[: min(round(share * len(distinct)), len(distinct) - 1)])
    sides: tuple[list[Example], list[Example]] = [], []
    for example, group in zip(examples, groups, strict=True):
        sides[group in held].append(example)
    return sides
