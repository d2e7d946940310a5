"""`jaxemb embed` for a large corpus: many workers, and a folder of Parquet shards."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from jaxemb.batching.packing import in_chunks
from jaxemb.checkpoint.huggingface.destination import Destination
from jaxemb.checkpoint.migrations import caveats_in_words
from jaxemb.checkpoint.model_files import read_model
from jaxemb.devices.parallel_writing import Group, Receipt, in_groups, make_shards
from jaxemb.devices.workers import Workers
from jaxemb.errors import Caveats, InputError, ModelError, warn_of
from jaxemb.formats.manifests import manifest
from jaxemb.formats.sources import can_reread, describe, divide, find_sources
from jaxemb.formats.texts import Words
from jaxemb.formats.writers.vector_files import SHARDS_MANIFEST, SHARDS_VERSION
from jaxemb.formats.writers.vector_formats import vector_format
from jaxemb.inference.model import Model, check_options
from jaxemb.jobs.embedder import Embedder
from jaxemb.progress import say
from jaxemb.storage.paths import absolute, locate
from jaxemb.storage.resumable import ShardFolder
from jaxemb.storage.writing import write_files

SHARD_CHARACTERS = 1 << 19  # about 300 MB of BERT-base's vectors

_loading = threading.Lock()  # a Dask worker runs tasks in several threads
Batch = tuple[int, list[str | Words]]  # the first text's line, and the texts


@dataclasses.dataclass(frozen=True)
class _VectorShards:
    """The `ShardMaker` that each worker runs."""

    embedder: Embedder
    fingerprint: str
    suffix: ClassVar[str] = ".parquet"

    @functools.cached_property
    def _model(self) -> Model:
        model = self.embedder.load()
        if self.embedder.identity(model.stored)["model"] != self.fingerprint:
            raise ModelError(
                f"A worker finds other weights in {self.embedder.model}. If that run is still"
                " going, name one of its checkpoints."
            )
        return model

    def batches(self, group: Group) -> Iterator[Batch]:
        texts = self.embedder.all_texts(group.sources, expected=group.size)
        line = group.identity["first_line"]
        for batch in in_chunks(texts, lambda text: len("".join(text)), SHARD_CHARACTERS):
            yield line, batch
            line += len(batch)

    def write(self, batch: Batch, path: Path) -> Receipt:
        first_line, texts = batch
        with _loading:
            model = self._model
        caveats = Caveats()
        chunks = self.embedder.embed(model, texts, first_line, caveats=caveats)
        results = itertools.chain.from_iterable(chunks)
        vector_format(path, self.embedder.sentences).write(path, results)
        return {"texts": len(texts), "notes": caveats}


def embed_to_shards(
    inputs: Sequence[str], embedder: Embedder, output: str, scheduler: str | None
) -> None:
    """Make the folder, or the shards that an interrupted job did not finish."""
    sources = find_sources(inputs)
    folder = ShardFolder(output)
    if not all(map(can_reread, sources)):
        raise InputError("Workers cannot share a pipe. Give them files.")
    folder.check_is_free()
    if locate(embedder.model).exists():  # a worker may have another current folder
        embedder = dataclasses.replace(embedder, model=str(absolute(embedder.model)))
    job, released = _identify(embedder)
    maker = _VectorShards(embedder, job["model"])
    with Workers(scheduler) as workers, folder.opened(job, released):
        groups = _groups(sources, embedder, workers)
        shards = make_shards(maker, groups, folder, workers, "Embedding")
        listed = [{"file": shard["file"], "texts": shard["texts"]} for shard in shards]
        write_files(folder.path, {SHARDS_MANIFEST: manifest(SHARDS_VERSION, parts=listed)})

    warn_of(sum((caveats_in_words(shard["notes"]) for shard in shards), Caveats()))
    num_texts = sum(shard["texts"] for shard in shards)
    say(f"Wrote {output}: {num_texts:,} texts in {len(shards):,} shard(s).")


def _groups(sources: list[str], embedder: Embedder, workers: Workers) -> list[Group]:
    """Line numbers run through all the sources, so each group's texts are counted first."""
    files = [file for source in sources for file in divide(source)]
    descriptions = dict(zip(files, describe(files), strict=True))
    grouped = in_groups(files)
    groups = []
    first_line = 0
    for names, count in zip(grouped, workers.map(embedder.count, grouped), strict=True):
        identity = {"sources": [descriptions[name] for name in names], "first_line": first_line}
        groups.append(Group(names, count, identity))
        first_line += count
    return groups


def _identify(embedder: Embedder) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the job is, and was to an earlier release. The workers load their own model."""
    model = Model(read_model(embedder.model, Destination(embedder.dtype, uses_devices=False)))
    check_options(model.runner, embedder.options)
    job = {"format": SHARDS_VERSION, **embedder.identity(model.stored)}
    return job, embedder.released_identity(model.stored)
