"""Plain text: a text a line, or for a job that reads documents, a document a file."""

from collections.abc import Iterator

from jaxemb.formats.decoding import TextFile
from jaxemb.formats.readers.conll.sentences import check_document_length
from jaxemb.formats.readers.file_format import FileFormat, Request
from jaxemb.formats.records import Record


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    if request.documents and request.variant != "lines":
        yield _as_document(file)
        return
    for number, line in enumerate(file.lines(request.on_bad), 1):
        yield Record(f"{file.name}, line {number}", {"text": line})


def _as_document(file: TextFile) -> Record:
    lines = []
    words = characters = 0
    for line in file.lines():
        lines.append(line)
        words += len(line.split())
        characters += len(line) + 1
        check_document_length(words, file.name, characters)
    return Record(file.name, {"id": file.name, "text": "\n".join(lines)})


TEXT = FileFormat("text", _read, is_table=False, variants=("lines",))
