"""Which fields of a user's records hold the texts and the label."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import InputError
from jaxemb.formats.records import RecordOptions
from jaxemb.formats.tables import Record, choose_column, find_column, is_number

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


class UsualColumns(NamedTuple):
    """The names that a kind of task looks for, the likeliest first."""

    texts: tuple[str, ...] = ("text", "sentence")
    labels: tuple[str, ...] = ("label",)


class Columns(NamedTuple):
    text: str
    pair: str | None
    label: str | None


def header_names(spec: TaskSpec) -> list[str]:
    """Names that show a row to be a header. Not words that could well be labels."""
    trained = [name for name in spec.columns.named if not is_number(name)]
    firsts = [first for first, _ in _PAIRS if first != "question"]
    return [*trained, *firsts, "sentence", "context", "sent1", "tokens", "label"]


def choose_columns(
    sample: Sequence[Record],
    options: RecordOptions,
    trained: RecordOptions,
    usual: UsualColumns,
    *,
    pairs: bool | None,
    labelled: bool,
) -> Columns:
    """As the options say; else as in training; else by the usual names; else by what is left.

    `pairs` says whether there must be a second text. With None, there may be one.
    """
    names, where = list(sample[0].fields), sample[0].where

    def given(name: str | None) -> str | None:
        return names[choose_column(names, name, where)] if name else None

    def found(*wanted: str | None) -> str | None:
        places = find_column(names, [name for name in wanted if name])
        return names[places[0]] if places else None

    may_pair = pairs is not False
    text, pair = given(options.column), given(options.pair_column)
    if pair and not may_pair:
        raise InputError(f"{where}: this model reads one text, so it has no use for '{pair}'.")
    if may_pair and not (text or pair):
        both = ((found(a), found(b)) for a, b in [(trained.column, trained.pair_column), *_PAIRS])
        text, pair = next(filter(all, both), (None, None))
    text = text or found(trained.column, *usual.texts)
    label = None
    if labelled:
        label = given(options.label_column) or found(trained.label_column, *usual.labels)

    def values(name: str) -> list[str]:
        return [str(record.fields.get(name, "")).strip().casefold() for record in sample]

    def holds_numbers(name: str) -> bool:
        return all(map(str.isdecimal, values(name)))

    if text and is_number(text) and not options.column and holds_numbers(text):
        text = None  # this table is not laid out as the one in training was
    taken = (text, pair, label, found("id", "idx", "index"))
    left = [name for name in names if name.strip() and name not in taken and any(values(name))]
    # Texts are long and varied, and labels are short and few.
    left.sort(key=lambda name: sum(map(len, set(values(name)))))
    lacking = (not text) + (labelled and not label)
    # A lone column with no known name may or may not begin with a header.
    is_unsure = names == ["1"] and not is_number(trained.column)
    if lacking == len(left) and not is_unsure:
        text = text or (None if holds_numbers(left[-1]) else left.pop())
        label = label or (left.pop() if labelled else None)
    for missing, role, key in (
        (not text, "text", "column"),
        (pairs and not pair, "second text", "pair_column"),
        (labelled and not label, "label", "label_column"),
    ):
        if missing:
            listed = ", ".join(f"{name!r:.40}" for name in names[:20])
            raise InputError(
                f"{where}: which of the columns {listed} holds the {role}? Give its name, or with"
                f" no header its number, as --{key.replace('_', '-')} (in a config, data.{key})."
            )
    assert text
    return Columns(text, pair, label)
