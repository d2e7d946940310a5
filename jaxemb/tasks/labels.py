"""Labels: finding them in the data, and matching what a file says to a model's."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal

from jaxemb.errors import InputError, suggestion, warn

MAX_LABELS = 10_000
_NUMBER = re.compile(r"[-+]?[0-9]{1,18}(\.[0-9]{1,9})?")


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()


def _plain(label: str) -> str:
    """Letter case makes no other label. Nor does the way that a letter or a number is written."""
    plain = _folded(label)
    return f"{Decimal(plain).normalize() + 0:f}" if _NUMBER.fullmatch(plain) else plain


def find_labels(written: Iterable[str]) -> tuple[str, ...]:
    """In order, each in its commonest spelling, or if it is a number its shortest."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(written).most_common():
        known = spellings.setdefault(key := _plain(label), label)
        if _NUMBER.fullmatch(key) and len(label) < len(known):
            spellings[key] = label
    if len(spellings) > MAX_LABELS:
        raise InputError(
            f"There are {len(spellings):,} labels, and the limit is {MAX_LABELS:,}."
            " Is data.label_column the right one?"
        )
    for key, label in spellings.items():
        if key[-2:-1].isalpha() and key[-1] in ".,;" and key[:-1] in spellings:
            warn(f"{label!r:.60} and {spellings[key[:-1]]!r:.60} count as two labels.")
    if all(_folded(label).removeprefix("-").isdecimal() for label in spellings.values()):
        return tuple(sorted(spellings.values(), key=lambda label: Decimal(_folded(label))))
    return tuple(sorted(spellings.values(), key=_folded))


class Labels:
    def __init__(self, names: Sequence[str]):
        self.names = names
        self._numbers = {_plain(name): number for number, name in enumerate(names)}
        self._numbers |= {name: number for number, name in enumerate(names)}
        self._takes_numbers = not any(_plain(name).isdecimal() for name in names)
        self._has_warned = all(name.startswith("LABEL_") for name in names)

    def find(self, label: str) -> int | None:
        """A label by its name in any letter case, or failing that by its number from 0."""
        if (number := self._numbers.get(label)) is not None:
            return number
        number = self._numbers.get(label := _plain(label))
        is_number = self._takes_numbers and label.isdecimal() and Decimal(label) < len(self.names)
        if number is None and is_number:
            if not self._has_warned:
                self._has_warned = True
                listed = ", ".join(f"{n} as {name}" for n, name in enumerate(self.names[:10]))
                warn(f"The labels are numbers, so they are read in the model's order: {listed}.")
            return int(Decimal(label))
        return number

    def number(self, label: str, where: str) -> int:
        if (number := self.find(label)) is None:
            raise self.unseen(label, where)
        return number

    def unseen(self, label: str, where: str) -> InputError:
        listed = ", ".join([*self.names[:20], "..."][: len(self.names)])
        return InputError(
            f"{where}: the label {label!r:.60} is not one of the model's ({listed})."
            f"{suggestion(label, self.names)}"
        )
