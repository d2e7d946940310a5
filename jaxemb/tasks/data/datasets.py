"""The training and held-out examples of a fine-tuning run."""

from typing import NamedTuple

from jaxemb.checkpoint.migrations import label_as_fingerprinted
from jaxemb.checkpoint.task_spec import LabelType, TaskSpec, label_values, type_of_labels
from jaxemb.errors import ConfigError
from jaxemb.formats.inputs import find_inputs
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.readers.tables import parquet
from jaxemb.formats.reading import RecordOptions
from jaxemb.storage.cache import hash_json
from jaxemb.tasks.data.columns import Columns
from jaxemb.tasks.data.example_reader import ExampleReader, sample_of
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.data.holdout import MIN_FOR_HOLDOUT, hold_out
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.tasks.kinds import KINDS, kind_of

_SHOWN_CHARACTERS = 200


class TaskData(NamedTuple):
    spec: TaskSpec
    """All of the task that follows from the config and the data."""
    train: list[Example]
    held_out: list[Example]
    summary: str
    """What was read, with the first example."""

    def fingerprint(self) -> str:
        content = [list(map(self._content, side)) for side in (self.train, self.held_out)]
        return hash_json(content)

    def _content(self, example: Example) -> list[object]:
        label = label_as_fingerprinted(example.label) if self.spec.legacy_labels else example.label
        return [example.text, example.others, label, example.predicate, *example.sentence_ends]


def read_task_data(config: FinetuneConfig, begun: TaskSpec | None = None) -> TaskData:
    """`begun` is the spec of a run that an earlier release began. Its columns are used again."""
    task, data = config.task, config.data
    assert data.train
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
    reading = data.model_dump(include={"header", "skip_labels", "pretokenized"})
    columns = RecordOptions(column=text, pair_column=pair, label_column=label, **reading)
    if len({bool(example.others) for example in train}) > 1:
        raise ConfigError("data.train: some files hold pairs of texts, and some do not.")
    spec = spec.replace(columns=columns, pairs=bool(train[0].others))

    # This comes before any example is held out, so that a rare label is known on both sides.
    is_order_given = bool(spec.labels)
    spec = kind.for_training(spec, train)
    if spec.labels and not is_order_given:
        spec = _with_declared_order(spec, train, reader, sources[-1])
    if spec.labels:
        spec = spec.replace(label_type=data.label_type or _label_type(reader, sources))
        label_values(spec.labels, spec.label_type)  # This refuses a type that does not fit.

    summary = f"text from '{text}'{f' and {pair!r}' if pair else ''}, labels from '{label}'"
    if remark := kind.describe(spec, train):
        summary += f" ({remark})"
    summary += f".\n{preview(train[0], reader.columns)}"
    if data.eval:
        eval_reader = kind.Reader(spec, data.options, labelled=True)
        held_out = list(eval_reader.read(find_inputs(data.eval, "files")))
    else:
        train, held_out = _split(train, data.holdout)
    train = train[: data.limit]
    origin = "" if data.eval or not held_out else " from data.train"
    counts = f"{len(train):,} examples, and {len(held_out):,} held out{origin}"
    return TaskData(spec, train, held_out, f"{counts}: {summary}")


def _with_declared_order(
    spec: TaskSpec, train: list[Example], reader: ExampleReader, source: str
) -> TaskSpec:
    """The spec with its labels as the source lists them, if it does."""
    if not spec.legacy_labels:
        names = parquet.class_names(str(source), str(spec.columns.label_column))
        # If a name were a number, a number in the file could mean either.
        if names and not any(map(str.isdecimal, names)):
            named = spec.replace(labels=names, numbered_labels=names)
            spec = kind_of(spec).for_training(named, train)
    skipped = spec.columns.skip_labels
    declared = [name for name in reader.declared_labels(source) if name not in skipped]
    return spec.replace(labels=declared) if set(spec.labels) <= set(declared) else spec


def _label_type(reader: ExampleReader, sources: list[str]) -> LabelType:
    """A table in memory has labels of its cells' type. A file's labels are text."""
    if not all(isinstance(source, MemorySource) for source in sources):
        return "str"
    assert reader.columns
    records = sample_of(reader.records(sources[-1])[0])
    labels = (record.fields.get(str(reader.columns.label)) for record in records)
    return type_of_labels(x for x in labels if str(x) not in reader.options.skip_labels)


def _split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Examples of one article, or of one text, stay together."""
    groups: list[object] = [example.source or example.text for example in examples]
    if len(set(groups)) < MIN_FOR_HOLDOUT // 2:
        groups = [example.text for example in examples]
    return hold_out(examples, groups, share)


def preview(example: Example, columns: Columns) -> str:
    """An example as it was read, so that a user sees at once if a file was misunderstood."""
    parts: list[tuple[str, object]] = [(f"text ({columns.text})", example.text)]
    if columns.pair:
        parts += [(f"second text ({columns.pair})", other) for other in example.others]
    else:
        parts += [(f"choice {number}", other) for number, other in enumerate(example.others)]
    if example.predicate is not None:
        parts.append(("predicate", example.text[example.predicate]))
    if columns.label:
        parts.append((f"label ({columns.label})", example.label))
    lines = [f"  {_printable(name)}: {_shown(value)}" for name, value in parts]
    return "\n".join([f"The first example, as read from {example.where}:", *lines])


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _shown(value: object) -> str:
    """As Python writes it, so that spaces, quotes and the edges of words can be seen."""
    written = repr(list(value) if isinstance(value, tuple) else value)
    return written if len(written) <= _SHOWN_CHARACTERS else f"{written[:_SHOWN_CHARACTERS]}..."
