"""Labels: finding them in the data, and matching what a file says to a model's."""

from collections import Counter
from collections.abc import Iterable, Sequence

from jaxemb.errors import InputError, suggestion, warn

MAX_LABELS = 10_000


def find_labels(written: Iterable[str]) -> tuple[str, ...]:
    """In order, each in its commonest spelling: letter case does not make another label."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(written).most_common():
        spellings.setdefault(label.casefold(), label)
    if len(spellings) > MAX_LABELS:
        raise InputError(
            f"There are {len(spellings):,} labels, and the limit is {MAX_LABELS:,}."
            " Is data.label_column the right one?"
        )
    if all(label.removeprefix("-").isdecimal() for label in spellings):
        return tuple(sorted(spellings.values(), key=int))
    return tuple(spellings[key] for key in sorted(spellings))


class Labels:
    def __init__(self, names: Sequence[str]):
        self.names = names
        self._numbers = {name.casefold(): number for number, name in enumerate(names)}
        self._numbers |= {name: number for number, name in enumerate(names)}
        self._takes_numbers = not any(name.isdecimal() for name in names)
        self._has_warned = all(name.startswith("LABEL_") for name in names)

    def find(self, label: str) -> int | None:
        """A label by its name in any letter case, or failing that by its number from 0."""
        number = self._numbers.get(label, self._numbers.get(label.casefold()))
        is_number = self._takes_numbers and label.isdecimal() and int(label) < len(self.names)
        if number is None and is_number:
            if not self._has_warned:
                self._has_warned = True
                listed = ", ".join(f"{n} as {name}" for n, name in enumerate(self.names[:10]))
                warn(f"The labels are numbers, so they are read in the model's order: {listed}.")
            return int(label)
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
