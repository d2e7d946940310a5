"""The finished part of an embedding job, kept so that an interrupted job can go on.

Neither HDF5 nor Parquet survives a kill in mid-write, so the output itself cannot serve.
"""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from etils import epath

from jaxemb.errors import InputError
from jaxemb.formats.embeddings import Embedding
from jaxemb.formats.manifests import manifest, read_manifest
from jaxemb.formats.writers.vector_formats import from_stored
from jaxemb.storage.locks import FLOCK_FILE, LOCK_FILE, FolderLock
from jaxemb.storage.paths import open_binary, remove_if_empty
from jaxemb.storage.writing import clear_locked, remove_staged, staged, write_files

FORMAT_VERSION = 1
_MANIFEST = "job.json"


class Journal:
    """A folder beside the output, with a file for each chunk, named for the texts done so far."""

    def __init__(self, output: epath.Path):
        self.folder = output.parent / f"{output.name}.partial"
        self._claim = FolderLock(self.folder)
        self._chunks: list[epath.Path] = []

    @property
    def done(self) -> int:
        """How many texts are finished, up to the first gap."""
        return int(self._chunks[-1].stem) if self._chunks else 0

    def _stored_chunks(self) -> list[epath.Path]:
        paths = self.folder.iterdir()
        return sorted(path for path in paths if re.fullmatch(r"\d+\.npz", path.name))

    def _find_chunks(self) -> None:
        for path in self._stored_chunks():
            with _opened_chunk(path) as stored:
                count = len(json.loads(stored["labels"].tobytes()))
            if int(path.stem) != self.done + count:  # the chunk before it is missing
                break
            self._chunks.append(path)

    @contextlib.contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        """Hold the folder. It is removed on success, and whenever it holds no finished work."""
        ours = (self.folder / name for name in (FLOCK_FILE, LOCK_FILE, _MANIFEST))
        if self.folder.exists() and not any(path.exists() for path in ours):
            raise InputError(f"{self.folder} is in the way. Move it, or choose another output.")
        try:
            with self._claim:
                self._find_chunks()
                if self.done and not resume:
                    raise InputError(
                        f"An interrupted job left {self.done:,} finished texts in {self.folder}."
                        " Add --resume to go on, or delete that folder to start again."
                    )
                remove_staged(self.folder)
                try:
                    yield
                except BaseException:
                    if not self._stored_chunks():
                        self._clear()
                    raise
                self._clear()
        finally:
            remove_if_empty(self.folder)

    def check_is_held(self) -> None:
        self._claim.check()

    def _clear(self) -> None:
        self.check_is_held()
        clear_locked(self.folder, last=_MANIFEST)

    def describe(self, job: Mapping[str, object], released: Mapping[str, object]) -> None:
        """Record what the job is, or check that it is the one recorded.

        `released` has the values that an earlier release would have recorded for this job.
        """
        if self.done:
            self._check_is_same(job, released)
        for past_a_gap in self._stored_chunks()[len(self._chunks) :]:
            past_a_gap.unlink()
        if not self.done:
            write_files(self.folder, {_MANIFEST: manifest(FORMAT_VERSION, **job)})

    def _check_is_same(self, job: Mapping[str, object], released: Mapping[str, object]) -> None:
        before = read_manifest(self.folder / _MANIFEST, FORMAT_VERSION)
        for key, value in json.loads(json.dumps(job)).items():
            if before.get(key) not in (value, released.get(key, value)):
                raise InputError(
                    f"Cannot resume: the interrupted job differs from this one in its {key}."
                    f" Repeat its command, or delete {self.folder} to start again."
                )

    def replay(self) -> Iterator[Embedding]:
        for path in self._chunks:
            with _opened_chunk(path) as stored:
                labels, vectors = json.loads(stored["labels"].tobytes()), stored["vectors"]
            ends = np.cumsum([len(words) for words, _, _ in labels])
            for (words, spans, line), rows in zip(
                labels, np.split(vectors, ends[:-1], -2), strict=True
            ):
                yield from_stored(words, spans, rows, line)

    def record(self, chunks: Iterable[list[Embedding]]) -> Iterator[Embedding]:
        """Pass results on, each chunk once it is safely stored."""
        done = self.done
        for chunk in chunks:
            done += len(chunk)
            labels = json.dumps([(result.words, result.spans, result.line) for result in chunk])
            vectors = np.concatenate([result.vectors for result in chunk], axis=-2)
            self.check_is_held()
            with staged(self.folder / f"{done:012}.npz") as temporary:
                np.savez(
                    temporary, labels=np.frombuffer(labels.encode(), np.uint8), vectors=vectors
                )
            del vectors
            yield from chunk


@contextlib.contextmanager
def _opened_chunk(path: epath.Path) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with open_binary(path) as file, np.load(file) as stored:
            yield stored
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
        raise InputError(f"{path} is damaged. Delete it, and resume again.") from None
