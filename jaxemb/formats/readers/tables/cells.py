"""What a cell of a table may hold besides plain text: a number, or a list."""

import ast
import contextlib
import json
import re
import warnings

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*+(?:[eE][-+]?\d+)?")
_ITEM = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d{1,18}+"""
# NumPy puts no commas between the items, and breaks a long list into lines.
_LIST = re.compile(rf"\s*+\[\s*+(?:(?:{_ITEM})(?:\s*+,\s*+|\s++|(?=\])))*+\]\s*+")
_NESTED_START = re.compile(r"\[\s*+[\[\]]")
_NOT_A_VALUE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def is_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def as_list(cell: str) -> list[str | int] | None:
    """The strings or whole numbers of a list as pandas, NumPy or JSON writes it, or else None."""
    if not _LIST.fullmatch(cell):
        return None
    with contextlib.suppress(ValueError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        return list(map(_parse_item, re.findall(_ITEM, cell)))
    return None


def as_nested_list(cell: str) -> list[object] | None:
    """A list of lists as JSON or pandas writes it, or else None."""
    if _NESTED_START.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(*_NOT_A_VALUE), warnings.catch_warnings(action="ignore"):
                value = parse(cell)
                return value if isinstance(value, list) else None
    return None


def _parse_item(item: str) -> str | int:
    if item[0] not in "'\"":
        return int(item)
    return ast.literal_eval(item) if "\\" in item else item[1:-1]
