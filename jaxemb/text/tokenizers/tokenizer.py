"""The tokenizer, which turns text into pieces with their places in it."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import regex
import tokenizers
from jaxtyping import Int
from tokenizers import models, pre_tokenizers

from jaxemb.errors import ModelError
from jaxemb.text.ragged import Ragged, by_distinct_strings
from jaxemb.text.tokenizers import builders, loading, rules, saving, steps
from jaxemb.text.tokenizers.special_tokens_map import (
    USUAL_NAMES,
    Parts,
    PostProcessor,
    add_bert_markers,
    add_xlnet_markers,
    marker,
)
from jaxemb.text.words import Text, valid_unicode

_SPACE_MARKS = ("▁", "Ġ")  # sentencepiece's and GPT-2's
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_BATCH_TEXTS = 4096  # the library's results take a hundred bytes a piece


class Pieces(NamedTuple):
    ids: Int[np.ndarray, "pieces"]
    spans: Int[np.ndarray, "pieces 2"]


class Tokenizer:
    """Turns text into pieces. It never truncates, pads, or reads text as a control piece."""

    unit: ClassVar[str] = "pieces"
    target = None

    def __init__(self, parts: Parts):
        parts.backend.no_truncation()
        parts.backend.no_padding()
        self._stored, self._roles = parts.backend.to_str(), parts.roles
        self.post_processor = PostProcessor.of(parts.backend)
        self._backend = backend = _with_only_controls_special(parts, self._stored)
        self._parts = parts._replace(backend=backend)
        backend.encode_special_tokens = True
        self._size = max(backend.get_vocab().values()) + 1
        self._merged_strings = steps.merged_strings(backend)
        self._space_ids = [n for n in map(backend.token_to_id, _SPACE_MARKS) if n is not None]
        if isinstance(backend.model, models.Unigram) and self._roles:
            # Here control pieces are ordinary entries too, so break them up before it looks.
            names = sorted(set(self._roles.values()))
            pattern = "|".join(f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in names)
            split = pre_tokenizers.Split(tokenizers.Regex(pattern), "merged_with_previous")
            backend.pre_tokenizer = pre_tokenizers.Sequence(
                [*filter(None, [backend.pre_tokenizer]), split]
            )

    @classmethod
    def wordpiece(
        cls, pieces: Sequence[str], lowercase: bool | None = None, strip_accents: bool | None = None
    ) -> "Tokenizer":
        return cls(builders.wordpiece(pieces, lowercase, strip_accents))

    @classmethod
    def from_files(cls, files: Mapping[str, str], source: str) -> "Tokenizer":
        """The reverse of `files`."""
        return cls(loading.read_stored(files, source))

    def files(self) -> dict[str, str]:
        """The files that store this tokenizer, in the form that transformers reads."""
        return dict(self._files)

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        return saving.write_files(self._copy(), self.entries)

    def export_files(self, max_length: int | None, has_types: bool) -> dict[str, str]:
        """The files for a model's Hugging Face folder, which also say what the model takes."""
        parts, has_types = self._copy(), has_types and self.pair_types
        # transformers must give a pair the markers and types that it has here.
        template = self.post_processor._replace(second_type=int(has_types))
        has_pairs = parts.backend.num_special_tokens_to_add(is_pair=True) > 0
        if self.has_special_tokens and (
            not has_pairs or (has_types and not self.post_processor.second_type)
        ):
            template.apply(parts.backend)
        return saving.write_files(
            parts,
            self.entries,
            model_input_names=saving.input_names(has_types),
            model_max_length=max_length,
        )

    @functools.cached_property
    def rules_hash(self) -> str:
        """Of all that decides the ids of a text, and of which of them are special tokens."""
        content = json.dumps([rules.rules_of(self._backend), self.special_ids], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def layout(self) -> object:
        """How special tokens and token types are laid out around a text or a pair."""
        return [self.post_processor, self.pair_types, sorted(self._roles.items())]

    def _copy(self) -> Parts:
        """The parts as they were given, before `__init__` kept control pieces out of text."""
        return self._parts._replace(backend=tokenizers.Tokenizer.from_str(self._stored))

    def __reduce__(self) -> tuple[Callable[..., "Tokenizer"], tuple[dict[str, str], str]]:
        # The library's own pickling forgets that control pieces in text must stay text.
        return Tokenizer.from_files, (self.files(), "a copy")

    def __len__(self) -> int:
        return self._size

    def piece(self, index: int) -> str:
        # A vocab.txt with a repeated line leaves an id that no text reaches.
        return self._backend.id_to_token(index) or f"[unused-{index}]"

    @property
    def entries(self) -> list[str]:
        return list(map(self.piece, range(len(self))))

    def spelling(self, index: int) -> str:
        """A piece as text, without a mark for the space before it."""
        return self._backend.decode([index], skip_special_tokens=False).strip()

    def _id(self, role: str, *substitutes: str) -> int:
        for name in filter(None, map(self._roles.get, (role, *substitutes))):
            if (found := self._backend.token_to_id(name)) is not None:
                return found
        raise ModelError(f"The tokenizer has no {role}, such as {USUAL_NAMES[role][0]}.")

    @property
    def has_special_tokens(self) -> bool:
        """Whether a text has a piece that ends it, and one that sums it up. GPT-2's have not."""
        before, _, after, _, summary_type = self.post_processor
        return bool(before and after) or bool(summary_type)

    @property
    def pair_types(self) -> bool:
        """Whether the second text of a pair has a token type of its own, in a model with types."""
        return self._parts.pair_types

    def special_token_settings(self) -> dict[str, int]:
        """The ids that a Hugging Face config names, whose defaults are another vocabulary's."""
        ids = {
            f"{role}_id": self._id(role)
            for role in ("pad_token", "bos_token", "eos_token")
            if role in self._roles
        }
        ends = (
            {"bos_token_id": self.start, "eos_token_id": self.end}
            if self.has_special_tokens
            else {}
        )
        return ends | ids

    @property
    def start(self) -> int:
        """The marker that sums up a text. It comes first everywhere but in XLNet's layout."""
        return (
            self.post_processor.before[0] if self.post_processor.before else self._id("cls_token")
        )

    @property
    def opening(self) -> int:
        """What a causal model reads before a document. GPT-1 has only its unknown piece."""
        if self.post_processor.before:
            return self.start
        return self._id("bos_token") if "bos_token" in self._roles else self.unknown

    @property
    def end(self) -> int:
        return self.post_processor.after[0] if self.post_processor.after else self._id("sep_token")

    @property
    def mask(self) -> int:
        return self._id("mask_token")

    @property
    def padding(self) -> int:
        """Nothing reads the padding, so any piece will do where the tokenizer names none."""
        return self._id("pad_token") if "pad_token" in self._roles else 0

    @property
    def unknown(self) -> int:
        """A tokenizer of bytes may have no such piece, so another control piece stands in."""
        return self._id("unk_token", "eos_token", "bos_token")

    @property
    def special_ids(self) -> list[int]:
        return sorted(
            {*map(self._id, self._roles), *self.post_processor.before, *self.post_processor.after}
        )

    def tokenize(self, texts: Sequence[str]) -> list[Pieces]:
        """Each text's pieces, with character offsets, and without start and end markers."""
        found, flat = self._run(texts), itertools.chain.from_iterable
        ids = np.fromiter(flat(each.ids for each in found), np.int32)
        spans = np.fromiter(flat(flat(each.offsets for each in found)), np.int64).reshape(-1, 2)
        bounds = [0, *itertools.accumulate(map(len, found))]
        for text, (low, high) in zip(texts, itertools.pairwise(bounds), strict=True):
            _cover_merged(spans[low:high], text, self._merged_strings)
        # A word may begin with a bare space mark. It is that word's, as in transformers.
        is_mark = np.isin(ids, self._space_ids)
        for index in np.setdiff1d(np.flatnonzero(is_mark), np.subtract(bounds, 1)):
            if not self.piece(ids[index + 1]).startswith(_SPACE_MARKS):
                spans[index] = spans[index + 1, 0] + np.arange(2)
        return [Pieces(ids[low:high], spans[low:high]) for low, high in itertools.pairwise(bounds)]

    def split(self, texts: Sequence[Text]) -> list[list[str]]:
        found = self._run([text.string for text in texts])
        return [list(map(self.piece, pieces.ids)) for pieces in found]

    def encode(self, texts: Sequence[str], pretokenized: bool) -> Ragged:
        """A tokenizer finds the words by its own rule, so `pretokenized` changes nothing."""
        if not self.restarts_at_spaces:
            return self._flat_pieces(texts)
        separators = " \n" if self._restarts_at_line_ends else " "
        return by_distinct_strings(texts, self._flat_pieces, separators)

    def _flat_pieces(self, texts: Sequence[str]) -> Ragged:
        ids: list[int] = []
        words: list[int | None] = []
        ends: list[int] = []
        sizes = []
        for start in range(0, len(texts), _BATCH_TEXTS):
            for found in self._run(texts[start : start + _BATCH_TEXTS]):
                ids += found.ids
                words += found.word_ids
                ends += [end for _, end in found.offsets]
                sizes.append(len(found))
        begins_word = np.append(np.diff(np.array(words), prepend=-1) != 0, True)
        begins_word[np.cumsum(sizes)] = True
        return Ragged(
            np.array(ids, np.int32), begins_word[:-1], np.array(sizes), ends=np.array(ends, int)
        )

    @functools.cached_property
    def _restarts_at_line_ends(self) -> bool:
        """Not if a line end joins the word before it, or gets a space put in front of it."""
        apart = self.normalized_words("a.") + self.normalized_words("\nb")
        return self.normalized_words("a.\nb") == apart

    @functools.cached_property
    def restarts_at_spaces(self) -> bool:
        """Whether a text's pieces are those of its words, each taken with the space before it."""
        return steps.restarts_at_spaces(self._backend)

    @property
    def keeps_white_space(self) -> bool:
        """Whether sentences have other pieces in their document than each has alone."""
        whole, *sentences = self._run(["A b. C d.\nE f.", "A b.", "C d.", "E f."])
        return whole.ids != [index for sentence in sentences for index in sentence.ids]

    def has_word(self, word: str) -> bool:
        ids = self._run([f" {word.strip()}"])[0].ids
        return len(ids) == 1 and ids[0] not in self.special_ids

    def with_words(self, words: Sequence[str]) -> "Tokenizer":
        """A copy in which each of `words` is a piece of its own, numbered after the old ones."""
        parts = self._copy()
        parts.backend.add_tokens(
            [
                tokenizers.AddedToken(word, single_word=not _UNSPACED.search(word), lstrip=True)
                for word in words
            ]
        )
        return Tokenizer(parts)

    def with_special_tokens(self, start: str, between: str, end: str) -> "Tokenizer":
        """A copy with three new control pieces: before a text, within a pair, and after it."""
        parts, names = self._copy(), [start, between, end]
        parts.backend.add_special_tokens(names)
        first, middle, last = ([marker(parts.backend, name)[1]] for name in names)
        PostProcessor(first, middle, last, second_type=0).apply(parts.backend)
        roles = {**parts.roles, "cls_token": start, "sep_token": end}
        return Tokenizer(parts._replace(roles=roles, pair_types=False))

    def with_summary(self, last: bool) -> "Tokenizer":
        """With the marker that sums up a text in XLNet's place, or if it was there, in BERT's."""
        if last == bool(self.post_processor.summary_type):
            return self
        parts = self._copy()
        ends = {"cls_token": self.piece(self.start), "sep_token": self.piece(self.end)}
        (add_xlnet_markers if last else add_bert_markers)(parts.backend, ends)
        return Tokenizer(parts._replace(roles={**parts.roles, **ends}, pair_types=True))

    def normalized_words(self, text: str) -> list[str]:
        """The stretches of `text` that pieces cannot cross, as the vocabulary sees them."""
        words = self._backend.pre_tokenizer.pre_tokenize_str(self.normalize(text))
        return [word for word, _ in words]

    def normalize(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return normalizer.normalize_str(valid_unicode(text)) if normalizer else text

    def _run(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        return self._backend.encode_batch(list(map(valid_unicode, texts)), add_special_tokens=False)


def _cover_merged(spans: Int[np.ndarray, "pieces 2"], text: str, strings: Sequence[str]) -> None:
    """Move each piece that starts in one of `steps.merged_strings` back to that string's start.

    The library gives such a piece the last character alone, so the others would have no piece.
    """
    for string in strings:
        lasts = [match.end() - 1 for match in re.finditer(re.escape(string), text)]
        if lasts:
            spans[np.isin(spans[:, 0], lasts), 0] -= len(string) - 1


def _with_only_controls_special(parts: Parts, stored: str) -> tokenizers.Tokenizer:
    """The library can keep special tokens out of text only all together.

    A user's own, such as "[E1]", must be found in text, so here they stop being special.
    """
    backend, template = parts.backend, PostProcessor.of(parts.backend)
    markers = template.before + template.between + template.after
    controls = {*parts.roles.values(), *map(backend.id_to_token, markers)}
    added = backend.get_added_tokens_decoder().values()
    special = {token.content for token in added if token.special}
    wanted = {token.content for token in added} & controls | (
        special if parts.splits_special else set()
    )
    if wanted == special:
        return backend
    content = json.loads(stored)
    for token in content["added_tokens"]:
        token["special"] = token["content"] in wanted
    return tokenizers.Tokenizer.from_str(json.dumps(content))
