"""Reading back what `jaxemb embed` wrote: one file, or the shards of a larger job."""

import contextlib
import heapq
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jaxemb.errors import InputError, first_line
from jaxemb.formats.embeddings import Embedding
from jaxemb.formats.manifests import read_manifest
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.sources import can_reread, find_sources
from jaxemb.formats.writers.vector_formats import SENTENCE_FORMATS, vector_format
from jaxemb.storage.paths import Name, locate, open_binary, storage_errors
from jaxemb.storage.resumable import check_finished
from jaxemb.storage.writing import folder_contents

SHARDS_VERSION = 1
SHARDS_MANIFEST = "_vectors.json"  # Readers of Parquet folders skip names that begin with _.
MIN_COSINE_WITH_ITSELF = 0.995
"""Neighbouring layers have a lower cosine, and the same vectors in half precision a higher one."""


class _NotVectorsError(InputError):
    """The file can be read, and is not as `embed` writes it."""


@contextlib.contextmanager
def _opened(path: Name) -> Iterator[IO[bytes]]:
    with storage_errors(f"Cannot read {path}"), open_binary(path) as file:
        try:
            yield file
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise _NotVectorsError(
                f"{path} is damaged, or is not from jaxemb embed: {first_line(error)}."
            ) from None


def _read(path: str) -> Iterator[Embedding]:
    read = vector_format(path, sentences=True).read  # These readers also read word vectors.
    with _opened(path) as file:
        yield from read(file)


def holds_vectors(path: Name) -> bool:
    """The name cannot tell: users' data and weights end the same way."""
    if isinstance(path, MemorySource) or Path(path).suffix.lower() not in SENTENCE_FORMATS:
        return False
    if locate(path).is_dir() or not can_reread(str(path)):
        return False
    try:
        next(_read(str(path)), None)
    except _NotVectorsError:
        return False
    return True


def is_from_embed(path: Name) -> bool:
    """Whether the file is as `embed` left it, and so holds nothing that cannot be made again."""
    try:
        with _opened(path) as file:
            return vector_format(path, sentences=True).is_ours(file)
    except _NotVectorsError:
        return False


def read_embeddings(*paths: Name) -> Iterator[Embedding]:
    """Read what `jaxemb embed` wrote. The shards in a folder or a glob are merged in line order."""
    sources = find_sources(paths)
    for folder in {locate(source).parent for source in sources}:
        check_finished(folder)
    for path in paths:
        _check_has_every_shard(path)
    _check_is_one_launch(sources)
    if len(sources) == 1:
        return _read(sources[0])
    merged = heapq.merge(*map(_read_lazily, sources), key=lambda entry: entry[0])
    return (result for _, result in merged if result is not None)


def _check_has_every_shard(name: Name) -> None:
    folder = locate(name)
    if not (folder / SHARDS_MANIFEST).exists():
        return
    listed = read_manifest(folder / SHARDS_MANIFEST, SHARDS_VERSION, "parts")["parts"]
    missing = {part["file"] for part in listed} - folder_contents(folder)
    if missing:
        raise InputError(
            f"{name} lacks {len(missing):,} of its parts, such as {min(missing)}. Put them back,"
            f" or read the others as {folder}/part-*."
        )


def _check_is_one_launch(sources: list[str]) -> None:
    """A rerun on another number of hosts leaves the earlier shards beside its own."""
    matches = [re.fullmatch(r"(.*)\.part-\d+-of-(\d+)\.\w+", source) for source in sources]
    host_counts: dict[str, str] = {}
    for match in filter(None, matches):
        output, count = match.groups()
        if host_counts.setdefault(output, count) != count:
            raise InputError(
                f"The parts of {output} are from jobs on {int(host_counts[output])} and on"
                f" {int(count)} hosts. Name one job's, as in {output}.part-*-of-{count}.*."
            )


def _read_lazily(source: str) -> Iterator[tuple[int, Embedding | None]]:
    """Each result with its line, after a placeholder that has only the first line's number.

    `heapq.merge` takes one item from every shard at the start, and there may be thousands. With
    the placeholder, a shard stays closed until the merge reaches it.
    """
    start = next((result.line for result in _read(source)), None)
    if start is not None:
        yield start, None
        yield from ((result.line, result) for result in _read(source))
