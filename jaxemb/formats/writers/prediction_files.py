"""Files of predictions: JSON Lines, or CSV for a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from jaxemb.errors import InputError
from jaxemb.progress import say
from jaxemb.storage.writing import check_unused, new_file

Rows = Iterable[dict[str, Any]]

# A text that already begins with apostrophes is escaped too, so that the escape can be undone.
_LIKE_A_FORMULA = re.compile(r"'*+(?!-\d+(\.\d+)?\Z)\s*+[-+=@]")
# The columns of each kind of result. A table that has them was written by jaxemb.
_RESULT_COLUMNS = (
    {"text", "scores"},
    {"text", "value"},
    {"text", "clusters"},
    {"answer", "score", "answers"},
    {"text", "bits", "tokens"},
    {"word", "bits"},
    {"mask", "word", "score"},
    {"query", "line", "score", "text"},
    {"anchor", "positive", "negative_1"},
    {"source", "target", "links"},
    {"word", "apd", "prt"},
)


def are_predictions(header: Iterable[str]) -> bool:
    """Whether a table's cells were escaped. In any other, an apostrophe is the user's own."""
    names = set(header)
    return any(columns <= names for columns in _RESULT_COLUMNS)


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _LIKE_A_FORMULA.match(cell) else cell


def json_text(value: object) -> bytes:
    """JSON on one line, even to readers that take U+2028 for a line's end."""
    text = json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace")
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return text


def write_json_lines(file: IO[bytes], rows: Rows) -> None:
    for row in rows:
        file.write(json_text(row) + b"\n")


def _cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _LIKE_A_FORMULA.match(value):
        return f"'{value}"  # The apostrophe keeps a spreadsheet from running the text.
    return value


def _write_csv(file: IO[bytes], rows: Rows) -> None:
    # Without a byte-order mark, Excel would take the file for a legacy encoding.
    with io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="") as text:
        writer = csv.writer(text)
        names = None
        for row in rows:
            if names is None:
                names = list(row)
                writer.writerow(names)
            if extra := [name for name in row if name not in names]:
                raise InputError(
                    f"Some inputs have {extra[0]!r}, and the first has none, so they do not fit"
                    " one CSV file. Write a .jsonl file, or give it to every input."
                )
            writer.writerow(_cell(row.get(name)) for name in names)


def prediction_writer(output: str) -> Callable[[Rows], None]:
    """Check the name before the work. The function that is returned writes the file atomically."""
    write = {".jsonl": write_json_lines, ".csv": _write_csv}.get(Path(output).suffix.lower())
    if not write:
        raise InputError(f"{output}: a file of results must end in .jsonl or .csv.")
    check_unused(output)

    def write_all(rows: Rows) -> None:
        with new_file(output) as temporary, temporary.open("wb") as file:
            write(file, rows)
        say(f"Wrote {output}.")

    return write_all
