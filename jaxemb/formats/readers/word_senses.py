"""Sense-tagged text (SemCor's own files, or the XML of the Senseval sets), and WordNet's index."""

import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from jaxemb.errors import InputError
from jaxemb.formats.decoding import open_bytes, read_errors, read_lines, read_text
from jaxemb.formats.sources import find_sources
from jaxemb.storage.paths import locate

_CLASSES = {"1": "NOUN", "2": "VERB", "3": "ADJ", "4": "ADV", "5": "ADJ"}
_SEMCOR_WORD = re.compile(r"<(?:wf|punc)([^>]*)>(.*)</")
_ATTRIBUTE = re.compile(r'(\w+)="?([^\s"]+)')
_XML = re.compile(r"\.data\.xml(\.gz)?$")

Entry = tuple[str, str]
"""A lemma and its word class."""


class Mention(NamedTuple):
    words: slice
    entry: Entry
    senses: tuple[str, ...]
    """WordNet's sense keys. Any of them is right."""


class SenseSentence(NamedTuple):
    words: list[str]
    mentions: list[Mention]

    def add(self, text: str, entry: Entry | None = None, senses: Iterable[str] = ()) -> None:
        first = len(self.words)
        self.words.extend(text.replace("_", " ").split() or [text])
        if entry:
            self.mentions.append(Mention(slice(first, len(self.words)), entry, tuple(senses)))


def entry_of(key: str) -> Entry:
    lemma, _, rest = key.partition("%")
    return lemma, _CLASSES.get(rest[:1], "")


def read_sense_index(path: str) -> dict[Entry, list[str]]:
    """Each entry's senses, the commonest first, from WordNet's index.sense."""
    if not locate(path).exists():
        raise InputError(
            f"No such file: {path}. Name WordNet 3.0's index.sense, which on Debian and Ubuntu"
            " comes with the package wordnet-sense-index."
        )
    ranked = defaultdict(list)
    for number, line in enumerate(read_lines(path), 1):
        if cells := line.split():
            if len(cells) != 4 or not cells[2].isdecimal():
                raise InputError(f"{path}, line {number}: not a line of WordNet's index.sense.")
            ranked[entry_of(cells[0])].append((int(cells[2]), cells[0]))
    return {entry: [key for _, key in sorted(keys)] for entry, keys in ranked.items()}


def read_sense_tagged(name: str) -> list[SenseSentence]:
    """From NAME.data.xml beside NAME.gold.key.txt, or SemCor's tag files, loose or in a tar."""
    sentences: list[SenseSentence] = []
    for source in find_sources([name]):
        if _XML.search(source):
            sentences += _from_xml(source)
        elif ".tar" in Path(source).suffixes or source.endswith(".tgz"):
            sentences += _from_semcor(_tar_lines(source), source)
        elif Path(source).name.startswith("br-"):
            sentences += _from_semcor(read_lines(source, "latin-1"), source)
    if not any(sentence.mentions for sentence in sentences):
        raise InputError(f"{name} has no sense tags: expected SemCor, or files named *.data.xml.")
    return sentences


def _tar_lines(source: str) -> Iterator[str]:
    """Nothing is unpacked to disk."""
    with read_errors(source), open_bytes(source) as raw, tarfile.open(None, "r|", raw) as archive:
        for member in archive:
            is_tagged = member.isfile() and Path(member.name).name.startswith("br-")
            file = archive.extractfile(member) if is_tagged else None
            if file:
                yield from (line.decode("latin-1") for line in file)


def _from_semcor(lines: Iterable[str], source: str) -> Iterator[SenseSentence]:
    sentence = SenseSentence([], [])
    for line in lines:
        if found := _SEMCOR_WORD.match(line):
            tags = dict(_ATTRIBUTE.findall(found[1]))
            # A proper name is tagged with its class, such as "person", and not with a sense.
            is_tagged = {"lemma", "lexsn"} <= tags.keys() and "pn" not in tags
            keys = [f"{tags['lemma']}%{s}" for s in tags["lexsn"].split(";")] if is_tagged else []
            sentence.add(found[2], entry_of(keys[0]) if keys else None, keys)
        elif line.startswith("</s>"):
            yield sentence
            sentence = SenseSentence([], [])
    if sentence.words:
        raise InputError(f"{source} is cut short: its last sentence has no </s>.")


def _from_xml(source: str) -> Iterator[SenseSentence]:
    key_file = _XML.sub(".gold.key.txt", source)
    gold = {cells[0]: cells[1:] for cells in map(str.split, read_lines(key_file)) if cells}
    try:
        root = ElementTree.fromstring(read_text(source).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{source}: not valid XML: {error}.") from None
    for element in root.iter("sentence"):
        sentence = SenseSentence([], [])
        for word in element:
            if word.tag != "instance":
                sentence.add(word.text or "")
                continue
            name = word.get("id", "")
            lemma, pos = word.get("lemma"), word.get("pos")
            if not (word.text and lemma and pos):
                raise InputError(
                    f"{source}: the instance '{name}' needs a word, a lemma and a pos."
                )
            if not gold.get(name):
                raise InputError(f"{key_file} has no sense for {name}.")
            sentence.add(word.text, (lemma, pos), gold[name])
        yield sentence
