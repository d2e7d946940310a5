"""Reading sentences with a tag for each word."""

import dataclasses
import itertools
from collections.abc import Iterator

from jaxemb.errors import InputError
from jaxemb.formats.decoding import read_lines
from jaxemb.formats.records import RecordOptions
from jaxemb.formats.sources import can_reread, format_of
from jaxemb.formats.tables import Record
from jaxemb.formats.tagged import read_tagged
from jaxemb.tasks.columns import Columns, UsualColumns
from jaxemb.tasks.examples import Example, Passage
from jaxemb.tasks.reading import ExampleReader, one_label, optional_field

Tags = tuple[str, ...]


class TagReader(ExampleReader):
    usual_columns = UsualColumns(
        texts=("words", "tokens", "text", "sentence"),
        labels=("tags", "ner_tags", "ner", "labels", "upos"),
    )
    pairs = False

    def records(self, source: str) -> tuple[Iterator[Record], RecordOptions]:
        layout = format_of(source, self.options)
        if not self._is_conll(source, layout):
            return super().records(source)
        tagged = read_tagged(source, self.options, layout == "conllu", self.spec.predicates)
        return tagged, RecordOptions()

    def _is_conll(self, source: str, layout: str) -> bool:
        """CoNLL files go by all sorts of names, so a text file's first lines decide."""
        if layout not in ("text", "tsv") or self.options.format or not can_reread(source):
            return layout in ("conll", "conllu")
        head = list(itertools.islice(read_lines(source, self.options.encoding), 20))
        if any(sum(" " in cell.strip() for cell in line.split("\t")) > 1 for line in head):
            return False  # each row holds a whole sentence
        first = next(filter(str.strip, head), "")
        return self.labelled or self.spec.predicates or first.startswith("-DOCSTART-")

    def texts(self, record: Record, columns: Columns) -> tuple[Passage, ...]:
        """Tags and predicates count the words between spaces, so the text is split there."""
        (text,) = super().texts(record, columns)
        if isinstance(text, str) and (columns.label or self.spec.predicates):
            text = tuple(text.split())
        return (text,)

    def label(self, value: object, record: Record, texts: tuple[Passage, ...]) -> Tags:
        tags = value if isinstance(value, list) else str(value or "").split()
        if len(tags) != len(texts[0]):
            raise InputError(f"{record.where}: {len(texts[0])} word(s), but {len(tags)} tag(s).")
        return tuple(one_label(tag, record.where) for tag in tags)

    def example(self, record: Record, columns: Columns) -> Example[Tags]:
        example = super().example(record, columns)
        if not self.spec.predicates:
            return example
        index = str(optional_field(record, "predicate")).strip()
        if not index.isdecimal() or int(index) >= len(example.text):
            raise InputError(f"{record.where}: 'predicate' must be the place of a word, from 0.")
        return dataclasses.replace(example, predicate=int(index))
