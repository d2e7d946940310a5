"""From the rows of cells of a CSV file or a spreadsheet to records."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence

from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import take_sample
from jaxemb.formats.readers.file_format import Request, Row
from jaxemb.formats.readers.tables.cells import as_list
from jaxemb.formats.readers.tables.headers import normalized
from jaxemb.formats.records import Record, check_distinct, each_row
from jaxemb.formats.writers.prediction_files import are_predictions, unescape_formula

MAX_COLUMNS = 100_000


def sample_of(rows: Iterator[Row]) -> list[Row]:
    return take_sample(rows, lambda row: len(row.cells) + sum(map(len, row.cells)))


def table_records(
    header: Row | None, rows: Iterator[Row], request: Request, prefix: str, hint: str = ""
) -> Iterator[Record]:
    """`rows` are those below the header. Without one, columns are numbered from 1.

    In messages, `prefix` goes before a row's number, and `hint` after one about too many cells.
    """
    sample = sample_of(rows)
    if not header and not any(row.cells for row in sample):
        sample = sample_of(itertools.dropwhile(lambda row: not row.cells, rows))
    names = _column_names(header, sample, request, prefix)
    if not names:
        return
    used = set(request.choose(names))
    columns = [(name, index) for index, name in enumerate(names) if name in used]
    # Where only a text is wanted, a row under a header may leave out the cells that follow it.
    last_used = columns[-1][1] if header and not request.examples else len(names) - 1
    heading = normalized(header.cells) if header else []
    data = [row for row in sample if normalized(row.cells) != heading]
    list_columns = [name for name, index in columns if _holds_lists(data, index)]
    is_escaped = are_predictions(names)

    def read(row: Row) -> Record | None:
        where = f"{prefix} {row.number}"
        cells = row.cells
        is_empty = not cells or (len(names) > 1 and not any(map(str.strip, cells)))
        if is_empty or _repeats_header(cells, heading, where):
            return Record(where, {}) if request.tags else None
        if len(cells) <= last_used or any(map(str.strip, cells[len(names) :])):
            advice = hint if len(cells) > len(names) else ""
            raise InputError(f"{where}: {len(cells)} cell(s), but expected {len(names)}.{advice}")
        if is_escaped:
            cells = list(map(unescape_formula, cells))
        fields: dict[str, object] = {name: cells[index] for name, index in columns}
        for name in list_columns:
            listed = as_list(str(fields[name]))
            if listed is not None:
                fields[name] = listed
        return Record(where, fields)

    rows = itertools.chain(sample, rows)
    if len(names) == 1 and not request.tags:
        rows = _warn_of_blank_lines(rows, prefix)
    yield from filter(None, each_row(read, rows, request.on_bad))


def _repeats_header(cells: list[str], heading: list[str], where: str) -> bool:
    """Files that were joined have a header each."""
    if len(heading) < 2 or cells[0].strip().casefold() not in heading:
        return False
    found = normalized(cells)
    if found != heading and sorted(found) == sorted(heading):
        raise InputError(f"{where}: the header again, with its columns in another order.")
    return found == heading


def _warn_of_blank_lines(rows: Iterator[Row], prefix: str) -> Iterator[Row]:
    """In a table of one column, a blank line between texts may have been meant as an empty one."""
    first_blank = None
    for row in rows:
        if row.cells and first_blank:
            warn(f'{prefix} {first_blank} is blank, and is skipped. For an empty text, write "".')
            yield row
            yield from rows
            return
        if not row.cells:
            first_blank = first_blank or row.number
        yield row


def _column_names(
    header: Row | None, sample: Sequence[Row], request: Request, prefix: str
) -> list[str]:
    if header:
        names = header.cells[: len(normalized(header.cells))]
        number = header.number
    elif request.header and not request.is_numbered:
        return list(request.header)
    elif rows := [row for row in sample if row.cells]:
        width = min(statistics.multimode(len(row.cells) for row in rows))
        names = [str(index + 1) for index in range(min(width, MAX_COLUMNS + 1))]
        number = rows[0].number
    else:
        return []
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{prefix} {number}: more than the limit of {MAX_COLUMNS:,} columns.")
    if request.examples:
        check_distinct(filter(str.strip, names), f"{prefix} {number}")
    return names


def _holds_lists(rows: Iterable[Row], index: int) -> bool:
    """Whether each cell of a column is a list of words, as pandas saves it, and some has a word."""
    has_words = False
    for row in rows:
        if index < len(row.cells) and row.cells[index].strip():
            listed = as_list(row.cells[index])
            if listed is None or not all(isinstance(item, str) for item in listed):
                return False
            has_words = has_words or bool(listed)
    return has_words
