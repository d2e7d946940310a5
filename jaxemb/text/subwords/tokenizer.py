"""The tokenizer, which turns text into pieces with their places in it."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
import tokenizers
from jaxtyping import Bool, Int
from tokenizers import models, pre_tokenizers

from jaxemb.errors import ModelError
from jaxemb.text.subwords import building, reading, steps, writing
from jaxemb.text.subwords.building import valid_unicode
from jaxemb.text.subwords.controls import ROLES, Parts, find_role

_SPACE_MARKS = ("▁", "Ġ")  # sentencepiece's and GPT-2's
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_BATCH_TEXTS = 4096  # the library's results take a hundred bytes a piece


class Pieces(NamedTuple):
    ids: Int[np.ndarray, "pieces"]
    spans: Int[np.ndarray, "pieces 2"]


class Ragged(NamedTuple):
    """The tokens of many texts, end to end."""

    ids: Int[np.ndarray, "tokens"]
    begins_word: Bool[np.ndarray, "tokens"]
    sizes: Int[np.ndarray, "texts"]


class Tokenizer:
    """Cuts text into pieces. It never truncates, pads, or reads text as a control piece."""

    unit = "pieces"

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]):
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self._backend = backend
        self._roles = {role: find_role(backend, settings, role) for role in ROLES}
        self._size = max(backend.get_vocab().values()) + 1
        self._space_ids = {backend.token_to_id(mark) for mark in _SPACE_MARKS} - {None}
        self._stored = backend.to_str()
        if isinstance(backend.model, models.Unigram):
            # Here control pieces are ordinary entries too, so break them up before it looks.
            names = (name for name in self._roles.values() if name)
            pattern = "|".join(f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in names)
            split = pre_tokenizers.Split(tokenizers.Regex(pattern), "merged_with_previous")
            backend.pre_tokenizer = pre_tokenizers.Sequence(
                [*filter(None, [backend.pre_tokenizer]), split]
            )

    @classmethod
    def wordpiece(
        cls, pieces: Sequence[str], lowercase: bool | None = None, strip_accents: bool | None = None
    ) -> "Tokenizer":
        return cls(*building.wordpiece(pieces, lowercase, strip_accents))

    @classmethod
    def from_files(
        cls,
        files: Mapping[str, str],
        source: str,
        lowercase: bool | None = None,
        strip_accents: bool | None = None,
    ) -> "Tokenizer":
        return cls(*reading.read_files(files, source, lowercase, strip_accents))

    def files(self) -> dict[str, str]:
        parts = Parts(self._backend, self._roles)
        return writing.write_files(self._stored, parts, map(self.piece, range(len(self))))

    def __reduce__(self) -> tuple[Any, ...]:
        # The library's own pickling forgets that control pieces in text must stay text.
        return Tokenizer.from_files, (self.files(), "a copy")

    def __len__(self) -> int:
        return self._size

    def piece(self, index: int) -> str:
        # A vocab.txt with a repeated line leaves an id that no text reaches.
        return self._backend.id_to_token(index) or f"[unused-{index}]"

    def spelling(self, index: int) -> str:
        """A piece as text, without a mark for the space before it."""
        return self._backend.decode([index], skip_special_tokens=False).strip()

    def _id(self, role: str) -> int:
        found = self._backend.token_to_id(name) if (name := self._roles[role]) else None
        if found is None:
            raise ModelError(f"The tokenizer has no {role}, such as {ROLES[role][0]}.")
        return found

    @property
    def has_markers(self) -> bool:
        """Whether texts go between a start and an end piece. GPT-2's do not."""
        return bool(self._roles["cls_token"] and self._roles["sep_token"])

    @property
    def markers(self) -> tuple[list[int], list[int]]:
        """The pieces that go before a lone text, and those that go after it."""
        return ([self.start], [self.end]) if self.has_markers else ([], [])

    @property
    def between_texts(self) -> list[int]:
        """What parts the two texts of a pair: one end piece for BERT, and two for RoBERTa."""
        return [self.end] * max(self._backend.num_special_tokens_to_add(True) - 2, 1)

    def marker_settings(self) -> dict[str, int]:
        """The ids that a Hugging Face config names, whose defaults are another vocabulary's."""
        keys = {
            "pad_token_id": "pad_token",
            "bos_token_id": "cls_token",
            "eos_token_id": "sep_token",
        }
        return {key: self._id(role) for key, role in keys.items() if self._roles[role]}

    @property
    def start(self) -> int:
        return self._id("cls_token")

    @property
    def opening(self) -> int:
        """What comes before a document. GPT-2's one control piece is also its unknown one."""
        return self.start if self.has_markers else self.unknown

    @property
    def end(self) -> int:
        return self._id("sep_token")

    @property
    def mask(self) -> int:
        return self._id("mask_token")

    @property
    def unknown(self) -> int:
        return self._id("unk_token")

    @property
    def control_ids(self) -> list[int]:
        return sorted({self._id(role) for role, name in self._roles.items() if name})

    def tokenize(self, texts: Sequence[str]) -> list[Pieces]:
        """Each text's pieces, with character offsets, and without start and end markers."""
        return list(map(self._pieces, self._encode(texts)))

    def _pieces(self, found: tokenizers.Encoding) -> Pieces:
        ids, spans = found.ids, np.array(found.offsets, np.int64).reshape(-1, 2)
        if self._space_ids.intersection(ids):
            # A word may begin with a bare space mark. It is that word's, as in transformers.
            for index, piece in enumerate(ids[:-1]):
                if piece in self._space_ids and not self.piece(ids[index + 1]).startswith(
                    _SPACE_MARKS
                ):
                    spans[index] = spans[index + 1, 0] + np.arange(2)
        return Pieces(np.array(ids, np.int32), spans)

    def tokenize_for_training(self, texts: Sequence[str]) -> Ragged:
        ids: list[int] = []
        words: list[Any] = []
        sizes = []
        for start in range(0, len(texts), _BATCH_TEXTS):
            for found in self._encode(texts[start : start + _BATCH_TEXTS]):
                ids += found.ids
                words += found.word_ids
                sizes.append(len(found))
        begins_word = np.append(np.diff(words, prepend=-1) != 0, True)
        begins_word[np.cumsum(sizes)] = True
        return Ragged(np.array(ids, np.int32), begins_word[:-1], np.array(sizes))

    @functools.cached_property
    def restarts_at_spaces(self) -> bool:
        """Whether a text's pieces are those of its words, each taken with the space before it."""
        return steps.restarts_at_spaces(self._stored)

    def with_words(self, words: Sequence[str]) -> "Tokenizer":
        """A copy in which each of `words` is a piece of its own, numbered after the old ones."""
        backend = tokenizers.Tokenizer.from_str(self._stored)
        backend.add_tokens(
            [
                tokenizers.AddedToken(word, single_word=not _UNSPACED.search(word), lstrip=True)
                for word in words
            ]
        )
        return Tokenizer(backend, self._roles)

    def normalized_words(self, text: str) -> list[str]:
        """The stretches of `text` that pieces cannot cross, as the vocabulary sees them."""
        words = self._backend.pre_tokenizer.pre_tokenize_str(self.normalize(text))
        return [word for word, _ in words]

    def normalize(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return normalizer.normalize_str(valid_unicode(text)) if normalizer else text

    def _encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        return self._backend.encode_batch(list(map(valid_unicode, texts)), add_special_tokens=False)
