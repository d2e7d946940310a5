"""The one rule that cuts a string into words, for every model."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from jaxemb.errors import InputError

Span = tuple[int, int]
StringOrWords = str | Sequence[str]

_BETWEEN_SPACES = re.compile(r"\S+")
_LINE = re.compile(r"[^\r\n]+")
_SURROGATE = re.compile("[\ud800-\udfff]")
_DIGIT = re.compile(r"\d")
_WORD = regex.compile(
    r"""(?xV1)
    # Letters, and on to the first character that does not continue them. A repeated group would
    # read more simply, but costs hundreds of bytes for each character of a long word.
    [[\p{L}\p{N}\p{Pc}]--[\p{Han}\p{Hiragana}]]++ .*?
    (?! [[\p{L}\p{N}\p{Pc}]--[\p{Han}\p{Hiragana}]]
      | [\p{M}\p{Cf}--\u200b]            # accents, soft hyphens and joiners
      | (?<=[\p{L}\p{M}])['’](?=[\p{L}--[\p{Han}\p{Hiragana}]])  # can't
      | (?<=\d)[.,](?=\d)                # 3.14 and 1,000
    )
    # A flag is two regional indicators. To pair them, \X would count all the flags before it.
    | \p{Regional_Indicator}{1,2} [\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]*+
    | \X                                 # anything else: one character, as a reader sees it
    """
)
_SENTENCE_END = regex.compile(
    r"""(?x)
    [.!?…؟।] (?<!\b(?:\p{Lu}|Mr|Mrs|Ms|Dr|Prof|St|No|vs|cf|e\.g|i\.e).)
    ["'”’)\]]* (?=\s+["'“‘(\[]*\s?[\p{Lu}\p{Lo}])
    | [。！？][」』”）]*
    """
)


def normal_form(word: str) -> str:
    """In lower case and with every digit as 0, so that rare forms share what is learnt of them."""
    return _DIGIT.sub("0", word.lower())


def valid_unicode(text: str) -> str:
    """Lone surrogates cannot cross into a tokenizer. One character for one keeps the offsets."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def as_string(text: StringOrWords) -> str:
    return text if isinstance(text, str) else " ".join(text)


def word_spans(text: StringOrWords) -> list[Span]:
    """Where the words are in `as_string(text)`. Every character but white space is in just one."""
    spans = []
    if not isinstance(text, str):
        start = 0
        for word in text:
            spans.append((start, start + len(word)))
            start += len(word) + 1
        return spans
    for run in _BETWEEN_SPACES.finditer(text):
        if run[0].isascii() and run[0].isalnum():
            spans.append(run.span())
        else:
            spans.extend(word.span() for word in _WORD.finditer(text, *run.span()))
    return spans


def split_words(text: str, pretokenized: bool = False) -> list[str]:
    return text.split() if pretokenized else [text[start:end] for start, end in word_spans(text)]


def split_sentences(paragraph: str) -> list[str]:
    """Cut a paragraph after sentence-final punctuation. Good enough for training examples."""
    cuts = [0, *(end.end() for end in _SENTENCE_END.finditer(paragraph)), len(paragraph)]
    parts = (paragraph[start:end].strip() for start, end in itertools.pairwise(cuts))
    return [part for part in parts if part]


def sentence_starts(text: str, split_lines: bool = True) -> list[int]:
    """Where a text's sentences begin: at each line, and where `split_sentences` would cut one."""
    starts = []
    for line in _LINE.finditer(text):
        start = line.start()
        end = start + len(line[0].rstrip())
        if end == start:
            continue
        starts.append(start)
        if split_lines:
            cuts = (match.end() for match in _SENTENCE_END.finditer(text, start, end))
            starts += [cut for cut in cuts if cut < end]
    # White space before the first sentence belongs to it.
    return [0, *starts[1:]]


@dataclass(frozen=True)
class Text:
    """One input: a string, its words, and where they are in it."""

    string: str
    words: list[str]
    spans: list[Span]
    from_words: bool
    """The user gave a word list, so the string and the spans are our own making."""

    @classmethod
    def of(cls, text: StringOrWords) -> "Text":
        if isinstance(text, str):
            spans = word_spans(text)
            return cls(text, [text[start:end] for start, end in spans], spans, from_words=False)
        words = word_list(text)
        # A space before every word, the first too: some tokenizers mark word starts by it.
        spaced = ["", *words]
        return cls(" ".join(spaced), words, word_spans(spaced)[1:], from_words=True)

    def followed_by(self, pair: "Text") -> "Text":
        """The two as one text, with a space between. Its spans are what a user sees of a pair."""
        before = self.string if pair.from_words else f"{self.string} "  # A list brings its space.
        pair_spans = [(start + len(before), end + len(before)) for start, end in pair.spans]
        words = self.words + pair.words
        from_words = self.from_words or pair.from_words
        return Text(before + pair.string, words, self.spans + pair_spans, from_words)


def word_list(text: Sequence[str]) -> list[str]:
    if not isinstance(text, bytes | dict | set) and hasattr(text, "__iter__"):
        words = list(text)
        if all(map(isinstance, words, itertools.repeat(str))):
            return words
    raise InputError(f"A text must be a string or a list of strings, not {text!r:.80}.")
