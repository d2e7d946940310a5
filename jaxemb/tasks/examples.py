"""A task's examples, from files or from Python values."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import display_name, read_lines
from jaxemb.formats.records import SAMPLE_ROWS, RecordOptions, read_records
from jaxemb.formats.sources import can_reread, format_of, read_texts
from jaxemb.formats.tables import Record, as_text, find_column
from jaxemb.formats.tagged import read_tagged
from jaxemb.tasks.columns import Columns, choose_columns, header_names

Passage = str | tuple[str, ...]
"""A string, or its words."""
_CHOICE = re.compile(r"(ending|choice|option)[ _]?\d+", re.IGNORECASE)


class Answer(NamedTuple):
    text: str
    start: int


@dataclass(frozen=True)
class Example:
    where: str
    text: Passage
    others: tuple[Passage, ...] = ()
    """The second text of a pair, a question's context, or the choices."""
    label: Any = None
    """As written: a string, a tag for each word, or a question's answers."""
    predicate: int | None = None
    id: str | None = None
    source: str | None = None
    """What it shares with the examples that must stay on its side of a split."""
    places: Sequence[str] = ()

    def word_places(self) -> Sequence[str]:
        """Where each tagged word was."""
        return self.places or [self.where] * len(self.label)


def as_string(passage: Passage) -> str:
    return passage if isinstance(passage, str) else " ".join(passage)


class ExampleReader:
    """Reads with `options` as given, and tries the columns of the model's training for the rest."""

    def __init__(self, spec: TaskSpec, options: RecordOptions, labelled: bool):
        self._spec, self._labelled = spec, labelled
        usual = {
            key: getattr(spec.columns, key) for key in ("header", "skip_labels", "pretokenized")
        }
        self._options = options.replace(**{k: getattr(options, k) or v for k, v in usual.items()})
        self.columns: Columns | None = None
        """Those of the last source that was read."""

    def read(self, sources: Iterable[str]) -> Iterator[Example]:
        for source in sources:
            count = 0
            for example in self._examples(*self._records(source)):
                count += 1
                yield example
            if not count:
                raise InputError(f"{display_name(source)} holds no examples.")

    def convert(self, inputs: Iterable[Any]) -> Iterator[Example]:
        for number, given in enumerate(inputs):
            record = Record(f"Input {number}", self._as_fields(given))
            options = self._options if isinstance(given, Mapping) else RecordOptions()
            yield from self._examples(iter([record]), options)

    def _as_fields(self, given: Any) -> dict[str, Any]:
        spec = self._spec
        if isinstance(given, Mapping):
            return dict(given)
        takes_two = spec.pairs or spec.kind in ("question_answering", "multiple_choice")
        may_be_two = takes_two or (spec.pairs is None and isinstance(given, tuple))
        if spec.kind != "tagging" and may_be_two and isinstance(given, tuple | list):
            second = "choices" if spec.kind == "multiple_choice" else "text_pair"
            if len(given) == 2:
                return {"text": given[0], second: given[1]}
        return {"text": list(given) if isinstance(given, tuple) else given}

    def _records(self, source: str) -> tuple[Iterator[Record], RecordOptions]:
        """The records, and the options that are left for choosing among their fields."""
        spec, options = self._spec, self._options
        kind = format_of(source, options)
        if spec.kind == "tagging" and self._is_conll(source, kind):
            tagged = read_tagged(source, options, kind == "conllu", spec.predicates)
            return tagged, RecordOptions()
        if kind in ("conll", "conllu"):
            texts = enumerate(read_texts(source, options), 1)
            plain = (Record(f"{source}, sentence {n}", {"text": text}) for n, text in texts)
            return plain, RecordOptions()
        is_table = self._labelled or bool(spec.pairs) or spec.kind == "question_answering"
        known = [*options.named, *header_names(spec)]
        return read_records(source, options, known, is_table), options

    def _is_conll(self, source: str, kind: str) -> bool:
        """CoNLL files go by all sorts of names."""
        if kind not in ("text", "tsv") or self._options.format or not can_reread(source):
            return kind in ("conll", "conllu")
        head = list(itertools.islice(read_lines(source, self._options.encoding), 20))
        if any(sum(" " in cell.strip() for cell in line.split("\t")) > 1 for line in head):
            return False  # a sentence a row
        first = next(filter(str.strip, head), "")
        return self._labelled or self._spec.predicates or first.startswith("-DOCSTART-")

    def _examples(self, records: Iterator[Record], options: RecordOptions) -> Iterator[Example]:
        sample, skipped, blank = list(itertools.islice(records, SAMPLE_ROWS)), 0, []
        if not sample:
            return
        columns = self.columns = choose_columns(sample, self._spec, options, self._labelled)
        for record in itertools.chain(sample, records):
            example = self._example(record, columns)
            if isinstance(example.label, str) and example.label in options.skip_labels:
                skipped += 1
                continue
            texts = map(as_string, (example.text, *example.others))
            if self._labelled and not all(map(str.strip, texts)):
                blank.append(example.where)
            yield example
        if blank:
            warn(f"{len(blank):,} row(s) have a label but an empty text. The first: {blank[0]}.")
        if skipped:
            marks = " or ".join(map(repr, options.skip_labels))
            warn(f"{skipped:,} row(s) are marked {marks} for no label, and were left out.")

    def _example(self, record: Record, columns: Columns) -> Example:
        kind, (where, fields, places) = self._spec.kind, record
        text = self._passage(_field(record, columns.text), where)
        others = [self._passage(_field(record, columns.pair), where)] if columns.pair else []
        label = _field(record, columns.label) if columns.label else None
        more: dict[str, Any] = {"source": _optional(fields, "title")}
        if (name := _optional(fields, "id")) is not None:
            more["id"] = str(name)
        if kind == "tagging":
            if columns.label or self._spec.predicates:
                text = tuple(text.split()) if isinstance(text, str) else text
            label = _tags(label, text, where) if columns.label else None
            predicate = _predicate(record, text) if self._spec.predicates else None
            more |= {"predicate": predicate, "places": places}
        elif kind == "question_answering":
            others[0] = context = as_string(others[0])
            label = _answers(label, context, record) if columns.label else None
        elif columns.label:
            label = _label(label, where)
        if kind == "multiple_choice":
            others = [self._passage(choice, where) for choice in _choices(record)]
        return Example(where, text, tuple(others), label, **more)

    def _passage(self, value: Any, where: str) -> Passage:
        text = as_text(value, where)
        words = text.split() if self._options.pretokenized and isinstance(text, str) else text
        return words if isinstance(words, str) else tuple(words)


def _field(record: Record, name: str) -> Any:
    if name not in record.fields:
        raise InputError(f"{record.where}: there is no '{name}'.")
    return record.fields[name]


def _optional(fields: dict[str, Any], name: str) -> Any:
    found = find_column(list(fields), [name])
    return list(fields.values())[found[0]] if found else None


def _label(value: Any, where: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{where}: expected one label, not {value!r:.60}.")
    label = "" if value is None else str(value).strip()
    if not label:
        raise InputError(f"{where}: the label is missing. Give it one, or remove the row.")
    return re.sub(r"^([-+]?\d+)[.,]0$", r"\1", label)  # as spreadsheets may write a whole number


def _tags(value: Any, words: Passage, where: str) -> tuple[str, ...]:
    tags = value if isinstance(value, list) else str(value or "").split()
    if len(tags) != len(words):
        raise InputError(f"{where}: {len(words)} word(s), but {len(tags)} tag(s).")
    return tuple(_label(tag, where) for tag in tags)


def _predicate(record: Record, words: Passage) -> int:
    index = str(_optional(record.fields, "predicate")).strip()
    if not index.isdecimal() or int(index) >= len(words):
        raise InputError(f"{record.where}: 'predicate' must be the place of a word, from 0.")
    return int(index)


def _answers(value: Any, context: str, record: Record) -> tuple[Answer, ...]:
    """From SQuAD's list of objects, its columns turned into lists, or bare strings."""
    try:
        if isinstance(value, dict):
            found = list(zip(value["text"], value["answer_start"], strict=True))
        else:
            start = _optional(record.fields, "answer_start")
            found = [
                (given["text"], given["answer_start"])
                if isinstance(given, dict)
                else (given, start)
                for given in (value if isinstance(value, list) else [value])
            ]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{record.where}: an answer needs 'text' and 'answer_start'.") from None
    written = ((str(text).strip(), str(start)) for text, start in found if text is not None)
    return tuple(_located(text, start, context, record.where) for text, start in written if text)


def _located(text: str, start: str, context: str, where: str) -> Answer:
    """At the start given, or else at the first place where it is not inside a longer word."""
    if start.isdecimal() and context.startswith(text, int(start)):
        return Answer(text, int(start))
    if text not in context:
        raise InputError(f"{where}: the answer {text!r:.60} is not in the context.")
    whole = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
    return Answer(text, whole.start() if whole else context.find(text))


def _choices(record: Record) -> list[Any]:
    choices = _optional(record.fields, "choices")
    if not isinstance(choices, list | tuple):
        opening = _optional(record.fields, "sent2")  # SWAG's endings go on from this
        cells = (cell for name, cell in record.fields.items() if _CHOICE.fullmatch(name.strip()))
        choices = [f"{opening} {cell}" if opening else cell for cell in cells]
    if len(choices) < 2:
        raise InputError(
            f"{record.where}: expected a list of 'choices', or columns such as choice0 and choice1."
        )
    return list(choices)
