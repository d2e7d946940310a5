"""`jaxemb embed` for a large corpus: many workers, and a folder of Parquet parts."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from jaxemb.batching.packing import in_chunks
from jaxemb.checkpoint.migrations import caveats_in_words
from jaxemb.checkpoint.model_files import read_model
from jaxemb.devices.parallel_writing import Group, Receipt, in_groups, make_shards
from jaxemb.devices.workers import Workers
from jaxemb.errors import Caveats, InputError, ModelError, warn_of
from jaxemb.formats.manifests import manifest
from jaxemb.formats.sources import can_reread, describe, divide, find_sources
from jaxemb.formats.texts import Input, Words
from jaxemb.formats.writers.vector_files import SHARDS_MANIFEST, SHARDS_VERSION
from jaxemb.formats.writers.vector_formats import vector_format
from jaxemb.inference.model import Model, check_options, embed_chunks
from jaxemb.jobs.embedder import Embedder
from jaxemb.progress import say
from jaxemb.storage.paths import absolute, locate
from jaxemb.storage.resumable import ShardFolder
from jaxemb.storage.writing import write_files

SHARD_CHARACTERS = 1 << 19  # about 300 MB of BERT-base's vectors

_loading = threading.Lock()  # a Dask worker runs tasks in several threads
Texts = tuple[int, list[str | Words]]  # the first one's line, and the texts


@dataclasses.dataclass(frozen=True)
class _Embedding:
    embedder: Embedder
    fingerprint: str
    suffix: ClassVar[str] = ".parquet"

    @functools.cached_property
    def _model(self) -> Model:
        model = self.embedder.load()
        if self.embedder.fingerprint(model.stored) != self.fingerprint:
            raise ModelError(
                f"A worker finds other weights in {self.embedder.model}. If that run is still"
                " going, name one of its checkpoints."
            )
        return model

    def batches(self, group: Group) -> Iterator[Texts]:
        texts = self.embedder.all_texts(group.sources, expected=group.size)
        line = group.identity["first_line"]
        for batch in in_chunks(texts, lambda text: len("".join(text)), SHARD_CHARACTERS):
            yield line, batch
            line += len(batch)

    def write(self, batch: Texts, path: Path) -> Receipt:
        (first, texts), embedder = batch, self.embedder
        notes = Caveats()
        with _loading:
            model = self._model
        chunks = embed_chunks(model.runner, map(Input, texts), embedder.options, notes)
        results = itertools.chain.from_iterable(chunks)
        stored = (embedder.to_store(result, first + result.line) for result in results)
        vector_format(path, embedder.sentences).write(path, stored)
        return {"texts": len(texts), "notes": notes}


def embed_to_shards(
    inputs: Sequence[str], embedder: Embedder, output: str, scheduler: str | None
) -> None:
    """Make the folder, or the parts of it that an earlier try left undone."""
    sources, folder = find_sources(inputs), ShardFolder(output)
    if not all(map(can_reread, sources)):
        raise InputError("Workers cannot share a pipe. Give them files.")
    folder.check_is_free()
    if locate(embedder.model).exists():
        embedder = dataclasses.replace(embedder, model=str(absolute(embedder.model)))
    model = Model(read_model(embedder.model))
    check_options(model.runner, embedder.options)
    maker = _Embedding(embedder, embedder.fingerprint(model.stored))
    job = {"format": SHARDS_VERSION, **embedder.identity(maker.fingerprint)}
    released = embedder.released_identity(model.stored)
    with Workers(scheduler) as workers, folder.opened(job, released):
        groups = _groups(
            [share for source in sources for share in divide(source)], embedder, workers
        )
        parts = make_shards(maker, groups, folder, workers, "Embedding")
        listed = [{"file": part["file"], "texts": part["texts"]} for part in parts]
        write_files(folder.path, {SHARDS_MANIFEST: manifest(SHARDS_VERSION, parts=listed)})
    warn_of(sum((caveats_in_words(part["notes"]) for part in parts), Caveats()))
    say(
        f"Wrote {output}: {sum(part['texts'] for part in parts):,} texts in {len(parts):,} part(s)."
    )


def _groups(sources: list[str], embedder: Embedder, workers: Workers) -> list[Group]:
    """Lines are numbered on through all the sources, so each group's texts are counted first."""
    facts, grouped = dict(zip(sources, describe(sources), strict=True)), in_groups(sources)
    counts = list(workers.map(embedder.count, grouped))
    firsts = itertools.accumulate(counts, initial=0)
    return [
        Group(names, count, {"sources": [facts[name] for name in names], "first_line": first})
        for names, count, first in zip(grouped, counts, firsts, strict=False)
    ]
