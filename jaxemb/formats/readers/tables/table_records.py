"""From the rows of cells of a CSV file or a spreadsheet to records."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import take_sample
from jaxemb.formats.readers.file_format import Request, Row
from jaxemb.formats.readers.tables.cells import as_list, unescape_formula
from jaxemb.formats.readers.tables.headers import plain_cells
from jaxemb.formats.records import Record, each_row
from jaxemb.formats.writers.prediction_files import are_predictions

MAX_COLUMNS = 100_000


def sample_of(rows: Iterator[Row]) -> list[Row]:
    return take_sample(rows, lambda row: len(row.cells) + sum(map(len, row.cells)))


def table_records(
    header: Row | None, rows: Iterator[Row], request: Request, place: str, hint: str = ""
) -> Iterator[Record]:
    """`rows` are those below the header. Without one, columns are numbered from 1.

    `place` goes before a row's number in a message, and `hint` after one about too many cells.
    """
    sample = sample_of(rows)
    if not header and not any(row.cells for row in sample):
        sample = sample_of(itertools.dropwhile(lambda row: not row.cells, rows))
    names = _names(header, sample, request, place)
    if not names:
        return
    used = set(request.choose(names))
    columns = [(name, index) for index, name in enumerate(names) if name in used]
    # Where only a text is wanted, a row under a header may leave out the cells that follow it.
    least = columns[-1][1] + 1 if header and not request.examples else len(names)
    heading = plain_cells(header.cells) if header else []
    data = [row for row in sample if plain_cells(row.cells) != heading]
    lists = [name for name, index in columns if _holds_lists(data, index)]
    is_escaped = are_predictions(names)

    def read(row: Row) -> Record | None:
        where, cells = f"{place} {row.number}", row.cells
        if not cells or (len(names) > 1 and not any(map(str.strip, cells))):
            return Record(where, {}) if request.tags else None
        if len(heading) > 1 and cells[0].strip().casefold() in heading:
            if plain_cells(cells) == heading:  # files were joined
                return Record(where, {}) if request.tags else None
            if sorted(plain_cells(cells)) == sorted(heading):
                raise InputError(f"{where}: the header again, with its columns in another order.")
        if len(cells) < least or any(map(str.strip, cells[len(names) :])):
            advice = hint if len(cells) > len(names) else ""
            raise InputError(f"{where}: {len(cells)} cell(s), but expected {len(names)}.{advice}")
        if is_escaped:
            cells = list(map(unescape_formula, cells))
        fields: dict[str, object] = {name: cells[index] for name, index in columns}
        for name in lists:
            if (listed := as_list(str(fields[name]))) is not None:
                fields[name] = listed
        return Record(where, fields)

    rows = itertools.chain(sample, rows)
    if len(names) == 1 and not request.tags:
        rows = _noting_blank_lines(rows, place)
    yield from filter(None, each_row(read, rows, request.on_bad))


def _noting_blank_lines(rows: Iterable[Row], place: str) -> Iterator[Row]:
    """In a table of one column, a blank line may have been meant as an empty cell."""
    blank, has_warned = None, False
    for row in rows:
        if not row.cells:
            blank = blank or row.number
        elif blank and not has_warned:
            has_warned = True
            warn(f'{place} {blank} is blank, and is passed over. For an empty text, write "".')
        yield row


def _names(header: Row | None, sample: Sequence[Row], request: Request, place: str) -> list[str]:
    if header:
        names, number = header.cells[: len(plain_cells(header.cells))], header.number
    elif request.header and not request.is_numbered:
        return list(request.header)
    elif rows := [row for row in sample if row.cells]:
        counts = Counter(len(row.cells) for row in rows)
        width = max(sorted(counts), key=counts.__getitem__)
        names, number = [str(n) for n in range(1, min(width, MAX_COLUMNS + 1) + 1)], rows[0].number
    else:
        return []
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{place} {number}: more than the limit of {MAX_COLUMNS:,} columns.")
    repeated = [(n, count) for n, count in Counter(names).items() if n.strip() and count > 1]
    if repeated and request.examples:
        name, count = repeated[0]
        raise InputError(f"{place} {number}: {count} columns are named {name!r:.40}.")
    return names


def _holds_lists(rows: Iterable[Row], index: int) -> bool:
    """As pandas saves a column of lists of words: each cell is one, and not all are empty."""
    has_words = False
    for row in rows:
        if index < len(row.cells) and row.cells[index].strip():
            listed = as_list(row.cells[index])
            if listed is None or not all(isinstance(item, str) for item in listed):
                return False
            has_words = has_words or bool(listed)
    return has_words
