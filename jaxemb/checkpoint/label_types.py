"""Labels are text inside jaxemb. This gives them back as the numbers that a user's table had."""

import contextlib
from collections.abc import Iterable, Sequence

from pydantic import TypeAdapter, ValidationError

from jaxemb.checkpoint.task_spec import LabelType
from jaxemb.errors import ConfigError

Value = str | int | float | bool
_TYPES: dict[LabelType, type[Value]] = {"bool": bool, "int": int, "float": float, "str": str}


def type_of_labels(cells: Iterable[object]) -> LabelType:
    """The type that a column's labels share. Each cell is a label or a list of labels."""
    lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
    found = {type(label) for labels in lists for label in labels if label is not None}
    if found == {int, float}:
        return "float"
    return next((name for name, kind in _TYPES.items() if found == {kind}), "str")


def label_values(labels: Sequence[str], label_type: LabelType) -> dict[str, Value]:
    """What each label is predicted as. Names, such as "spam", become their numbers from 0."""
    converter = TypeAdapter[Value](_TYPES[label_type])

    def converted(given: Iterable[str | int]) -> list[Value]:
        values = []
        for label in given:
            with contextlib.suppress(ValidationError):
                values.append(converter.validate_python(label))
        return values

    values = converted(labels) or converted(range(len(labels)))
    if len(set(values)) < len(labels):
        raise ConfigError(
            f"data.label_type={label_type} cannot tell the labels {', '.join(labels[:10])} apart."
            " Set it to str."
        )
    return dict(zip(labels, values, strict=True))
