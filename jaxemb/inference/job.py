"""`jaxemb embed`: from files of text to a file of vectors."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxemb.errors import InputError
from jaxemb.formats.decoding import display_name
from jaxemb.formats.journal import Journal
from jaxemb.formats.sources import ReadOptions, can_reread, find_sources, read_texts, size_of
from jaxemb.formats.storage import is_remote, staged
from jaxemb.formats.vectors import Embedding, holds_vectors, vector_format
from jaxemb.inference.options import Attention, EmbedOptions
from jaxemb.progress import Progress, say

if TYPE_CHECKING:
    from jaxemb.inference.model import Model

Dtype = Literal["float32", "float16", "bfloat16"]


@dataclass
class EmbedJob:
    """Whatever can be checked is checked before JAX is imported and the model is loaded."""

    inputs: Sequence[str]
    model: str
    reading: ReadOptions
    options: EmbedOptions
    dtype: Dtype = "float32"
    attention: Attention = "reference"
    warm_up: str = ""

    def __post_init__(self) -> None:
        self._sources = find_sources(self.inputs)
        self._can_reread = all(map(can_reread, self._sources))
        self._part, self._parts = 0, 1

    def results(self, limit: int | None = None) -> Iterator[Embedding]:
        total = limit or self._count()
        return itertools.chain.from_iterable(self._chunks(self._load(), 0, total))

    def write(self, output: str, resume: bool) -> None:
        write = vector_format(output).write
        path = self._check_output(output)
        if resume and not self._can_reread:
            raise InputError("--resume needs files: there is no telling that a pipe is the same.")
        total = self._count()
        path = self._own_part(path)
        journal = Journal(path)
        with journal.opened(resume):
            model = self._load()
            chunks = self._chunks(model, journal.done, total)
            results: Iterator[Embedding] = itertools.chain.from_iterable(chunks)
            if self._can_reread:
                journal.describe(self._identity(model))
                results = itertools.chain(journal.replay(), journal.record(chunks))
            with contextlib.closing(chunks), staged(path, journal.folder) as temporary:
                write(temporary, results)
        say(f"Wrote {path}.")

    def _check_output(self, output: str) -> Path:
        path = Path(output).expanduser()
        if is_remote(output):
            raise InputError(f"Cannot write {output}: write to a local file, then copy it.")
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder.")
        if path.exists():
            if any(Path(source).exists() and path.samefile(source) for source in self._sources):
                raise InputError(f"{path} is both an input and the output. Choose another output.")
            if path.stat().st_size and not holds_vectors(path):
                raise InputError(f"{path} exists and does not hold vectors. Choose another output.")
        return path

    def _own_part(self, path: Path) -> Path:
        import jax

        from jaxemb.sharding import join_hosts

        join_hosts()
        self._part, self._parts = jax.process_index(), jax.process_count()
        if self._parts == 1:
            return path
        if not self._can_reread:
            raise InputError("Several hosts cannot share a pipe. Give them files.")
        return path.with_suffix(f".part-{self._part:03}-of-{self._parts:03}{path.suffix}")

    def _texts(self, source: str) -> Iterator[str | list[str]]:
        texts = read_texts(source, self.reading)
        first = next(texts, None)
        if first is None:
            raise InputError(f"{display_name(source)} is empty.")
        return itertools.chain([first], texts)

    def _count(self) -> int | None:
        """Read all the files once, so that a bad line is found now and not hours in."""
        counts = [sum(1 for _ in self._texts(name)) for name in self._sources if can_reread(name)]
        return sum(counts) if self._can_reread else None

    def _load(self) -> "Model":
        from jaxemb.inference.model import load

        computes_in: Any = "bfloat16" if self.dtype == "bfloat16" else "float32"
        model = load(self.model, dtype=computes_in, attention=self.attention, warm_up=self.warm_up)
        self.options.layer_numbers(model.num_layers)
        return model

    def _chunks(self, model: "Model", done: int, total: int | None) -> Any:
        from jaxemb.inference.model import embed_chunks

        first = self._part + done * self._parts
        texts = itertools.chain.from_iterable(map(self._texts, self._sources))
        own = itertools.islice(texts, first, total, self._parts)
        share = total and len(range(self._part, total, self._parts))
        with Progress("Embedding", share, done=done, show=share is None or share > 100) as progress:
            for chunk in embed_chunks(model, own, self.options):
                progress.advance(len(chunk))
                yield [self._stored(result, first + result.line * self._parts) for result in chunk]

    def _stored(self, result: Embedding, line: int) -> Embedding:
        with np.errstate(over="ignore"):
            vectors = result.vectors.astype("f4" if self.dtype == "float32" else "f2", copy=False)
        if not np.isfinite(vectors).all():
            cure = "Use --dtype float32" if self.dtype != "float32" else "Its weights are damaged"
            raise InputError(f"Text {line + 1}: the model's vectors are not finite. {cure}.")
        return dataclasses.replace(result, vectors=vectors, line=line)

    def _identity(self, model: "Model") -> dict[str, Any]:
        """What must be the same for a job to go on from another's results."""
        return {
            "inputs": [
                [Path(source).name, size_of(source), _changed_at(source)]
                for source in self._sources
            ],
            "model": model._stored.fingerprint(),
            "flags": [self.reading.model_dump(), vars(self.options), self.dtype, self.attention],
            "warm_up": self.warm_up,
        }


def _changed_at(source: str) -> int | None:
    return Path(source).stat().st_mtime_ns if Path(source).is_file() else None
