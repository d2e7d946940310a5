"""Which row of a table is its header. docs/reference/formats.md states these rules for users."""

import re
from collections.abc import Sequence

from jaxemb.errors import InputError, warn
from jaxemb.formats.readers.file_format import Request, Row, drop_empty_end
from jaxemb.formats.readers.tables.cells import is_numeric
from jaxemb.formats.records import no_column, quoted_list

_TITLE_ROWS = 20  # how far down a header may be
_NAME = re.compile(r"\S+( \S+){0,2}(?<![.!?])")  # a few words, and no sentence
# What people call columns. A row with two such names is not an example.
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
_NUMBERS_HINT = "give the columns' numbers, as in --column 1 (in a config, data.column=1)"


def normalized(cells: Sequence[str]) -> list[str]:
    """In lower case, without padding, and without the empty cells at the end."""
    return drop_empty_end([cell.strip().casefold() for cell in cells])


def count_names(cells: Sequence[str], request: Request) -> int:
    """How many of the job's names for columns a row has."""
    names = normalized([*request.named, *request.known, *request.usual, "id"])
    return len(set(names).intersection(normalized(cells)) - {""})


def _has_any(cells: Sequence[str], names: Sequence[str]) -> bool:
    return not set(normalized(names)).isdisjoint(filter(None, normalized(cells)))


def names_a_column(cells: Sequence[str], request: Request) -> bool:
    """Whether a row has a given or known name of a column, or two usual ones."""
    return _has_any(cells, [*request.named, *request.known]) or count_names(cells, request) > 1


def _width(row: Row) -> int:
    return len(normalized(row.cells))


def _count_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _columns(row: Row, rows: Sequence[Row]) -> list[tuple[str, list[str]]]:
    """Each cell of a row, with the filled cells of its column. Copies of the row are left out."""
    cells = normalized(row.cells)
    columns: list[tuple[str, list[str]]] = [(cell, []) for cell in cells]
    for other in rows:
        others = normalized(other.cells)
        if others != cells:
            for (_, column), cell in zip(columns, others, strict=False):
                if cell:
                    column.append(cell)
    return columns


def _is_like_data(sample: Sequence[Row], index: int) -> bool:
    """Whether a row has a number, or a cell that recurs in its column, as ids and labels do."""
    return any(is_numeric(cell) or cell in rest for cell, rest in _columns(sample[index], sample))


def _follows_a_gap(sample: Sequence[Row], index: int) -> bool:
    return index > 0 and not _count_filled(sample[index - 1])


def _wide_rows_above(sample: Sequence[Row], index: int) -> list[Row]:
    """The rows above one that are too wide to be its titles."""
    filled, width = _count_filled(sample[index]), _width(sample[index])
    return [row for row in sample[:index] if _count_filled(row) >= filled and _width(row) >= width]


def find_named_row(sample: Sequence[Row], request: Request) -> int | None:
    """The index of the first row that names a column, and does not seem to be data or a title."""
    if request.is_numbered:
        return None
    found = None
    candidates = [index for index, row in enumerate(sample) if _count_filled(row)][:_TITLE_ROWS]
    for index in candidates:
        row = sample[index]
        if not names_a_column(row.cells, request):
            continue
        has_two_names = count_names(row.cells, request) > 1
        if found is None:
            is_top = index == candidates[0]
            is_named = _has_any(row.cells, request.named) and not _wide_rows_above(sample, index)
            if is_top or is_named or has_two_names or not _is_like_data(sample, index):
                found = index
        else:
            is_below_a_title = _width(sample[found]) == 1 and _width(row) > 1
            if is_below_a_title and (has_two_names or _follows_a_gap(sample, index)):
                return index  # The title happens to be the name of a column.
    return found


def find_header(sample: Sequence[Row], request: Request, name: str, unit: str) -> Row | None:
    """None if every row is data. `unit` is what the rows' numbers count: lines, or rows."""
    if request.is_numbered or not any(map(_count_filled, sample)):
        return None
    index = find_named_row(sample, request)
    if index is not None:
        _check_named_row(sample, index, request, f"{name}, {unit} {sample[index].number}")
        return sample[index]
    if request.header:
        return None
    if not request.examples:
        widest = max(sample[:_TITLE_ROWS], key=_width)
        raise no_column(widest.cells, request.column, name)
    index = next((i for i, row in enumerate(sample) if _count_filled(row) > 1), None)
    if index is None:
        return None
    where = f"{name}, {unit} {sample[index].number}"
    return sample[index] if _is_unknown_header(sample, index, where) else None


def _check_named_row(sample: Sequence[Row], index: int, request: Request, where: str) -> None:
    """Refuse a header that could be data too, unless the user has named one of its columns."""
    row = sample[index]
    is_named = _has_any(row.cells, request.named)
    has_two_names = count_names(row.cells, request) > 1
    wide_rows = _wide_rows_above(sample, index)
    if wide_rows and not (has_two_names and _follows_a_gap(sample, index)):
        if not is_named:
            raise InputError(
                f"{where}: is {_shown(row)} the header, or data under {_shown(wide_rows[0])}?"
                " Name the text's column in the real header with --column (in a config,"
                " data.column), or give its number if there is no header."
            )
        warn(f"{where} is the header, so the rows above it are left out: {_shown(wide_rows[0])}.")
    if not request.examples or _width(row) == 1 or is_named or has_two_names:
        return
    if _is_like_data(sample, index):
        raise _header_or_example(row, where)
    # Under "text", a name such as "rare" could be a label that only this row has.
    if request.labelled and _count_common_names(row) < 2:
        columns = _columns(row, sample[index + 1 :])
        heads_numbers = any(_differs_in_type(cell, below) for cell, below in columns)
        if any(below for _, below in columns) and not heads_numbers:
            raise _header_or_example(row, where)


def _is_unknown_header(sample: Sequence[Row], index: int, where: str) -> bool:
    """Judge a first row that has none of the job's names, by its own words and the rows below."""
    row = sample[index]
    columns = _columns(row, sample[index + 1 :])
    if not any(below for _, below in columns):
        raise _header_or_example(row, where)
    is_data = _is_like_data(sample, index)
    differs_in_type = any(_differs_in_type(cell, below) for cell, below in columns if cell)
    if is_data and not differs_in_type:
        return False
    are_names = all(_NAME.fullmatch(cell) for cell, _ in columns if cell)
    next_may_be_header = any(
        len(below) > 2 and _differs_in_type(below[0], below[1:]) for _, below in columns
    )
    has_common_names = _count_common_names(row) > 1 and not next_may_be_header
    if is_data or not are_names or not (differs_in_type or has_common_names):
        raise _header_or_example(row, where)
    if not _count_common_names(row):
        warn(
            f"{where}: {_shown(row)} is taken for the header. If it is an example, {_NUMBERS_HINT}."
        )
    return True


def _count_common_names(row: Row) -> int:
    return sum(bool(_COMMON_NAME.fullmatch(cell)) for cell in normalized(row.cells))


def _differs_in_type(cell: str, below: Sequence[str]) -> bool:
    """Whether a cell is a word above numbers or truth values, or a number above words."""
    if below and set(below) <= _TRUTH_VALUES:
        return cell not in _TRUTH_VALUES
    return bool(below) and all(is_numeric(other) != is_numeric(cell) for other in below)


def _header_or_example(row: Row, where: str) -> InputError:
    return InputError(
        f"{where}: is {_shown(row)} a header, or an example? If it is a header, name the text's"
        f" column with --column. If not, {_NUMBERS_HINT}."
    )


def _shown(row: Row) -> str:
    return quoted_list([cell for cell in row.cells[:10] if cell.strip()])
