"""Reading sentences with a tag for each word."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import InputError
from jaxemb.formats.inputs import Data, find_inputs
from jaxemb.formats.readers.conll.sentences import check_length
from jaxemb.formats.readers.tables.cells import as_list
from jaxemb.formats.reading import RecordOptions
from jaxemb.formats.records import Record
from jaxemb.tasks.data.columns import Columns, UsualColumns
from jaxemb.tasks.data.example_reader import (
    ExampleReader,
    one_label,
    optional_field,
    required_field,
    sample_of,
)
from jaxemb.tasks.data.examples import Example, Passage

Tags = tuple[str, ...]

_LIST_START = re.compile(r"""\[(('[^']*+'|"[^"]*+"|\d++),? |np\.)""")
_ONE_WORD = ("word", "token", "form")
_MAX_LONE_SENTENCE_WORDS = 200
_SENTENCE_ID = re.compile(r"sent(ence)?[ _]?(#|id|idx|index|no\.?|num|number)?", re.IGNORECASE)


class TagReader(ExampleReader):
    usual_columns = UsualColumns(
        texts=("words", "tokens", "text", *_ONE_WORD, "sentence"),
        labels=("tags", "ner_tags", "ner", "labels", "tag", "upos", "ner_tag", "label", "pos"),
    )
    pairs = False
    tags_words = True

    def records(self, source: str) -> tuple[Iterator[Record], RecordOptions]:
        """A table has a sentence a row, or one word per row. Its empty rows come with no fields."""
        records, options = super().records(source)
        records = itertools.dropwhile(lambda record: not record.fields, records)
        sample = sample_of(records)
        records = itertools.chain(sample, records)
        rows = [row for row in sample if row.fields]
        if rows and not self.spec.predicates:
            columns = self.choose_columns(rows, options)
            key = _sentence_id_column(rows, columns)
            has_breaks = bool(key) or len(rows) < len(sample)
            if _has_a_word_a_row(rows, columns, has_breaks):
                if not has_breaks and not _is_one_sentence(rows):
                    raise InputError(
                        f"{rows[0].where}: each row is a word, and nothing separates the sentences."
                        " Put an empty row after each, or number them in a column 'sentence_id'."
                    )
                options = options.replace(column=columns.text, label_column=columns.label)
                return _sentences(records, columns, key), options
        return (record for record in records if record.fields), options

    def texts(self, record: Record, columns: Columns) -> tuple[Passage, ...]:
        """Tags and predicates count the words between spaces, so the text is split there."""
        (text,) = super().texts(record, columns)
        if isinstance(text, str) and (columns.label or self.spec.predicates):
            text = tuple(_split_cell(text, record.where))
        return (text,)

    def label(self, value: object, record: Record, texts: tuple[Passage, ...]) -> Tags:
        cell = "" if value is None else value
        tags = cell if isinstance(cell, list) else _split_cell(str(cell), record.where)
        if len(tags) != len(texts[0]):
            raise InputError(f"{record.where}: {len(texts[0])} word(s), but {len(tags)} tag(s).")
        locations = record.locations or itertools.repeat(record.where)
        return tuple(map(one_label, tags, locations, itertools.repeat(self.listed_labels)))

    def example(self, record: Record, columns: Columns) -> Example[Tags]:
        example = super().example(record, columns)
        if not self.spec.predicates:
            return example
        index = str(optional_field(record, "predicate")).strip()
        if not re.fullmatch(r"\d{1,9}", index) or int(index) >= len(example.text):
            raise InputError(f"{record.where}: 'predicate' must be the index of a word, from 0.")
        return dataclasses.replace(example, predicate=int(index))


def read_tagged(data: Data, options: RecordOptions) -> list[tuple[Sequence[str], Sequence[str]]]:
    """Each sentence's words and tags, for a probe."""
    reader = TagReader(TaskSpec(length=512), options, labelled=True)
    examples = reader.read(find_inputs(data, "files"))
    return [(example.text, example.label) for example in examples]


def _split_cell(cell: str, where: str) -> list[str]:
    """The words or the tags in one cell: a list as pandas saves it, or what spaces separate."""
    listed = as_list(cell)
    if listed is not None:
        return list(map(str, listed))
    if _LIST_START.match(cell) and cell.endswith("]"):
        raise InputError(
            f"{where}: {cell!r:.60} is not a whole list of strings or numbers. Was it cut short"
            " when it was saved? JSON Lines and Parquet keep lists as they are."
        )
    return cell.split()


def _sentence_id_column(rows: Sequence[Record], columns: Columns) -> str | None:
    for name in rows[0].fields:
        is_candidate = name not in columns and any(_is_filled(row, name) for row in rows)
        if is_candidate and _SENTENCE_ID.fullmatch(name.strip()):
            return name
    return None


def _has_a_word_a_row(rows: Sequence[Record], columns: Columns, has_breaks: bool) -> bool:
    """Its cells are single words and tags, and its column's name or sentence breaks say so."""
    words = [row.fields.get(columns.text) for row in rows]
    tags = [row.fields.get(columns.label) for row in rows if columns.label]
    if any(isinstance(cell, list) for cell in (*words, *tags)):
        return False
    if any(" " in str(tag).strip() for tag in tags):
        return False
    are_single = 2 * sum(" " not in str(word).strip() for word in words) > len(words)
    is_named_so = columns.text.strip().casefold() in _ONE_WORD
    return (are_single or bool(tags)) and (has_breaks or is_named_so)


def _is_one_sentence(rows: Sequence[Record]) -> bool:
    """Not if it is too long for one, or has a third column that may be meant to divide it."""
    return len(rows) == 1 or (len(rows) <= _MAX_LONE_SENTENCE_WORDS and len(rows[0].fields) <= 2)


def _sentences(records: Iterable[Record], columns: Columns, key: str | None) -> Iterator[Record]:
    """One ends where the column `key` has a new value, or with no such column at an empty row."""

    def joined(rows: list[Record]) -> Record:
        fields: dict[str, object] = {columns.text: [_word(row, columns.text) for row in rows]}
        if columns.label:
            fields[columns.label] = [required_field(row, columns.label) for row in rows]
        return Record(rows[0].where, fields, [row.where for row in rows])

    rows: list[Record] = []
    current, characters = None, 0
    for record in records:
        is_new = not key and not record.fields
        if key and _is_filled(record, key):
            is_new = record.fields[key] != current
            current = record.fields[key]
        if rows and is_new:
            yield joined(rows)
            rows, characters = [], 0
        if record.fields:
            rows.append(record)
            characters += sum(len(str(cell)) for cell in record.fields.values())
            check_length(len(rows), characters, rows[0].where)
    if rows:
        yield joined(rows)


def _is_filled(row: Record, column: str) -> bool:
    cell = row.fields.get(column)
    return cell is not None and bool(str(cell).strip())


def _word(row: Record, column: str) -> str:
    word = required_field(row, column)
    if word is None or word == "" or isinstance(word, list | dict):
        raise InputError(f"{row.where}: expected a word in {column!r:.40}, not {word!r:.60}.")
    return str(word).strip() or str(word)
