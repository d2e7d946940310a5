"""Labels: finding them in the data, and matching what a file says to a model's."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

from jaxemb.errors import InputError, suggestion, warn

MAX_LABELS = 10_000
_NUMBER = re.compile(r"[-+]?[0-9]{1,18}(\.[0-9]{1,9}|,0)?")
_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]+)(?:\.0+|,0)?")
_GAP = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")
_FINAL_STOP = re.compile(r"(?<=[^\W\d_])[.,;]$")
# Codes such as 1.10, 038.1 and B-Vp, in which a zero or a capital is part of the meaning.
_CODE = re.compile(r"[0-9]+\.0*[1-9][0-9]*|([A-Z]-)?[A-Z][A-Za-z]")
_WORDS_LIKE_CODES = ("no", "ok", "si", "ja", "da")
_LONG_WORD = re.compile(r"[^\W\d_]{4}")


def abridged(parts: Sequence[str], limit: int, separator: str = ", ") -> str:
    """For a message: the first few parts, and "..." if there are more."""
    return separator.join([*parts[:limit], "..."] if len(parts) > limit else parts)


def without_zero_fraction(label: str) -> str:
    """A whole number without the `.0` that pandas and spreadsheets give it."""
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else label


@functools.lru_cache(MAX_LABELS)
def _normal_unicode(label: str) -> str:
    """With accents composed, and full-width and half-width letters in their usual forms."""
    letters = (
        unicodedata.normalize("NFKC", letter)
        if unicodedata.east_asian_width(letter) in ("F", "H")
        else letter
        for letter in label
    )
    return unicodedata.normalize("NFC", "".join(letters))


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()


@functools.lru_cache(MAX_LABELS)
def _normal_spelling(label: str) -> str:
    """What the spellings that could be one label have in common."""
    folded = _folded(label)
    if _NUMBER.fullmatch(folded):
        number = Decimal(without_zero_fraction(folded))
        return f"{number.normalize() + 0:f}"  # Adding 0 turns -0 into 0.
    return _FINAL_STOP.sub("", _GAP.sub(" ", folded))


def _is_code(label: str) -> bool:
    return bool(_CODE.fullmatch(label)) and label.lower() not in _WORDS_LIKE_CODES


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Whole numbers by size, and other labels alphabetically."""
    distinct = sorted(set(labels))
    if all(_folded(label).removeprefix("-").isdecimal() for label in distinct):
        return tuple(sorted(distinct, key=lambda label: Decimal(_folded(label))))
    return tuple(sorted(distinct, key=_folded))


def find_labels(uses: Iterable[tuple[str, str]], merge_alike: bool = False) -> tuple[str, ...]:
    """The labels in order, from each use of one: its spelling, and where that is.

    Spellings that could be one label are one if the data shows it, two if they are codes, and
    otherwise an error that asks. With `merge_alike` they are always one.
    """
    written: Counter[str] = Counter()
    first_use: dict[str, str] = {}
    for label, where in uses:
        written[label] += 1
        first_use.setdefault(label, where)

    are_whole_numbers = all(map(_WHOLE_NUMBER.fullmatch, written))
    alike: dict[str, dict[str, str]] = defaultdict(dict)  # The commonest spelling comes first.
    for label, _ in written.most_common():
        spelling = _normal_unicode(label)
        if are_whole_numbers:
            spelling = without_zero_fraction(spelling)
            spelling = "0" if spelling == "-0" else spelling
        alike[_normal_spelling(label)].setdefault(spelling, first_use[label])
    if len(alike) > MAX_LABELS:
        raise InputError(
            f"There are {len(alike):,} labels, and the limit is {MAX_LABELS:,}."
            " Is data.label_column the right one?"
        )

    groups = [list(spellings) for spellings in alike.values()]
    all_vary = len(groups) > 1 and all(len(group) > 1 for group in groups)
    if merge_alike or (all_vary and _are_words_in_any_case(groups)):
        labels = [group[0] for group in groups]
    else:
        for spellings in alike.values():
            are_codes = all(map(_is_code, spellings)) and not all_vary
            if len(spellings) > 1 and not are_codes:
                raise _one_or_two(spellings)
        labels = [spelling for group in groups for spelling in group]
    return in_order(labels)


def _are_words_in_any_case(groups: Sequence[Sequence[str]]) -> bool:
    differ_only_in_case = all(len(set(map(str.casefold, group))) == 1 for group in groups)
    return differ_only_in_case and any(_LONG_WORD.search(group[0]) for group in groups)


def _one_or_two(spellings: dict[str, str]) -> InputError:
    (usual, _), (other, where), *_ = spellings.items()
    if_one = "write them alike"
    if not _is_code(other):
        if_one += f", or list the labels as task.labels without {other!r:.60}"
    return InputError(
        f"{where}: are {other!r:.60} and {usual!r:.60} one label, or two? If one, {if_one}."
        " If two, list all the labels as task.labels."
    )


class Labels:
    """A model's labels, which a file may spell in its own way, or give by number."""

    def __init__(
        self, names: Sequence[str], numbered: Sequence[str] = (), merges_codes: bool = False
    ):
        """`numbered` has the names as a data set numbers them, where that order is known."""
        self.names, self._merges_codes = names, merges_codes
        self._exact = {_normal_unicode(name): number for number, name in enumerate(names)}
        self._exact |= {name: number for number, name in enumerate(names)}
        self._alike = defaultdict(list)
        for number, name in enumerate(names):
            self._alike[_normal_spelling(name)].append(number)
        self._by_number = [self._exact[name] for name in numbered] or range(len(names))
        self._takes_numbers = not any(map(str.isdecimal, self._alike))
        self._is_order_known = bool(numbered) or all(name.startswith("LABEL_") for name in names)

    def find(self, label: str) -> int | None:
        """A label by its name; or else by the only name like it; or else by its number from 0."""
        if label in self._exact:
            return self._exact[label]
        if _normal_unicode(label) in self._exact:
            return self._exact[_normal_unicode(label)]
        if _is_code(label) and not self._merges_codes:
            return None
        normal = _normal_spelling(label)
        alike = self._alike.get(normal, [])
        if len(alike) > 1:
            alike = [number for number in alike if _folded(self.names[number]) == _folded(label)]
        if len(alike) == 1:
            return alike[0]
        if self._takes_numbers and normal.isdecimal() and Decimal(normal) < len(self.names):
            if not self._is_order_known:
                self._is_order_known = True
                listed = ", ".join(f"{n} as {name}" for n, name in enumerate(self.names[:10]))
                warn(f"The labels are numbers, so they are read in the model's order: {listed}.")
            return self._by_number[int(Decimal(normal))]
        return None

    def number(self, label: str, where: str) -> int:
        number = self.find(label)
        if number is None:
            raise self.unseen(label, where)
        return number

    def unseen(self, label: str, where: str) -> InputError:
        listed = abridged(self.names, 20)
        return InputError(
            f"{where}: the label {label!r:.60} is not one of the model's ({listed})."
            f"{suggestion(label, self.names)}"
        )
