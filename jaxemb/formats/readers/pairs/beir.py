"""A test of retrieval: a folder in BEIR's layout, or matched texts that must find each other.

corpus.jsonl     _id, title and text
queries.jsonl    _id and text
qrels/test.tsv   query-id, corpus-id and score: the judgements of one split
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from jaxemb.errors import InputError
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.readers.pairs.pair_columns import number_in
from jaxemb.formats.readers.pairs.sentence_pairs import Match
from jaxemb.formats.reading import RecordOptions, read_records
from jaxemb.formats.records import Record, as_text, choose_column
from jaxemb.storage.paths import locate
from jaxemb.text.words import as_string

_JUDGEMENTS = "qrels"
_JUDGEMENT_COLUMNS = ("query-id", "corpus-id", "score")


class Query(NamedTuple):
    text: str
    gains: dict[int, float]
    """By the line of each document that was judged."""
    own_line: int | None = None
    """Where the query itself stands among the documents. Finding that counts for nothing."""


class Retrieval(NamedTuple):
    queries: list[Query]
    documents: Callable[[], Iterable[str]]
    """A corpus may be too large to hold, so it is read again when it is searched."""
    num_documents: int


def retrieval_of(matches: Sequence[Match]) -> Retrieval:
    """Each anchor searches all the positives and negatives for its own positives."""
    texts = dict.fromkeys(text for match in matches for text in (match.positive, *match.negatives))
    lines = {text: line for line, text in enumerate(texts)}
    gains: dict[str, dict[int, float]] = defaultdict(dict)
    for match in matches:
        gains[match.anchor][lines[match.positive]] = 1
    queries = []
    for anchor, own in gains.items():
        own_line = lines.get(anchor)
        queries.append(Query(anchor, own, None if own_line in own else own_line))
    return Retrieval(queries, lambda: texts, len(texts))


def is_beir(name: str) -> bool:
    """Whether this names such a folder, or one split's judgements in it."""
    if isinstance(name, MemorySource):
        return False
    path = locate(name)
    return path.parent.name == _JUDGEMENTS or (path.is_dir() and (path / _JUDGEMENTS).is_dir())


def read_beir(name: str, encoding: str | None) -> Retrieval:
    """A folder stands for its test split. Only the queries that have judgements are kept."""
    path = locate(name)
    split = _file_in(path / _JUDGEMENTS, "test") if path.is_dir() else name
    folder = locate(split).parent.parent
    corpus_file, queries_file = _file_in(folder, "corpus"), _file_in(folder, "queries")
    options = RecordOptions(encoding=encoding)

    queries = dict(_texts_by_id(queries_file, options))
    lines, own_lines = {}, {}
    for line, (document, text) in enumerate(_texts_by_id(corpus_file, options)):
        lines[document] = line
        # ArguAna and Quora have their queries in the corpus, where they may follow a title.
        if queries.get(document) and text.endswith(queries[document]):
            own_lines[document] = line

    gains: dict[str, dict[int, float]] = defaultdict(dict)
    for record in read_records(split, options, _JUDGEMENT_COLUMNS, needs_columns=True):
        query_column, document_column, gain_column = (
            _column(record, c) for c in _JUDGEMENT_COLUMNS
        )
        query, document = _id(record, query_column), _id(record, document_column)
        if query not in queries:
            raise InputError(f"{record.where}: {queries_file} has no query {query!r:.40}.")
        if document not in lines:
            raise InputError(f"{record.where}: {corpus_file} has no document {document!r:.40}.")
        gains[query][lines[document]] = number_in(record, gain_column)
    if not gains:
        raise InputError(f"{split} holds no judgements.")

    def documents() -> Iterator[str]:
        return (text for _, text in _texts_by_id(corpus_file, options))

    judged = [Query(queries[name], own, own_lines.get(name)) for name, own in gains.items()]
    return Retrieval(judged, documents, len(lines))


def _file_in(folder: epath.Path, stem: str) -> str:
    """With any extension, so that it may be compressed or of another format."""
    names = sorted(path.name for path in folder.iterdir())
    found = [name for name in names if name.casefold().startswith(f"{stem}.")]
    if len(found) != 1:
        hint = " To score another split, name its file." if folder.name == _JUDGEMENTS else ""
        raise InputError(
            f"{folder} must have one file {stem}.*, and it has {', '.join(names[:10])}.{hint}"
        )
    return str(folder / found[0])


def _texts_by_id(source: str, options: RecordOptions) -> Iterator[tuple[str, str]]:
    """A text follows its title, if it has one."""
    seen = set()
    for record in read_records(source, options, ["_id"], needs_columns=True):
        name = _id(record, _column(record, "_id"))
        if name in seen:
            raise InputError(f"{record.where}: an earlier row has the _id {name!r:.40} too.")
        seen.add(name)
        cells = record.fields.get("title"), record.fields[_column(record, "text")]
        yield name, " ".join(as_string(as_text(cell, record.where)) for cell in cells).strip()


def _column(record: Record, name: str) -> str:
    names = list(record.fields)
    return names[choose_column(names, name, record.where)]


def _id(record: Record, column: str) -> str:
    return str(record.fields[column]).strip()
