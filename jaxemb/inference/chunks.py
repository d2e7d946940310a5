"""Feeding any number of texts through a model, a chunk at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from jax.sharding import Mesh

from jaxemb.batching.packing import in_chunks
from jaxemb.devices import sharding
from jaxemb.formats.embeddings import Embedding
from jaxemb.inference.pipeline import Work, run_chunks
from jaxemb.inference.requests import Request

_CHUNK_BYTES = 1 << 30  # of vectors, in the worst case of a piece for every character


class Job(Protocol):
    """What is to be made of each text: vectors for its words, for some spans, or for all of it."""

    layers: list[int]

    def prepare(self, requests: Sequence[Request], first_line: int, notes: Counter[str]) -> Work:
        """What the user should be warned of is counted in `notes`."""

    def report(self, notes: Counter[str]) -> None: ...


def run_job(
    job: Job, requests: Iterable[Request], dim: int, mesh: Mesh, notes: Counter[str] | None = None
) -> Iterator[list[Embedding]]:
    """Results a chunk at a time. Where a chunk ends depends only on where it began.

    What the user should be warned of is counted in `notes`, if given, and else reported.
    """
    counted = Counter[str]() if notes is None else notes
    characters = (1 << 16 if sharding.platform(mesh) == "cpu" else 1 << 19) * mesh.size
    characters = min(characters, _CHUNK_BYTES // (4 * len(job.layers) * dim))
    return run_chunks(
        _numbered_chunks(requests, characters),
        lambda chunk: job.prepare(*chunk, counted),
        job.layers,
        mesh,
        before_last=lambda: job.report(counted) if notes is None else None,
    )


def _numbered_chunks(
    requests: Iterable[Request], characters: int
) -> Iterator[tuple[Sequence[Request], int]]:
    """Each chunk, and the number of its first text."""
    first = 0
    for chunk in in_chunks(requests, lambda request: request, characters):
        yield chunk, first
        first += len(chunk)
