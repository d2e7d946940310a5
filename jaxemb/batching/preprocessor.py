"""From texts to the segments that a model reads: tokenize, add special tokens, cut into windows."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.batching.special_tokens import Segment, Template, TokenIds, add_special_tokens
from jaxemb.batching.windows import Window, make_windows
from jaxemb.errors import Caveats, InputError
from jaxemb.formats.texts import Input, Words
from jaxemb.text.alignment import Tokens, align, whole_words
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.word_tokens import WordTokens
from jaxemb.text.words import StringOrWords, Text, split_words

_TRUNCATED = (
    "text(s) were cut to the {:,} pieces that this model reads for a sentence vector. To have all"
    " of a text count, split it, or pool its pieces with unit='sentence' and pooling='mean'."
)


class Encoding(NamedTuple):
    """A text or a pair as tokens, and where its words lie among them."""

    text: Text
    """A pair's two texts are joined by a space."""
    segment: Segment
    """All of it, with its special tokens. It may be longer than the model reads."""
    ids: TokenIds
    """The same tokens, less the special ones at each end."""
    spans: Int[np.ndarray, "tokens 2"]
    """The characters of each of `ids`."""
    word_ranges: Int[np.ndarray, "words 2"]
    """Each word's first index in `ids`, and one past its last."""
    is_pair: bool = False


class Preprocessor(abc.ABC):
    """What a user should be warned of is counted in the `caveats` that its methods are given."""

    template: Template
    max_length: int | None
    """Of a segment, special tokens included."""
    causal: bool
    offset: int
    """How many special tokens have vectors before those of a text's own tokens."""

    @abc.abstractmethod
    def tokenize(self, texts: Sequence[Text], caveats: Caveats) -> list[Tokens]:
        """Every word gets at least one token."""

    @abc.abstractmethod
    def encode_sentences(
        self, texts: Sequence[StringOrWords], prompt: str, max_length: int, caveats: Caveats
    ) -> tuple[list[list[Segment]], int]:
        """The segments of each text after the prompt, and how many tokens are the prompt's."""

    @abc.abstractmethod
    def labels(self, encoding: Encoding) -> list[str]:
        """Its `ids` as strings."""

    def encode(self, inputs: Sequence[Input], caveats: Caveats) -> list[Encoding]:
        texts_by_input = [[Text.of(text) for text in each if text is not None] for each in inputs]
        in_order = iter(self.tokenize([text for own in texts_by_input for text in own], caveats))
        encodings = []
        for own in texts_by_input:
            if len(own) == 1:
                encodings.append(self.encode_tokens(own[0], next(in_order)))
            else:
                encodings.append(self._encode_pair(own, next(in_order), next(in_order)))
        return encodings

    def _encode_pair(self, texts: list[Text], first: Tokens, second: Tokens) -> Encoding:
        raise InputError("This model reads one text at a time, and has neither pairs nor a mask.")

    def encode_tokens(self, text: Text, tokens: Tokens) -> Encoding:
        segment = add_special_tokens(self.template, tokens.ids)
        if without_vectors := len(self.template.before) - self.offset:
            segment = segment._replace(kept=segment.kept[without_vectors:])
        return Encoding(text, segment, *tokens)

    def windows(self, encoding: Encoding) -> list[Segment]:
        """The segments that cover a text: none if it is blank, and several if it is long."""
        if not encoding.text.words:
            return []
        if self.max_length is None or len(encoding.segment.tokens) <= self.max_length:
            return [encoding.segment]
        room = self.template.room(self.max_length)
        if encoding.is_pair:
            raise _pair_too_long(encoding, len(encoding.ids), room)
        word_starts = encoding.word_ranges[:, 0]
        windows = make_windows(len(encoding.ids), room, word_starts, self.causal)
        return [self._window_segment(encoding, window) for window in windows]

    def _window_segment(self, encoding: Encoding, window: Window) -> Segment:
        """The first and the last window keep whatever special tokens the whole text would."""
        seen, kept = window
        shift = len(self.template.before) - seen.start
        start, stop = kept.start + shift, kept.stop + shift
        if seen.start == 0:
            start = encoding.segment.kept.start
        if seen.stop == len(encoding.ids):
            stop += len(self.template.after)
        segment = add_special_tokens(self.template, encoding.ids[seen])
        return segment._replace(kept=range(start, stop))


class SubwordPreprocessor(Preprocessor):
    max_length: int

    def __init__(self, tokenizer: Tokenizer, num_types: int, max_length: int, causal: bool):
        self.tokenizer = tokenizer
        self.template = Template.of(tokenizer, num_types)
        self.max_length = max_length
        self.causal = causal
        self.offset = len(self.template.before)

    def tokenize(self, texts: Sequence[Text], caveats: Caveats) -> list[Tokens]:
        return align(texts, self.tokenizer, caveats)

    def _encode_pair(self, texts: list[Text], first: Tokens, second: Tokens) -> Encoding:
        template = self.template
        text = texts[0].followed_by(texts[1])
        segment = add_special_tokens(template, first.ids, second.ids)
        ids = segment.tokens[len(template.before) : len(segment.tokens) - len(template.after)]

        # The special tokens between the two texts have no characters of their own.
        empty_spans = np.full((len(template.between), 2), first.spans.max(initial=0))
        second_character = len(text.string) - len(texts[1].string)
        second_spans = second.spans + second_character
        spans = np.concatenate([first.spans, empty_spans, second_spans])

        second_token = len(ids) - len(second.ids)
        word_ranges = np.concatenate([first.word_ranges, second.word_ranges + second_token])
        return Encoding(text, segment, ids, spans, word_ranges, is_pair=True)

    def encode_sentences(
        self, texts: Sequence[StringOrWords], prompt: str, max_length: int, caveats: Caveats
    ) -> tuple[list[list[Segment]], int]:
        """A text that is longer than `max_length` is truncated."""
        strings = [prompt + (text if isinstance(text, str) else " ".join(text)) for text in texts]
        prompt_pieces, *pieces = self.tokenizer.tokenize([prompt, *strings])
        room = max(self.template.room(max_length), 0)
        caveats[_TRUNCATED.format(max_length)] += sum(len(each.ids) > room for each in pieces)
        segments = [add_special_tokens(self.template, each.ids[:room]) for each in pieces]
        prompt_length = self._prompt_length(prompt_pieces.ids[:room]) if prompt else 0
        return [[segment] if len(segment.tokens) else [] for segment in segments], prompt_length

    def _prompt_length(self, ids: TokenIds) -> int:
        """As sentence-transformers counts it, since its models were trained so.

        It takes only one special token off the end. XLNet has two there, so the first piece of the
        text counts as the prompt's.
        """
        tokens = add_special_tokens(self.template, ids).tokens.tolist()
        ends_in_special = bool(tokens) and tokens[-1] in self.tokenizer.special_ids
        return len(tokens) - ends_in_special

    def labels(self, encoding: Encoding) -> list[str]:
        return [self.tokenizer.piece(index) for index in encoding.ids]

    def masked_window(self, encoding: Encoding, start: int, stop: int) -> Segment:
        """The window around one mask token, which takes the place of `ids[start:stop]`."""
        room = self.template.room(self.max_length)
        following = len(encoding.ids) - stop
        if encoding.is_pair and start + 1 + following > room:
            raise _pair_too_long(encoding, start + 1 + following, room)
        context = room - 1
        left = min(start, context if self.causal else max(context // 2, context - following))
        right = min(following, context - left)

        # The span's last token becomes the mask, and so gives it its type.
        whole = encoding.segment
        first, last = self.offset + start, self.offset + stop - 1
        end = self.offset + len(encoding.ids)
        size = len(whole.tokens)
        seen = np.r_[: self.offset, first - left : first, last : last + 1 + right, end:size]
        tokens = whole.tokens[seen]
        position = self.offset + left
        tokens[position] = self.tokenizer.mask
        return Segment(tokens, whole.type_ids[seen], kept=range(position, position + 1))


class WordPreprocessor(Preprocessor):
    """For a word-level model. A causal one reads the token that begins a sentence first."""

    def __init__(self, tokens: WordTokens, window: int | None, causal: bool):
        """`window` is the most words that are read at once, if there is such a limit."""
        self.tokens = tokens
        self.template = Template(before=tokens.boundaries[:1]) if causal else Template()
        self.max_length = window and window + self.template.count()
        self.causal = causal
        self.offset = 0

    def tokenize(self, texts: Sequence[Text], caveats: Caveats) -> list[Tokens]:
        words = [word for text in texts for word in text.words]
        caveats.update(self.tokens.caveats(words))
        return list(whole_words(texts, self.tokens.encode(words)))

    def encode_sentences(
        self, texts: Sequence[StringOrWords], prompt: str, max_length: int, caveats: Caveats
    ) -> tuple[list[list[Segment]], int]:
        """No text is truncated."""
        prompt_words = split_words(prompt)
        with_prompt = [Input(Words(prompt_words + Text.of(text).words)) for text in texts]
        encodings = self.encode(with_prompt, caveats)
        return [self.windows(encoding) for encoding in encodings], len(prompt_words)

    def labels(self, encoding: Encoding) -> list[str]:
        return encoding.text.words


def _pair_too_long(encoding: Encoding, count: int, room: int) -> InputError:
    return InputError(
        f"A pair has {count:,} pieces, and this model reads {room:,} at once. Shorten"
        f" one of its texts. It begins {encoding.text.string.strip()!r:.60}."
    )
