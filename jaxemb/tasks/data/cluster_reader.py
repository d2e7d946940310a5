"""Reading documents, with the mentions of each entity in them."""

import bisect
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeGuard

from jaxemb.errors import InputError, warn
from jaxemb.formats.readers.conll.sentences import check_document_length
from jaxemb.formats.readers.tables.cells import as_nested_list
from jaxemb.formats.reading import RecordOptions
from jaxemb.formats.records import Record
from jaxemb.tasks.data.clitics import word_parts
from jaxemb.tasks.data.columns import Columns, UsualColumns
from jaxemb.tasks.data.example_reader import ExampleReader, required_field
from jaxemb.tasks.data.examples import Example, Passage
from jaxemb.text.words import as_string, split_sentences

Clusters = tuple[tuple[tuple[int, int], ...], ...]
"""For each entity, the first and the last word of each mention, counted in the document from 0."""

_NEEDS = "Coreference is learnt and scored on CoNLL-2012 files, or rows of sentences and clusters."
_PARAGRAPH_BREAK = re.compile(r"\n[^\S\n]*+\n")


class ClusterReader(ExampleReader):
    """A document is a string, a list of words, or a list of sentences that are lists of words."""

    usual_columns = UsualColumns(
        texts=("sentences", "words", "tokens", "text", "document"), labels=("clusters",)
    )
    pairs = False
    reads_documents = True

    def read(self, sources: Iterable[str]) -> Iterator[Example[Clusters]]:
        """As for the reference scorer, a span that is marked again counts only the first time."""
        repeats: list[str] = []
        for example in super().read(sources):
            if example.label:
                clusters = _without_repeats(example.label)
                count = sum(map(len, example.label)) - sum(map(len, clusters))
                repeats += [example.where] * count
                example = dataclasses.replace(example, label=clusters)
            yield example
        if repeats:
            warn(
                f"{len(repeats):,} mention(s) repeat a span, which stays in its first entity."
                f" The first is in the document at {repeats[0]}."
            )

    def choose_columns(self, sample: Sequence[Record], options: RecordOptions) -> Columns:
        if self.labelled and all(len(record.fields) < 2 for record in sample):
            raise InputError(f"{sample[0].where} has only text. {_NEEDS}")
        return super().choose_columns(sample, options)

    def passage(self, value: object, where: str) -> Passage:
        value = _parse_cell(value)
        if _is_nested(value):
            value = [word for sentence in value for word in sentence]
        return super().passage(value, where)

    def label(self, value: object, record: Record, texts: tuple[Passage, ...]) -> Clusters:
        clusters = _parse_cell(value)
        if not _is_nested(clusters):
            raise InputError(
                f"{record.where}: expected a list of clusters, each a list of [first, last] words,"
                f" not {value!r:.60}. {_NEEDS}"
            )
        if isinstance(texts[0], str):
            raise InputError(
                f"{record.where}: clusters count words, and the text is one string. Give it as a"
                " list of words or of sentences, or if spaces separate its words, use"
                " --pretokenized (in a config, data.pretokenized=true)."
            )
        return tuple(
            tuple(_mention(span, len(texts[0]), record.where) for span in cluster)
            for cluster in clusters
        )

    def example(self, record: Record, columns: Columns) -> Example[Clusters]:
        given = _parse_cell(required_field(record, columns.text))
        if "subtoken_map" in record.fields or _is_segmented(given):
            raise InputError(
                f"{record.where}: this is SpanBERT's layout, whose sentences and clusters count"
                " the pieces of one tokenizer, with [CLS] and [SEP]. Give the words: the CoNLL-2012"
                " files that it was made from, or rows whose sentences are lists of words."
            )
        example = super().example(record, columns)
        parts = word_parts(example.text, True)
        check_document_length(len(parts), record.where)
        if _is_nested(given):
            ends = list(itertools.accumulate(map(len, given)))
        else:
            starts = [part.span[0] for part in parts]
            ends = [bisect.bisect_left(starts, end) for end in _sentence_ends(example.text)]
        return dataclasses.replace(example, sentence_ends=tuple(ends))


def _is_nested(value: object) -> TypeGuard[list[list[object]]]:
    return isinstance(value, list) and all(isinstance(item, list | tuple) for item in value)


def _is_segmented(text: object) -> bool:
    """Whether it is laid out for BERT already, in segments between special tokens."""
    return _is_nested(text) and any([*part[:1], *part[-1:]] == ["[CLS]", "[SEP]"] for part in text)


def _parse_cell(cell: object) -> object:
    """In a spreadsheet, a list of lists is a string."""
    listed = as_nested_list(cell) if isinstance(cell, str) else None
    return cell if listed is None else listed


def _mention(span: object, words: int, where: str) -> tuple[int, int]:
    match span:
        case [int(first), int(last)] if 0 <= first <= last < words:
            return first, last
    raise InputError(
        f"{where}: {span!r:.60} is not a mention's [first, last]: integers from 0 to {words - 1}."
        " The last word is included, and words are counted through the whole document."
    )


def _without_repeats(clusters: Clusters) -> Clusters:
    seen: set[tuple[int, int]] = set()
    kept = []
    for cluster in clusters:
        if new_spans := set(cluster) - seen:
            kept.append(tuple(sorted(new_spans)))
            seen |= new_spans
    return tuple(kept)


def _sentence_ends(passage: Passage) -> Iterator[int]:
    """In characters. A blank line ends a sentence too, and a mere line break does not."""
    string, end = as_string(passage), 0
    for paragraph in _PARAGRAPH_BREAK.split(string):
        for sentence in split_sentences(paragraph):
            end = string.index(sentence, end) + len(sentence)
            yield end
