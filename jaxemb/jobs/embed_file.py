"""`jaxemb embed`: from files of text to one file of vectors.

Neither HDF5 nor Parquet survives being killed in mid-write. So each chunk of results is also saved
as a shard in `OUTPUT.partial/`, and a job that resumes writes those shards out again first.
A shard's name counts the texts up to its end.
"""

import contextlib
import itertools
import json
import zipfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from etils import epath

from jaxemb.errors import InputError
from jaxemb.formats.embeddings import Embedding
from jaxemb.formats.manifests import read_manifest
from jaxemb.formats.sources import can_reread, describe, find_sources
from jaxemb.formats.writers.vector_files import is_from_embed
from jaxemb.formats.writers.vector_formats import from_stored, vector_format
from jaxemb.jobs.embedder import Embedder
from jaxemb.progress import Progress, say
from jaxemb.storage.locks import FolderLock
from jaxemb.storage.paths import filesystem, is_remote, open_binary
from jaxemb.storage.resumable import JOB_FILE, ShardFolder
from jaxemb.storage.writing import check_writable, follow_links, remove_staged, staged

if TYPE_CHECKING:
    from jaxemb.inference.model import Model

_FORMAT_VERSION = 1


class EmbedJob:
    """Whatever can be checked is checked before JAX is imported and the model is loaded."""

    def __init__(self, inputs: Sequence[str], embedder: Embedder):
        self._embedder = embedder
        self._sources = find_sources(inputs)
        self._can_reread = all(map(can_reread, self._sources))
        # Of n hosts, each embeds every n-th text into a file of its own.
        self._host = 0
        self._num_hosts = 1

    def results(self, limit: int | None = None) -> Iterator[Embedding]:
        total = None if limit else self._count()
        chunks = self._embed(self._embedder.load(), total, limit=limit)
        return itertools.chain.from_iterable(chunks)

    def write(self, output: str, resume: bool, overwrite: bool = False) -> None:
        write = vector_format(output, self._embedder.sentences).write
        path = follow_links(output)
        self._check_output(path, overwrite)
        if resume and not self._can_reread:
            raise InputError("--resume needs files: there is no telling that a pipe is the same.")
        total = self._count()

        from jaxemb.devices import hosts

        with hosts.together(), contextlib.ExitStack() as stack:
            path = self._output_of_this_host(path)
            self._check_output(path, overwrite)
            folder = ShardFolder(f"{path}.partial", is_temporary=True)
            lock = stack.enter_context(folder.locked())
            finished, done = _finished_shards(folder)
            if done and not resume:
                raise InputError(
                    f"An interrupted job left {done:,} finished texts in {folder.path}."
                    " Add --resume to keep them, or delete that folder to start again."
                )
            remove_staged(folder.path)
            if not is_remote(path) and path.exists():  # the old output may be private
                Path(folder.path).chmod(0o700)

            model = self._embedder.load()
            chunks = self._embed(model, total, done)
            results: Iterator[Embedding] = itertools.chain.from_iterable(chunks)
            if total is not None:  # a job that reads a pipe cannot resume, and so saves no shards
                self._record_job(folder, model, finished)
                saved = _save_shards(folder, lock, chunks, done)
                results = itertools.chain(_read_shards(folder, finished), saved)
                results = self._check_every_line(results, total)
            with contextlib.closing(chunks), staged(path, within=folder.path) as temporary:
                write(temporary, results)
                lock.check()
                self._check_output(path, overwrite)  # hours may have passed
        say(f"Wrote {path}.")

    def _embed(
        self, model: "Model", total: int | None, done: int = 0, limit: int | None = None
    ) -> Generator[list[Embedding], None, None]:
        """This host's results, a chunk at a time, after the `done` that it already has."""
        first_line = self._host + done * self._num_hosts
        texts = self._embedder.all_texts(self._sources, total)
        own_texts = itertools.islice(texts, first_line, limit, self._num_hosts)
        count = limit if total is None else len(self._own_lines(total))
        with Progress("Embedding", count, done=done, show=count is None or count > 100) as progress:
            for chunk in self._embedder.embed(model, own_texts, first_line, self._num_hosts):
                progress.advance(len(chunk))
                yield chunk

    def _own_lines(self, total: int) -> range:
        return range(self._host, total, self._num_hosts)

    def _count(self) -> int | None:
        """How many texts there are, or None if some come from a pipe."""
        count = self._embedder.count(list(filter(can_reread, self._sources)))
        return count if self._can_reread else None

    def _output_of_this_host(self, path: epath.Path) -> epath.Path:
        import jax

        self._host = jax.process_index()
        self._num_hosts = jax.process_count()
        if self._num_hosts == 1:
            return path
        if not self._can_reread:
            raise InputError("Several hosts cannot share a pipe. Give them files.")
        if path.suffix.lower() == ".npy":
            raise InputError("Several hosts need line numbers, which .npy lacks. Write .parquet.")
        shard = f"part-{self._host:03}-of-{self._num_hosts:03}"
        return path.parent / f"{path.stem}.{shard}{path.suffix}"

    def _record_job(self, folder: ShardFolder, model: "Model", finished: list[str]) -> None:
        """Start or resume the job in the folder, and drop the shards that follow a missing one."""
        if finished:  # refuse a format that is newer than ours
            read_manifest(folder.path / JOB_FILE, _FORMAT_VERSION)
        job = {"format_version": _FORMAT_VERSION, "inputs": describe(self._sources)}
        identity = self._embedder.identity(model.stored)
        released = self._embedder.released_identity(model.stored)
        folder.record_job(job | identity, released, is_resuming=bool(finished))
        folder.remove(folder.path / name for name in folder.shards().difference(finished))

    def _check_output(self, path: epath.Path, overwrite: bool) -> None:
        check_writable(path)
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. For shards, end its name in /.")
        if not path.exists():
            return
        if any(_is_same_file(str(path), source) for source in self._sources):
            raise InputError(f"{path} is both an input and the output. Choose another output.")
        if not is_remote(path) and not Path(path).is_file():
            raise InputError(f"{path} is a pipe or a device. To print JSON Lines, leave out -o.")
        is_empty = not filesystem(path).size(str(path))
        if not (overwrite or is_empty or is_from_embed(path)):
            raise InputError(
                f"{path} exists, and nothing shows that jaxemb embed wrote it. Choose another"
                " output, or add --overwrite to replace it."
            )

    def _check_every_line(self, results: Iterator[Embedding], total: int) -> Iterator[Embedding]:
        for line in self._own_lines(total):
            result = next(results, None)
            if result is None or result.line != line:
                raise InputError(
                    f"The vectors of text {line + 1:,} are missing. Delete the folder that ends"
                    " in .partial beside the output, and start again."
                )
            yield result
        yield from results  # nothing is left, but this reads the inputs to their end


def _is_same_file(name: str, other: str) -> bool:
    both_local = Path(name).exists() and Path(other).exists()
    return Path(name).samefile(other) if both_local else name == other


def _finished_shards(folder: ShardFolder) -> tuple[list[str], int]:
    """The shards before the first missing one, and how many texts they hold."""
    finished = []
    done = 0
    for name in sorted(folder.shards()):
        with _open_shard(folder.path / name) as stored:
            count = len(json.loads(stored["labels"].tobytes()))
        if name != f"{done + count:012}.npz":
            break
        finished.append(name)
        done += count
    return finished, done


def _save_shards(
    folder: ShardFolder, lock: FolderLock, chunks: Iterable[list[Embedding]], done: int
) -> Iterator[Embedding]:
    """Save each chunk as a shard, and then pass its results on."""
    for chunk in chunks:
        done += len(chunk)
        labels = json.dumps([(result.words, result.spans, result.line) for result in chunk])
        vectors = np.concatenate([result.vectors for result in chunk], axis=-2)
        lock.check()
        with staged(folder.path / f"{done:012}.npz") as temporary:
            np.savez(temporary, labels=np.frombuffer(labels.encode(), np.uint8), vectors=vectors)
        del vectors
        yield from chunk


def _read_shards(folder: ShardFolder, names: list[str]) -> Iterator[Embedding]:
    for name in names:
        with _open_shard(folder.path / name) as stored:
            labels = json.loads(stored["labels"].tobytes())
            vectors = stored["vectors"]
        start = 0
        for words, spans, line in labels:
            yield from_stored(words, spans, vectors[..., start : start + len(words), :], line)
            start += len(words)


@contextlib.contextmanager
def _open_shard(path: epath.Path) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with open_binary(path) as file, np.load(file) as stored:
            yield stored
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
        raise InputError(f"{path} is damaged. Delete it, and resume again.") from None
