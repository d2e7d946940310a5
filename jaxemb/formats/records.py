"""Labelled data as records of named fields, from any table, JSON or parse trees."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxemb.errors import InputError, first_line
from jaxemb.formats import tables, tfds
from jaxemb.formats.decoding import MAX_SETTINGS_CHARACTERS, display_name, read_lines
from jaxemb.formats.sources import ReadOptions, format_of
from jaxemb.formats.tables import Record

SAMPLE_ROWS = 1000  # that decide what a table's columns are
_TREE = re.compile(r"\s*\((\d+) .*\)\s*")
_LEAF = re.compile(r"\(\d+ ([^()]+)\)")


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
    source: str, options: RecordOptions, known: Sequence[str], is_table: bool
) -> Iterator[Record]:
    """`known` are names that a header may have. Unless `is_table`, plain text is a text a line."""
    name, kind = display_name(source), format_of(source, options)
    if kind == "tfds":
        return tfds.tfds_records(source)
    if kind == "parquet":
        return tables.parquet_records(source)
    if kind == "jsonl":
        return _json(read_lines(source, options.encoding, MAX_SETTINGS_CHARACTERS), name)
    lines = read_lines(source, options.encoding)
    head = list(itertools.islice(lines, 20))
    first, lines = next(filter(str.strip, head), ""), itertools.chain(head, lines)
    if kind == "text" and not options.format:
        if _TREE.fullmatch(first):
            return _trees(lines, name)
        if is_table and first.lstrip().startswith("{"):
            return _json(lines, name)
        # A spreadsheet saves "text" with tabs, and then the header tells.
        is_table = is_table or (
            "\t" in first and bool(tables.find_column(first.split("\t"), known))
        )
    if kind == "text" and (options.format or not is_table):
        return (Record(f"{name}, line {n}", {"text": line}) for n, line in enumerate(lines, 1))
    is_numbered = any(map(tables.is_number, options.named))
    table = tables.split_table(lines, name, [] if is_numbered else known, ",\t"[kind != "csv"])
    return _rows(table, name, options.header, is_numbered)


def _rows(
    table: tables.Delimited, name: str, header: Sequence[str], is_numbered: bool
) -> Iterator[Record]:
    """Columns that have no names are numbered from 1."""
    names, rows = table.header, table.rows
    if not names:
        head = list(itertools.islice(rows, SAMPLE_ROWS))
        filled = [sum(map(bool, map(str.strip, cells))) for _, cells in head]
        if not is_numbered and sum(count > 1 for count in filled) > len(head) / 2:
            head = head[next(i for i, count in enumerate(filled) if count > 1) :]  # past a title
        rows = itertools.chain(head, rows)
        if not head:
            return
        if header and not is_numbered:
            names = list(header)
        elif not is_numbered and _begins_with_header([cells for _, cells in head]):
            names = next(rows)[1]
        else:
            names = [str(number) for number in range(1, len(head[0][1]) + 1)]
    while names and not names[-1].strip():
        names = names[:-1]
    if repeated := [n for index, n in enumerate(names) if n.strip() and n in names[:index]]:
        raise InputError(f"{name}: two columns are named '{repeated[0]}'.")
    for row in rows:
        tables.check_width(row, len(names), len(names), table.delimiter, name)
        yield Record(f"{name}, line {row[0]}", dict(zip(names, row[1], strict=False)))


def _begins_with_header(rows: list[list[str]]) -> bool:
    """Labels are numbers, or recur. So a first row with no such cell is not an example."""
    first, *rest = ([cell.strip().casefold() for cell in row] for row in rows)
    return sum(map(bool, first)) > 1 and not any(
        re.fullmatch(r"[-+]?[\d.,]+", cell) or any(row[index : index + 1] == [cell] for row in rest)
        for index, cell in enumerate(first)
        if cell
    )


def _trees(lines: Iterator[str], name: str) -> Iterator[Record]:
    """The Stanford Sentiment Treebank's: the words, and the label at the root."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            if not (tree := _TREE.fullmatch(line)) or line.count("(") != line.count(")"):
                raise InputError(f"{name}, line {number}: not a tree, as the first line is.")
            brackets = {"-LRB-": "(", "-RRB-": ")"}
            words = [brackets.get(word, word) for word in _LEAF.findall(line)]
            yield Record(f"{name}, line {number}", {"text": words, "label": tree[1]})


def _json(lines: Iterator[str], name: str) -> Iterator[Record]:
    """JSON Lines, one array of objects, or a file in SQuAD's layout."""
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    first = "".join(head).strip()
    is_line = first.startswith("{") and first.endswith("}") and '"paragraphs"' not in first
    if is_line or not first:
        yield from tables.json_records(itertools.chain(head, lines), name)
        return
    try:
        content = json.loads("\n".join([*head, *lines]))
        if isinstance(content, list):
            yield from (Record(f"{name}, item {n}", {**item}) for n, item in enumerate(content, 1))
        else:
            yield from _squad(content, name)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid JSON: {first_line(error)}.") from None
    except (KeyError, TypeError):
        raise InputError(
            f"{name}: expected JSON Lines, an array of objects, or SQuAD's layout."
        ) from None


def _squad(content: Any, name: str) -> Iterator[Record]:
    for article in content["data"]:
        for paragraph in article["paragraphs"]:
            for asked in paragraph["qas"]:
                fields = {**asked, "context": paragraph["context"], "title": article.get("title")}
                yield Record(f"{name}, question {asked['id']}", fields)
