"""Which fields of a user's records hold the texts and the label."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import InputError
from jaxemb.formats.readers.tables.cells import is_numeric
from jaxemb.formats.reading import RecordOptions
from jaxemb.formats.records import Record, choose_column, find_column, is_column_number, quoted_list

_PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("#1 string", "#2 string"),
    ("question", "context"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
_QUERY_PAIRS = (("query", "text"), ("query", "passage"), ("query", "document"))
# A column with one of these names is probably half of a pair.
_IN_A_PAIR = {"claim", *itertools.chain(*_PAIRS, *_QUERY_PAIRS)} - {"text", "sentence"}


class UsualColumns(NamedTuple):
    """The names that a kind of task looks for, the likeliest first."""

    texts: tuple[str, ...] = ("text", "sentence")
    labels: tuple[str, ...] = ("label",)


class Columns(NamedTuple):
    text: str
    pair: str | None
    label: str | None


def header_names(trained: RecordOptions) -> list[str]:
    """Names that show a row to be a header. Not words that could well be labels."""
    names = [name for name in trained.named if not is_column_number(name)]
    firsts = [first for first, _ in _PAIRS if first != "question"]
    return [*names, *firsts, "sentence", "context", "sent1", "tokens", "label"]


def may_rerank(spec: TaskSpec, labelled: bool) -> bool:
    """A published model with one score is most often a reranker, which needs both texts."""
    return spec.pairs is None and spec.kind == "regression" and not labelled


def choose_columns(
    sample: Sequence[Record],
    options: RecordOptions,
    spec: TaskSpec,
    usual: UsualColumns,
    pairs: bool | None,
    labelled: bool,
) -> Columns:
    """As the options say; else as in training; else by the usual names; else by what is left.

    `pairs` says whether there must be a second text. With None, there may be one.
    """
    trained = spec.columns
    reranks = may_rerank(spec, labelled)
    names, where = list(sample[0].fields), sample[0].where
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{where}: the fields' names must be strings, not {names!r:.60}.")

    def given(name: str | None) -> str | None:
        return names[choose_column(names, name, where)] if name else None

    def found(*wanted: str | None) -> str | None:
        indices = find_column(names, [name for name in wanted if name])
        return names[indices[0]] if indices else None

    may_pair = pairs is not False
    text, pair = given(options.column), given(options.pair_column)
    if pair and not may_pair:
        raise InputError(f"{where}: this model reads one text, so it has no use for '{pair}'.")
    if may_pair and not (text or pair):
        usual_pairs = _PAIRS + _QUERY_PAIRS if reranks else _PAIRS
        known = [(trained.column, trained.pair_column), *usual_pairs]
        for first, second in known:
            if found(first) and found(second):
                text, pair = found(first), found(second)
                break
    text = text or found(trained.column, *usual.texts)
    if pair and text == pair:
        raise InputError(
            f"{where}: '{pair}' cannot be both texts of a pair. Name the first with --column (in a"
            " config, data.column)."
        )
    label = None
    if labelled:
        label = given(options.label_column) or found(trained.label_column, *usual.labels)

    if text and is_column_number(text) and not options.column and _holds_numbers(sample, text):
        text = None  # This table is not laid out as the one in training was.
    taken = (text, pair, label, found("id", "idx", "index"))
    left = [name for name in names if name.strip() and name not in taken]
    # A lone column with no known name may or may not begin with a header.
    is_unsure = names == ["1"] and not is_column_number(trained.column)
    if not is_unsure:
        text, label = _by_elimination(sample, left, text, label, labelled)
    for missing, role, key in (
        (not text, "text", "column"),
        (pairs and not pair, "second text", "pair_column"),
        (labelled and not label, "label", "label_column"),
    ):
        if missing:
            listed = quoted_list(names)
            raise InputError(
                f"{where}: which of the columns {listed} holds the {role}? Give its name, or with"
                f" no header its number, as --{key.replace('_', '-')} (in a config, data.{key})."
            )
    assert text
    columns = Columns(text, pair, label)
    if pairs is None and not (pair or options.column or spec.legacy_labels):
        _check_no_second_text(sample, columns, any_name=reranks)
    return columns


def _by_elimination(
    sample: Sequence[Record], left: list[str], text: str | None, label: str | None, labelled: bool
) -> tuple[str | None, str | None]:
    """The text's and the label's columns, if just as many columns are left as are lacking."""
    cells = {name: _cells(sample, name) for name in left}
    # Texts are long and varied, and labels are short and few.
    left = [name for name in left if any(cells[name])]
    left.sort(key=lambda name: sum(map(len, set(cells[name]))))
    lacking = [not text, labelled and not label].count(True)
    if len(left) != lacking or (lacking == 2 and not _are_labels(cells[left[0]], cells[left[1]])):
        return text, label
    if not text and not _holds_numbers(sample, left[-1]):
        text = left.pop()
    if labelled and not label:
        label = left.pop()
    return text, label


def _cells(sample: Sequence[Record], name: str) -> list[str]:
    return [str(row.fields[name]).strip().casefold() for row in sample if name in row.fields]


def _holds_numbers(sample: Sequence[Record], name: str) -> bool:
    return all(map(str.isdecimal, _cells(sample, name)))


def _check_no_second_text(sample: Sequence[Record], columns: Columns, any_name: bool) -> None:
    """Ask about an unused column of strings that is named like half of a pair, or has any name."""
    for name in sample[0].fields:
        if name in columns:
            continue
        cells = [record.fields.get(name) for record in sample]
        has_strings = any(
            isinstance(cell, str) and cell.strip() and not is_numeric(cell) for cell in cells
        )
        if has_strings and (any_name or name.strip().casefold() in _IN_A_PAIR):
            raise InputError(
                f"{sample[0].where}: are '{name}' and '{columns.text}' a pair of texts? If so, name"
                " the first with --column and the second with --pair-column. If not, name only the"
                " text with --column. (In Python or a config, data.column and data.pair_column.)"
            )


def _are_labels(cells: list[str], texts: list[str]) -> bool:
    """Labels are numbers that do not merely count the rows, or are clearly fewer or shorter."""
    if all(map(is_numeric, cells)):
        counts = ([str(number + first) for number in range(len(cells))] for first in (0, 1))
        return len(cells) < 3 or cells not in counts
    words = [word for cell in cells for word in re.split(r"[\s,;|]+", cell)]
    recur = len(set(cells)) < len(cells) or 2 * len(set(words)) <= len(words)
    are_shorter = 2 * sum(map(len, cells)) < sum(map(len, texts))
    return recur and (len(set(cells)) < len(set(texts)) or are_shorter)
