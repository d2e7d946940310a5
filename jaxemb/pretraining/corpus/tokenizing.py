"""Tokenizing raw text into a prepared corpus, in shards, on any number of workers."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, cast

import numpy as np

from jaxemb.devices.parallel_writing import Group, Receipt, make_shards
from jaxemb.devices.workers import Workers
from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import display_name
from jaxemb.pretraining.corpus.raw_text import (
    CorpusOptions,
    Line,
    Passage,
    RawText,
    TextBatch,
    read_batches,
)
from jaxemb.pretraining.corpus.token_shards import (
    BEGINS_DOCUMENT,
    BEGINS_SENTENCE,
    BEGINS_WORD,
    FLAG_BITS,
    FORMAT_VERSION,
    INDEX_STRIDE,
    SPELLING,
    WHOLE_DOCUMENTS_SINCE,
    Corpus,
    write_description,
    write_shard,
)
from jaxemb.storage.paths import Name
from jaxemb.storage.resumable import ShardFolder
from jaxemb.storage.writing import write_files
from jaxemb.text.characters import utf8
from jaxemb.text.ragged import Ragged
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.vocabulary import UNITS, Vocabulary
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.text.words import sentence_starts, split_sentences

_LEARNED = "vocabulary.json"


@dataclass(frozen=True)
class _ShardWriter:
    vocabulary: Vocabulary
    options: CorpusOptions
    whole_documents: bool
    suffix: ClassVar[str] = ".bin"

    def batches(self, group: Group) -> Iterator[TextBatch]:
        return read_batches(self.options, group.sources, self.whole_documents)

    def write(self, batch: TextBatch, path: Path) -> Receipt:
        encode = encode_documents if self.whole_documents else encode_sentences
        tokens, spellings = encode(batch.items, self.vocabulary, self.options)
        receipt = write_shard(tokens, spellings, path)
        return receipt | {"skipped": batch.skipped, "first_fault": batch.first_fault}


class ToLearn(NamedTuple):
    """A vocabulary that is yet to be learned from the text."""

    recipe: object
    """The settings that decide it, in JSON's types."""
    learn: Callable[[], Vocabulary]


def _learned_once(wanted: ToLearn, text: RawText, folder: ShardFolder) -> Vocabulary:
    """A rerun keeps the vocabulary, and so the shards, even if some of the files were corrected."""
    path = folder.scratch / _LEARNED
    groups = [json.dumps(group.identity) for group in text.groups]
    kept = json.loads(path.read_bytes()) if path.exists() else {"groups": []}
    if set(kept["groups"]).isdisjoint(groups):
        vocabulary = wanted.learn()
        folder.forget(folder.receipts())  # Any shards were made with the earlier vocabulary.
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
    """Make a corpus, or the shards of it that an earlier attempt left undone.

    A run that began with a corpus of format 2 asks for that `version` when it needs one again.
    """
    folder = ShardFolder(output)
    options = text.options.model_dump()
    # Skipping may be turned on for a rerun: a shard that is done had nothing to skip.
    reading = {key: value for key, value in options.items() if key != "skip_bad_rows"}
    recipe = wanted.recipe if isinstance(wanted, ToLearn) else wanted.files()
    with folder.opened({"format": version, "vocabulary": recipe, **reading}):
        vocabulary = _learned_once(wanted, text, folder) if isinstance(wanted, ToLearn) else wanted
        whole_documents = isinstance(vocabulary, Tokenizer) and version >= WHOLE_DOCUMENTS_SINCE
        maker = _ShardWriter(vocabulary, text.options, whole_documents)
        shards = make_shards(maker, text.groups, folder, workers, "Tokenizing")
        text.check_is_unchanged()
        if not any(shard["tokens"] for shard in shards):
            raise InputError(
                f"The tokenizer drops every character of {display_name(text.sources[0])}."
                " Give a corpus that has text."
            )
        skipped = sum(shard["skipped"] for shard in shards)
        origin = {"sources": text.origin(), "options": options}
        write_description(
            folder.path, version, shards, vocabulary, skipped_rows=skipped, origin=origin
        )
    if skipped:
        first = next(shard["first_fault"] for shard in shards if shard["skipped"])
        warn(f"Skipped {skipped:,} bad row(s). The first: {first}")
    return Corpus(output)


def encode_documents(
    passages: Sequence[Passage], tokenizer: Vocabulary, options: CorpusOptions
) -> tuple[np.ndarray, np.ndarray]:
    """The pieces that the tokenizer gives each whole document, with sentences marked among them."""
    texts = [passage.before + passage.text + passage.after for passage in passages]
    found = tokenizer.encode(texts, options.pretokenized)
    assert found.ends is not None

    # Count characters through all the texts, end to end, and locate each piece by its last one.
    lengths = np.array(list(map(len, texts)))
    origins = np.cumsum(lengths) - lengths
    last_characters = np.repeat(origins, found.sizes) + np.maximum(found.ends - 1, 0)
    starts = origins + [len(passage.before) for passage in passages]
    stops = starts + [len(passage.text) for passage in passages]

    # The pieces of a passage's context belong to its neighbours.
    is_own = last_characters >= np.repeat(starts, found.sizes)
    is_own &= last_characters < np.repeat(stops, found.sizes)
    tokens = _flagged(found.ids, found.begins_word)[is_own]
    last_characters = last_characters[is_own]

    def flag_pieces_at(characters: Sequence[int] | np.ndarray, flag: int) -> None:
        pieces = np.searchsorted(last_characters, characters)
        tokens[pieces[pieces < len(tokens)]] |= flag

    sentences = [
        start + offset
        for start, passage in zip(starts.tolist(), passages, strict=True)
        for offset in sentence_starts(passage.text, options.split_sentences)
    ]
    flag_pieces_at(sentences, BEGINS_SENTENCE)
    flag_pieces_at(starts[starts == origins], BEGINS_DOCUMENT)
    return tokens, np.empty(0, SPELLING)


def _flagged(ids: np.ndarray, begins_word: np.ndarray) -> np.ndarray:
    return (ids.astype(np.uint32) << FLAG_BITS) | begins_word.astype(np.uint32) * BEGINS_WORD


def encode_sentences(
    lines: Sequence[Line], vocabulary: Vocabulary, options: CorpusOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Each sentence alone, without the white space around it, as a word-level model reads it."""
    sentences, begins_document = [], []
    for text, begins in lines:
        own = split_sentences(text) if options.split_sentences else [text]
        sentences += own
        begins_document += [begins] + [False] * (len(own) - 1)
    found = vocabulary.encode(sentences, options.pretokenized)
    if not found.sizes.all():
        found = _fill_empty_sentences(found, vocabulary.unknown)
    if target := vocabulary.target:
        as_targets = target.encode(sentences, options.pretokenized).ids
        as_targets[as_targets >= len(target)] = target.unknown
        is_source = np.repeat(begins_document, found.sizes)
        ids = np.where(is_source, _with_lower_case_tried(found, vocabulary), as_targets)
        found = found._replace(ids=ids, unknown_words=())
    ids, spellings = _with_spellings(found, len(vocabulary))
    tokens = _flagged(ids, found.begins_word)
    starts = np.cumsum(found.sizes) - found.sizes
    tokens[starts] |= BEGINS_SENTENCE
    tokens[starts[begins_document]] |= BEGINS_DOCUMENT
    return tokens, spellings


def _with_lower_case_tried(found: Ragged, vocabulary: Vocabulary) -> np.ndarray:
    """An unknown word gets the id of its lower case, as it will when the model embeds."""
    find = cast(WordVocabulary, vocabulary).ids.get
    lowered = [find(word.lower(), vocabulary.unknown) for word in found.unknown_words]
    return np.array([*range(len(vocabulary)), *lowered])[found.ids]


def _fill_empty_sentences(found: Ragged, unknown: int) -> Ragged:
    """A sentence of nothing but control characters has no token, so it gets the unknown one."""
    empty = np.cumsum(found.sizes)[found.sizes == 0]
    return found._replace(
        ids=np.insert(found.ids, empty, unknown),
        begins_word=np.insert(found.begins_word, empty, True),
        sizes=np.maximum(found.sizes, 1),
    )


def _with_spellings(found: Ragged, known: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids as they are stored, and the spellings that those past the vocabulary stand for.

    Training reads `INDEX_STRIDE` sentences at a time. Each such group gets spellings of its own,
    so that they can be fetched as one short range.
    """
    count = len(found.unknown_words)
    if not count:
        return found.ids, np.empty(0, SPELLING)
    ids = found.ids.copy()
    is_unknown = found.ids >= known
    groups = np.repeat(np.arange(len(found.sizes)) // INDEX_STRIDE, found.sizes)[is_unknown]
    distinct, rows = np.unique(groups * count + ids[is_unknown] - known, return_inverse=True)
    ids[is_unknown] = known + rows
    return ids, np.array(list(map(utf8, found.unknown_words)), SPELLING)[distinct % count]
