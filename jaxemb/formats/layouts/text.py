"""Plain text: a text a line."""

from collections.abc import Iterator

from jaxemb.formats.decoding import TextFile
from jaxemb.formats.layouts.base import Layout, Request
from jaxemb.formats.tables import Record


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    for number, line in enumerate(file.lines(request.on_bad), 1):
        yield Record(f"{file.name}, line {number}", {"text": line})


TEXT = Layout("text", _read, is_table=False)
