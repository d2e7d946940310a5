"""The corpora that a study reads: files, tables or texts, alone or under names."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxemb.errors import InputError
from jaxemb.formats.inputs import Data, each_text, find_inputs
from jaxemb.formats.reading import ReadOptions
from jaxemb.text.words import StringOrWords

Corpora = Data | Mapping[Any, Data]
"""One corpus, or several to compare, each under its name."""


class Line(NamedTuple):
    number: int
    text: StringOrWords


def by_name(corpora: Corpora) -> dict[Any, Data]:
    """A lone corpus has the name None."""
    if not isinstance(corpora, Mapping):
        return {None: corpora}
    if not corpora or None in corpora:
        raise InputError("To compare corpora, give each a name: {'old': 'a.txt', 'new': 'b.txt'}.")
    return dict(corpora)


def corpus_title(name: object) -> str:
    return "The corpus" if name is None else f"The corpus '{name}'"


def find_corpus(corpus: Data) -> list[str]:
    """Its sources. A lone string names a file, and the strings of a list are texts."""
    return find_inputs(corpus, "files" if isinstance(corpus, str) else "texts")


def read_corpus(sources: list[str], options: ReadOptions) -> Iterator[Line]:
    return itertools.starmap(Line, enumerate(each_text(sources, options, "files")))
