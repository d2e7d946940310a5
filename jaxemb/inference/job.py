"""`jaxemb embed`: from files of text to a file of vectors."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from etils import epath

from jaxemb.errors import InputError
from jaxemb.formats.sources import can_reread, describe, find_sources
from jaxemb.formats.vectors import Embedding, holds_vectors, vector_format
from jaxemb.inference.embedder import Embedder
from jaxemb.inference.journal import Journal
from jaxemb.progress import Progress, say
from jaxemb.storage.paths import locate
from jaxemb.storage.writing import staged

if TYPE_CHECKING:
    from jaxemb.inference.model import Model


class EmbedJob:
    """Whatever can be checked is checked before JAX is imported and the model is loaded."""

    def __init__(self, inputs: Sequence[str], embedder: Embedder):
        self._embedder, self._sources = embedder, find_sources(inputs)
        self._can_reread = all(map(can_reread, self._sources))
        self._part, self._parts = 0, 1

    def results(self, limit: int | None = None) -> Iterator[Embedding]:
        total = limit or self._count()
        return itertools.chain.from_iterable(self._chunks(self._embedder.load(), 0, total))

    def write(self, output: str, resume: bool) -> None:
        write, path = vector_format(output, self._embedder.sentences).write, locate(output)
        self._check_output(path)
        if resume and not self._can_reread:
            raise InputError("--resume needs files: there is no telling that a pipe is the same.")
        total = self._count()

        from jaxemb.cluster import hosts

        with hosts.together(), contextlib.ExitStack() as stack:
            path = self._own_part(path)
            journal = Journal(path)
            stack.enter_context(journal.opened(resume))
            model = self._embedder.load()
            chunks = self._chunks(model, journal.done, total)
            results: Iterator[Embedding] = itertools.chain.from_iterable(chunks)
            if self._can_reread:
                identity = self._embedder.identity(self._embedder.fingerprint(model._stored))
                journal.describe({"inputs": describe(self._sources), **identity})
                results = itertools.chain(journal.replay(), journal.record(chunks))
            with contextlib.closing(chunks), staged(path, journal.folder) as temporary:
                write(temporary, results)
        say(f"Wrote {path}.")

    def _check_output(self, path: epath.Path) -> None:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. For parts, end its name in /.")
        if path.exists():
            if any(_is_same(str(path), source) for source in self._sources):
                raise InputError(f"{path} is both an input and the output. Choose another output.")
            if path.stat().length and not holds_vectors(path):
                raise InputError(f"{path} exists and does not hold vectors. Choose another output.")

    def _own_part(self, path: epath.Path) -> epath.Path:
        import jax

        self._part, self._parts = jax.process_index(), jax.process_count()
        if self._parts == 1:
            return path
        if not self._can_reread:
            raise InputError("Several hosts cannot share a pipe. Give them files.")
        if path.suffix.lower() == ".npy":
            raise InputError("Several hosts need line numbers, which .npy lacks. Write .parquet.")
        return path.parent / f"{path.stem}.part-{self._part:03}-of-{self._parts:03}{path.suffix}"

    def _count(self) -> int | None:
        count = self._embedder.count(list(filter(can_reread, self._sources)))
        return count if self._can_reread else None

    def _chunks(
        self, model: "Model", done: int, total: int | None
    ) -> Generator[list[Embedding], None, None]:
        from jaxemb.inference.model import embed_chunks

        embedder, first = self._embedder, self._part + done * self._parts
        texts = itertools.chain.from_iterable(map(embedder.texts, self._sources))
        own = itertools.islice(texts, first, total, self._parts)
        share = total and len(range(self._part, total, self._parts))
        with Progress("Embedding", share, done=done, show=share is None or share > 100) as progress:
            for chunk in embed_chunks(model, own, embedder.options):
                progress.advance(len(chunk))
                yield [embedder.to_store(each, first + each.line * self._parts) for each in chunk]


def _is_same(name: str, other: str) -> bool:
    both_here = Path(name).exists() and Path(other).exists()
    return Path(name).samefile(other) if both_here else name == other
