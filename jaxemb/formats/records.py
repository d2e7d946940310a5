"""Labelled data as records of named fields, from a file in any layout."""

from collections.abc import Iterator, Sequence

from jaxemb.formats.fields import Record
from jaxemb.formats.readers.layout import Request
from jaxemb.formats.sources import ReadOptions, open_records


class RecordOptions(ReadOptions):
    pair_column: str | None = None
    label_column: str | None = None
    header: tuple[str, ...] = ()
    """Names for the columns of a table that has no header."""
    skip_labels: tuple[str, ...] = ()
    """Labels that mark a row as having none."""

    @property
    def named(self) -> list[str]:
        return [name for name in (self.column, self.pair_column, self.label_column) if name]


def read_records(
    source: str,
    options: RecordOptions,
    known: Sequence[str],
    is_table: bool,
    *,
    usual: Sequence[str] = (),
    labelled: bool = False,
    tags: bool = False,
    predicates: bool = False,
    documents: bool = False,
) -> Iterator[Record]:
    """Unless `is_table`, plain text will do. `Request` explains the other arguments."""
    request = Request(
        column=options.column,
        pair_column=options.pair_column,
        label_column=options.label_column,
        header=options.header,
        known=known,
        usual=usual,
        examples=True,
        needs_columns=is_table or bool(options.column),
        labelled=labelled,
        tags=tags,
        predicates=predicates,
        documents=documents,
    )
    with open_records(source, options, request) as (layout, records):
        if layout.is_table or not options.named:
            yield from records
            return
        # The layout has used the options' columns already, so its fields now stand for them.
        names = dict.fromkeys(("text", "words", "sentences"), options.column)
        names |= dict.fromkeys(("label", "tags", "clusters"), options.label_column)
        for record in records:
            fields = {names.get(name) or name: value for name, value in record.fields.items()}
            yield record._replace(fields=fields)
