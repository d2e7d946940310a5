"""The corpora that a study reads: files, tables or texts, alone or under names."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxemb.errors import InputError
from jaxemb.formats import memory
from jaxemb.formats.sources import ReadOptions, find_sources, read_texts
from jaxemb.inference.model import Input
from jaxemb.text.words import Text

Corpus = str | os.PathLike[str] | memory.InMemory | Iterable[Input]
"""A file, a folder or a glob; a table in memory; or else the texts themselves."""
Corpora = Corpus | Mapping[Any, Corpus]
"""One corpus, or several to compare, each under its name."""


class Line(NamedTuple):
    number: int
    text: Input


def by_name(corpora: Corpora) -> dict[Any, Corpus]:
    """A lone corpus has the name None."""
    if not isinstance(corpora, Mapping):
        return {None: corpora}
    if not corpora or None in corpora:
        raise InputError("To compare corpora, give each a name: {'old': 'a.txt', 'new': 'b.txt'}.")
    return dict(corpora)


def corpus_title(name: object) -> str:
    return "The corpus" if name is None else f"The corpus '{name}'"


def read_corpus(corpus: Corpus, options: ReadOptions) -> Iterator[Line]:
    return itertools.starmap(Line, enumerate(_texts(corpus, options)))


def _texts(corpus: Any, options: ReadOptions) -> Iterable[Input]:
    if isinstance(corpus, str | os.PathLike):
        return (text for source in find_sources([corpus]) for text in read_texts(source, options))
    if memory.is_table(corpus):
        corpus = memory.texts_of(corpus, options.column)
    elif isinstance(corpus, bytes | Mapping) or not hasattr(corpus, "__iter__"):
        raise InputError(f"A corpus is a path, a table or a list of texts, not {corpus!r:.80}.")
    return (checked_text(text, options) for text in corpus)


def checked_text(text: Input, options: ReadOptions) -> Input:
    if isinstance(text, str):
        return text.split() if options.pretokenized else text
    return Text.of(text).words
