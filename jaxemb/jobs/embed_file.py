"""`jaxemb embed`: from files of text to a file of vectors."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from etils import epath

from jaxemb.errors import InputError
from jaxemb.formats.embeddings import Embedding
from jaxemb.formats.sources import can_reread, describe, find_sources
from jaxemb.formats.texts import Input
from jaxemb.formats.writers.vector_files import is_from_embed
from jaxemb.formats.writers.vector_formats import vector_format
from jaxemb.jobs.embedder import Embedder
from jaxemb.jobs.journal import Journal
from jaxemb.progress import Progress, say
from jaxemb.storage.paths import filesystem, is_remote
from jaxemb.storage.writing import check_writable, follow_links, staged

if TYPE_CHECKING:
    from jaxemb.inference.model import Model


class EmbedJob:
    """Whatever can be checked is checked before JAX is imported and the model is loaded."""

    def __init__(self, inputs: Sequence[str], embedder: Embedder):
        self._embedder, self._sources = embedder, find_sources(inputs)
        self._can_reread = all(map(can_reread, self._sources))
        self._part, self._parts = 0, 1

    def results(self, limit: int | None = None) -> Iterator[Embedding]:
        total = None if limit else self._count()
        return itertools.chain.from_iterable(self._chunks(self._embedder.load(), 0, total, limit))

    def write(self, output: str, resume: bool, overwrite: bool = False) -> None:
        write, path = vector_format(output, self._embedder.sentences).write, follow_links(output)
        self._check_output(path, overwrite)
        if resume and not self._can_reread:
            raise InputError("--resume needs files: there is no telling that a pipe is the same.")
        total = self._count()

        from jaxemb.devices import hosts

        with hosts.together(), contextlib.ExitStack() as stack:
            path = self._own_part(path)
            self._check_output(path, overwrite)
            journal = Journal(path)
            stack.enter_context(journal.opened(resume))
            if not is_remote(path) and path.exists():  # the old output may be private
                Path(journal.folder).chmod(0o700)
            model = self._embedder.load()
            chunks = self._chunks(model, journal.done, total)
            results: Iterator[Embedding] = itertools.chain.from_iterable(chunks)
            if total is not None:
                identity = self._embedder.identity(self._embedder.fingerprint(model.stored))
                released = self._embedder.released_identity(model.stored)
                journal.describe({"inputs": describe(self._sources), **identity}, released)
                results = itertools.chain(journal.replay(), journal.record(chunks))
                results = self._with_every_line(results, total)
            with contextlib.closing(chunks), staged(path, journal.folder) as temporary:
                write(temporary, results)
                journal.check_is_held()
                self._check_output(path, overwrite)  # hours may have passed
        say(f"Wrote {path}.")

    def _check_output(self, path: epath.Path, overwrite: bool) -> None:
        check_writable(path)
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. For parts, end its name in /.")
        if not path.exists():
            return
        if any(_is_same(str(path), source) for source in self._sources):
            raise InputError(f"{path} is both an input and the output. Choose another output.")
        if not is_remote(path) and not Path(path).is_file():
            raise InputError(f"{path} is a pipe or a device. To print JSON Lines, leave out -o.")
        is_empty = not filesystem(path).size(str(path))
        if not (overwrite or is_empty or is_from_embed(path)):
            raise InputError(
                f"{path} exists, and nothing shows that jaxemb embed wrote it. Choose another"
                " output, or add --overwrite to replace it."
            )

    def _with_every_line(self, results: Iterator[Embedding], total: int) -> Iterator[Embedding]:
        for line in range(self._part, total, self._parts):
            result = next(results, None)
            if result is None or result.line != line:
                raise InputError(
                    f"The vectors of text {line + 1:,} are missing. Delete the folder that ends"
                    " in .partial beside the output, and start again."
                )
            yield result
        yield from results  # this is empty, and reads the inputs to their end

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
        self, model: "Model", done: int, total: int | None, limit: int | None = None
    ) -> Generator[list[Embedding], None, None]:
        from jaxemb.inference.model import embed_chunks

        embedder, first = self._embedder, self._part + done * self._parts
        own = itertools.islice(embedder.all_texts(self._sources, total), first, limit, self._parts)
        share = limit or (total and len(range(self._part, total, self._parts)))
        with Progress("Embedding", share, done=done, show=share is None or share > 100) as progress:
            for chunk in embed_chunks(model.runner, map(Input, own), embedder.options):
                progress.advance(len(chunk))
                yield [embedder.to_store(each, first + each.line * self._parts) for each in chunk]


def _is_same(name: str, other: str) -> bool:
    both_here = Path(name).exists() and Path(other).exists()
    return Path(name).samefile(other) if both_here else name == other
