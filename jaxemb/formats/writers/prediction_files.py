"""Files of predictions: JSON Lines, or CSV for a spreadsheet."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from jaxemb.errors import InputError
from jaxemb.formats.readers.tables.cells import escape_formula
from jaxemb.storage.writing import check_unused, new_file

Rows = Iterable[dict[str, Any]]

# The columns of each kind of result, by which a table is known for one that jaxemb wrote.
_RESULT_COLUMNS = (
    {"text", "scores"},
    {"text", "value"},
    {"text", "clusters"},
    {"answer", "score", "answers"},
    {"text", "bits", "tokens"},
    {"word", "bits"},
    {"mask", "word", "score"},
)


def are_predictions(header: Iterable[str]) -> bool:
    """Whether a table's cells were escaped. In any other, an apostrophe is the user's own."""
    names = set(header)
    return any(columns <= names for columns in _RESULT_COLUMNS)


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
    return escape_formula(value) if isinstance(value, str) else value


def _write_csv(file: IO[bytes], rows: Rows) -> None:
    # With a byte-order mark, without which Excel takes it for a legacy encoding.
    with io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="") as text:
        writer, names = csv.writer(text), None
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
    """Checks the name now, and writes the file whole later."""
    write = {".jsonl": write_json_lines, ".csv": _write_csv}.get(Path(output).suffix.lower())
    if not write:
        raise InputError(f"{output}: a file of predictions must end in .jsonl or .csv.")
    check_unused(output)

    def write_all(rows: Rows) -> None:
        with new_file(output) as temporary, temporary.open("wb") as file:
            write(file, rows)

    return write_all
