"""The finished part of an embedding job, kept so that an interrupted job can go on.

Neither HDF5 nor Parquet survives a kill in mid-write, so the output itself cannot serve.
"""

import contextlib
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from etils import epath

from jaxemb.errors import InputError
from jaxemb.formats.manifests import manifest, read_manifest
from jaxemb.formats.vectors import Embedding, from_stored
from jaxemb.storage.claims import CLAIM, LOCK, Claim
from jaxemb.storage.writing import remove_staged, staged, write_files

FORMAT_VERSION = 1
_MANIFEST = "job.json"


class Journal:
    """A folder beside the output, with a file for each chunk, named for the texts done so far."""

    def __init__(self, output: epath.Path):
        self.folder = output.parent / f"{output.name}.partial"

    def _chunks(self) -> list[epath.Path]:
        return sorted(
            path for path in self.folder.iterdir() if re.fullmatch(r"\d+\.npz", path.name)
        )

    @property
    def done(self) -> int:
        return max((int(chunk.stem) for chunk in self._chunks()), default=0)

    @contextlib.contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        """Hold the folder. It is removed on success, and whenever it holds no finished work."""
        ours = (self.folder / name for name in (LOCK, CLAIM, _MANIFEST))
        if self.folder.exists() and not any(path.exists() for path in ours):
            raise InputError(f"{self.folder} is in the way. Move it, or choose another output.")
        is_spent = False
        try:
            with Claim(self.folder):
                if self.done and not resume:
                    raise InputError(
                        f"An interrupted job left {self.done:,} finished texts in {self.folder}."
                        " Add --resume to go on, or delete that folder to start again."
                    )
                remove_staged(self.folder)
                try:
                    yield
                    is_spent = True
                finally:
                    is_spent = is_spent or not self.done
        finally:
            if is_spent:
                self.folder.rmtree(missing_ok=True)

    def describe(self, job: Mapping[str, object]) -> None:
        """Record what the job is, or check that it is the one recorded."""
        if not self.done:
            write_files(self.folder, {_MANIFEST: manifest(FORMAT_VERSION, **job)})
        before = read_manifest(self.folder / _MANIFEST, FORMAT_VERSION)
        for key, value in json.loads(json.dumps(job)).items():
            if before.get(key) != value:
                raise InputError(
                    f"Cannot resume: the interrupted job differs from this one in its {key}."
                    f" Repeat its command, or delete {self.folder} to start again."
                )

    def replay(self) -> Iterator[Embedding]:
        for path in self._chunks():
            try:
                with np.load(io.BytesIO(path.read_bytes())) as stored:
                    labels, vectors = json.loads(stored["labels"].tobytes()), stored["vectors"]
            except (zipfile.BadZipFile, ValueError, EOFError):
                raise InputError(f"{path} is damaged. Delete it and those after it.") from None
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
            with staged(self.folder / f"{done:012}.npz") as temporary:
                np.savez(
                    temporary, labels=np.frombuffer(labels.encode(), np.uint8), vectors=vectors
                )
            del vectors
            yield from chunk
