"""Tokenizing raw text into a prepared corpus, in parts, on any number of workers."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from jaxemb.devices.parallel_writing import Group, Receipt, make_shards
from jaxemb.devices.workers import Workers
from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import display_name
from jaxemb.pretraining.corpus.encoding import encode_documents, encode_sentences
from jaxemb.pretraining.corpus.raw_text import (
    CorpusOptions,
    RawText,
    Reader,
    TextBatch,
    read_batches,
)
from jaxemb.pretraining.corpus.token_shards import (
    FORMAT_VERSION,
    WHOLE_DOCUMENTS_SINCE,
    Corpus,
    write_description,
    write_shard,
)
from jaxemb.storage.paths import Name
from jaxemb.storage.resumable import ShardFolder
from jaxemb.storage.writing import write_files
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.vocabulary import UNITS, Vocabulary

_LEARNED = "vocabulary.json"


@dataclass(frozen=True)
class _Tokenizing:
    vocabulary: Vocabulary
    options: CorpusOptions
    whole_documents: bool
    suffix: ClassVar[str] = ".bin"

    def batches(self, group: Group) -> Iterator[TextBatch]:
        read: Reader = self.options.passages if self.whole_documents else self.options.lines
        return read_batches(read, group.sources, self.options.skip_bad_rows)

    def write(self, batch: TextBatch, path: Path) -> Receipt:
        encode = encode_documents if self.whole_documents else encode_sentences
        receipt = write_shard(encode(batch.items, self.vocabulary, self.options), path)
        return receipt | {"skipped": batch.skipped, "first_fault": batch.first_fault}


class ToLearn(NamedTuple):
    """A vocabulary that is yet to be learned from the text."""

    recipe: object
    """The settings that decide it, in JSON's types."""
    learn: Callable[[], Vocabulary]


def _learned_once(wanted: ToLearn, text: RawText, folder: ShardFolder) -> Vocabulary:
    """A rerun keeps the vocabulary, and so the parts, even if some of the files were mended."""
    path, groups = folder.scratch / _LEARNED, [json.dumps(group.identity) for group in text.groups]
    kept = json.loads(path.read_bytes()) if path.exists() else {"groups": []}
    if set(kept["groups"]).isdisjoint(groups):
        vocabulary = wanted.learn()
        folder.forget(folder.receipts())  # any parts were made with the earlier vocabulary
        kept = {"groups": groups, "unit": vocabulary.unit, "files": vocabulary.files()}
        write_files(folder.scratch, {_LEARNED: json.dumps(kept)})
    return UNITS[kept["unit"]].from_files(kept["files"], str(path))


def prepare_corpus(
    text: RawText,
    wanted: Vocabulary | ToLearn,
    output: Name,
    workers: Workers,
    version: int = FORMAT_VERSION,
) -> Corpus:
    """Make a corpus, or the parts of it that an earlier try left undone.

    A run that began with a corpus of format 2 asks for that `version` when it needs one again.
    """
    folder, options = ShardFolder(output), text.options.model_dump()
    # Skipping may be turned on for a rerun: a part that is done had nothing to skip.
    reading = {key: value for key, value in options.items() if key != "skip_bad_rows"}
    recipe = wanted.recipe if isinstance(wanted, ToLearn) else wanted.files()
    with folder.opened({"format": version, "vocabulary": recipe, **reading}):
        vocabulary = _learned_once(wanted, text, folder) if isinstance(wanted, ToLearn) else wanted
        whole_documents = isinstance(vocabulary, Tokenizer) and version >= WHOLE_DOCUMENTS_SINCE
        maker = _Tokenizing(vocabulary, text.options, whole_documents)
        parts = make_shards(maker, text.groups, folder, workers, "Tokenizing")
        text.check_is_unchanged()
        if not any(part["tokens"] for part in parts):
            raise InputError(
                f"The tokenizer drops every character of {display_name(text.sources[0])}."
                " Give a corpus that has text."
            )
        skipped = sum(part["skipped"] for part in parts)
        origin = {"sources": text.origin(), "options": options}
        write_description(
            folder.path, version, parts, vocabulary, skipped_rows=skipped, origin=origin
        )
    if skipped:
        first = next(part["first_fault"] for part in parts if part["skipped"])
        warn(f"Skipped {skipped:,} bad row(s). The first: {first}")
    return Corpus(output)
