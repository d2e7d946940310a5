"""Which row of a table is its header. docs/reference/formats.md states these rules for users."""

import re
from collections.abc import Sequence

from jaxemb.errors import InputError, warn
from jaxemb.formats.readers.file_format import Request, Row
from jaxemb.formats.readers.tables.cells import is_numeric
from jaxemb.formats.records import no_column

_TITLE_ROWS = 20  # how far down a header may be
_NAME = re.compile(r"\S+( \S+){0,2}(?<![.!?])")  # a few words, and no sentence
# What people call columns. A row with two such names is no example.
_COMMON_NAME = re.compile(
    r"(text|sent(ence)?|review|tweet|comment|message|body|content|title|headline|abstract|post"
    r"|description|document|doc|utterance|query|passage|question|answer|context|premise|hypothesis"
    r"|segment|word|token|input|output|source|author|user|date|url|name|id|idx|index|label"
    r"|class(ification)?|role|categor(y|ie)|tag|ner|target|sentiment|polarity|emotion|mood|topic"
    r"|intent|genre|stance|type|lang(uage)?|rating|score|star|gold|annotation|y)s? ?\d?"
    r"|\w+[ _](id|text|label|name|tag|type|class|score|sentiment|category|topic|rating)s?"
    r"|(is|has|text|label)_\w+"
)
_TRUTH_VALUES = {"true", "false"}
_BY_NUMBER = "give the columns' numbers, as in --column 1 (in a config, data.column=1)"


def plain_cells(cells: Sequence[str]) -> list[str]:
    """Without case, padding, or empty cells at the end."""
    plain = [cell.strip().casefold() for cell in cells]
    while plain and not plain[-1]:
        plain.pop()
    return plain


def count_names(cells: Sequence[str], request: Request) -> int:
    """How many of the job's names for columns a row has."""
    names = plain_cells([*request.named, *request.known, *request.usual, "id"])
    return len(set(names).intersection(plain_cells(cells)) - {""})


def _has_any(cells: Sequence[str], names: Sequence[str]) -> bool:
    return not set(plain_cells(names)).isdisjoint(filter(None, plain_cells(cells)))


def names_a_column(cells: Sequence[str], request: Request) -> bool:
    return _has_any(cells, [*request.named, *request.known]) or count_names(cells, request) > 1


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _columns(row: Row, rows: Sequence[Row]) -> list[tuple[str, list[str]]]:
    """Each cell of a row, with the filled cells of its column. Copies of the row are left out."""
    cells = plain_cells(row.cells)
    columns: list[tuple[str, list[str]]] = [(cell, []) for cell in cells]
    for others in (plain_cells(other.cells) for other in rows):
        if others != cells:
            for (_, column), cell in zip(columns, others, strict=False):
                if cell:
                    column.append(cell)
    return columns


def _is_like_data(sample: Sequence[Row], index: int) -> bool:
    """Names are not numbers, and do not come again in their own columns. Labels and ids do."""
    return any(is_numeric(cell) or cell in rest for cell, rest in _columns(sample[index], sample))


def _follows_a_gap(sample: Sequence[Row], index: int) -> bool:
    return index > 0 and not _filled(sample[index - 1])


def _as_wide(sample: Sequence[Row], index: int) -> list[Row]:
    """The rows above one that are too wide to be its titles."""
    filled, width = _filled(sample[index]), len(plain_cells(sample[index].cells))
    return [
        above
        for above in sample[:index]
        if _filled(above) >= filled and len(plain_cells(above.cells)) >= width
    ]


def named_row(sample: Sequence[Row], request: Request) -> int | None:
    """The first row that names a column. Below the top, a cell of data may have that name too."""
    found = None
    rows = [index for index, row in enumerate(sample) if _filled(row)][:_TITLE_ROWS]
    for index in (index for index in rows if names_a_column(sample[index].cells, request)):
        cells = sample[index].cells
        has_two_names = count_names(cells, request) > 1
        if found is None:
            is_top = index == rows[0]
            is_top = is_top or (_has_any(cells, request.named) and not _as_wide(sample, index))
            if is_top or has_two_names or not _is_like_data(sample, index):
                found = index
        elif len(plain_cells(sample[found].cells)) == 1 < len(plain_cells(cells)) and (
            has_two_names or _follows_a_gap(sample, index)
        ):
            return index  # what was found is a title that happens to be a column's name
    return found


def find_header(sample: Sequence[Row], request: Request, name: str, unit: str) -> Row | None:
    """None if every row is data. `unit` is what the rows' numbers count: lines, or rows."""
    if request.is_numbered or not any(map(_filled, sample)):
        return None
    if (index := named_row(sample, request)) is not None:
        _check_named_row(sample, index, request, f"{name}, {unit} {sample[index].number}")
        return sample[index]
    if request.header:
        return None
    widest = max(sample[:_TITLE_ROWS], key=lambda row: len(plain_cells(row.cells)))
    if not request.examples:
        raise no_column(widest.cells, request.column, name)
    if (index := next((i for i, row in enumerate(sample) if _filled(row) > 1), None)) is None:
        return None
    where = f"{name}, {unit} {sample[index].number}"
    return sample[index] if _is_unknown_header(sample, index, where) else None


def _check_named_row(sample: Sequence[Row], index: int, request: Request, where: str) -> None:
    """Ask if it could be data too. Naming one of its columns is the answer that it is not."""
    row = sample[index]
    width, is_named = len(plain_cells(row.cells)), _has_any(row.cells, request.named)
    has_two_names = count_names(row.cells, request) > 1
    as_wide = _as_wide(sample, index)
    if as_wide and not (has_two_names and _follows_a_gap(sample, index)):
        if not is_named:
            raise InputError(
                f"{where}: is {_shown(row)} the header, or data under {_shown(as_wide[0])}?"
                " Name the text's column in the real header with --column (in a config,"
                " data.column), or give its number if there is no header."
            )
        warn(f"{where} is the header, so the rows above it are left out: {_shown(as_wide[0])}.")
    if not request.examples or width == 1 or is_named or has_two_names:
        return
    if _is_like_data(sample, index):
        raise _header_or_example(row, where)
    # Under "text", a name such as "rare" could be a label that only this row has.
    if request.labelled and _common_names(row) < 2 and not _heads_numbers(sample, index):
        raise _header_or_example(row, where)


def _is_unknown_header(sample: Sequence[Row], index: int, where: str) -> bool:
    """Judge a first row that has none of the job's names, by its own words and the rows below."""
    row, columns = sample[index], _columns(sample[index], sample[index + 1 :])
    if not any(below for _, below in columns):
        raise _header_or_example(row, where)
    is_data = _is_like_data(sample, index)
    stands_apart = any(_stands_apart(cell, below) for cell, below in columns if cell)
    if is_data and not stands_apart:
        return False
    are_names = all(_NAME.fullmatch(cell) for cell, _ in columns if cell)
    next_may_be_header = any(
        len(below) > 2 and _stands_apart(below[0], below[1:]) for _, below in columns
    )
    has_common_names = _common_names(row) > 1 and not next_may_be_header
    if is_data or not are_names or not (stands_apart or has_common_names):
        raise _header_or_example(row, where)
    if not _common_names(row):
        warn(f"{where}: {_shown(row)} is taken for the header. If it is an example, {_BY_NUMBER}.")
    return True


def _common_names(row: Row) -> int:
    return sum(bool(_COMMON_NAME.fullmatch(cell)) for cell in plain_cells(row.cells))


def _heads_numbers(sample: Sequence[Row], index: int) -> bool:
    """Whether a row has a word over a column of numbers, or has nothing at all below it."""
    columns = _columns(sample[index], sample[index + 1 :])
    is_alone = not any(below for _, below in columns)
    return is_alone or any(_stands_apart(cell, below) for cell, below in columns)


def _stands_apart(cell: str, below: Sequence[str]) -> bool:
    """A word over numbers or truth values, or a number over words, is not of its column."""
    if below and set(below) <= _TRUTH_VALUES:
        return cell not in _TRUTH_VALUES
    return bool(below) and all(is_numeric(other) != is_numeric(cell) for other in below)


def _header_or_example(row: Row, where: str) -> InputError:
    return InputError(
        f"{where}: is {_shown(row)} a header, or an example? If it is a header, name the text's"
        f" column with --column. If not, {_BY_NUMBER}."
    )


def _shown(row: Row) -> str:
    return ", ".join(f"{cell!r:.40}" for cell in row.cells[:10] if cell.strip())
