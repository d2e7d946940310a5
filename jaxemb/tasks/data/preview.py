"""An example as it was read, so that a user sees at once if a file was misunderstood."""

from jaxemb.tasks.data.columns import Columns
from jaxemb.tasks.data.examples import Example

_SHOWN_CHARACTERS = 200


def preview(example: Example, columns: Columns) -> str:
    """A heading, and then a line for each text and for the label, with the column it came from."""
    parts: list[tuple[str, object]] = [(f"text ({columns.text})", example.text)]
    if columns.pair:
        parts += [(f"second text ({columns.pair})", other) for other in example.others]
    else:
        parts += [(f"choice {number}", other) for number, other in enumerate(example.others)]
    if example.predicate is not None:
        parts.append(("predicate", example.text[example.predicate]))
    if columns.label:
        parts.append((f"label ({columns.label})", example.label))
    lines = [f"  {_printable(name)}: {_shown(value)}" for name, value in parts]
    return "\n".join([f"The first example, as read from {example.where}:", *lines])


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _shown(value: object) -> str:
    """As Python writes it, so that spaces, quotes and the edges of words can be seen."""
    written = repr(list(value) if isinstance(value, tuple) else value)
    return written if len(written) <= _SHOWN_CHARACTERS else f"{written[:_SHOWN_CHARACTERS]}..."
