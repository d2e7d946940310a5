"""The training and held-out examples of a fine-tuning run."""

import hashlib
import json
from typing import NamedTuple

from jaxemb.checkpoint.label_types import label_values, type_of_labels
from jaxemb.checkpoint.migrations import label_as_fingerprinted
from jaxemb.checkpoint.task_spec import LabelType, TaskSpec
from jaxemb.errors import ConfigError
from jaxemb.formats.inputs import find_inputs
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.readers.tables import parquet
from jaxemb.formats.reading import RecordOptions
from jaxemb.tasks.data.example_reader import ExampleReader, sample_of
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.data.preview import preview
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.kinds import KINDS

_LEAST_FOR_HOLDOUT = 20


class TaskData(NamedTuple):
    spec: TaskSpec
    """All of the task that follows from the config and the data."""
    train: list[Example]
    held_out: list[Example]
    summary: str
    """What was read, with the first example."""

    def fingerprint(self) -> str:
        def label(example: Example) -> object:
            is_legacy = self.spec.legacy_labels
            return label_as_fingerprinted(example.label) if is_legacy else example.label

        content = [
            [[e.text, e.others, label(e), e.predicate, *e.sentence_ends] for e in examples]
            for examples in (self.train, self.held_out)
        ]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def read_task_data(config: FinetuneConfig, begun: TaskSpec | None = None) -> TaskData:
    """`begun` is that of a run that an earlier release began, whose columns are not in doubt."""
    task, data = config.task, config.data
    if not data.train:
        raise ConfigError("There are no examples to read. Set data.train=FILE.")
    kind = KINDS[task.kind]
    described = {"kind": task.kind, "hub_class": kind.hub_class, "length": data.length or 512}
    described["legacy_labels"] = config.legacy.labels
    spec = TaskSpec.parse(described | task.own_settings(), "task")
    if begun:
        spec = spec.replace(columns=begun.columns)
    reader = kind.Reader(spec, data.options, labelled=True)
    sources = find_inputs(data.train, "files")
    train = list(reader.read(sources))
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
    is_ordered, spec = bool(spec.labels), kind.for_training(spec, train)
    if spec.labels and not is_ordered and not spec.legacy_labels:
        names = parquet.class_names(str(sources[-1]), str(label))
        if names and not any(map(str.isdecimal, names)):  # or else a number could mean either
            spec = kind.for_training(spec.replace(labels=names, numbered_labels=names), train)
    declared = [x for x in kind.declared_labels(reader, sources[-1]) if x not in data.skip_labels]
    if spec.labels and not is_ordered and set(spec.labels) <= set(declared):
        spec = spec.replace(labels=declared)
    if spec.labels:
        spec = spec.replace(label_type=data.label_type or _label_type(reader, sources))
        label_values(spec.labels, spec.label_type)  # which refuses a type that does not fit
    first = preview(train[0], reader.columns)
    if remark := kind.describe(spec, train):
        summary += f" ({remark})"
    if data.eval:
        held_out = list(kind.Reader(spec, data.options, True).read(find_inputs(data.eval, "files")))
    else:
        train, held_out = _split(train, data.holdout * (len(train) >= _LEAST_FOR_HOLDOUT))
    train = train[: data.limit]
    origin = "" if data.eval or not held_out else " from data.train"
    summary = (
        f"{len(train):,} examples, and {len(held_out):,} held out{origin}: {summary}.\n{first}"
    )
    return TaskData(spec, train, held_out, summary)


def _label_type(reader: ExampleReader, sources: list[str]) -> LabelType:
    """That of the cells of a table in memory. A file's labels are text."""
    if not all(isinstance(source, MemorySource) for source in sources):
        return "str"
    assert reader.columns
    records = sample_of(reader.records(sources[-1])[0])
    labels = (record.fields.get(str(reader.columns.label)) for record in records)
    return type_of_labels(x for x in labels if str(x) not in reader.options.skip_labels)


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
