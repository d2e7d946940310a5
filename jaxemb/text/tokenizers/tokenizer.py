"""The tokenizer, which turns text into pieces and their character offsets."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import regex
import tokenizers
from jaxtyping import Bool, Int
from tokenizers import models, pre_tokenizers

from jaxemb.errors import ModelError
from jaxemb.storage.cache import hash_json
from jaxemb.text.ragged import Ragged, by_distinct_strings
from jaxemb.text.tokenizers import builders, loading, pipeline, saving
from jaxemb.text.tokenizers.post_processor import (
    PostProcessor,
    set_bert_processor,
    set_xlnet_processor,
    token_id,
)
from jaxemb.text.tokenizers.special_tokens_map import USUAL_NAMES, TokenizerSpec
from jaxemb.text.words import Text, valid_unicode

_SPACE_MARKS = ("▁", "Ġ")  # sentencepiece's and GPT-2's
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_BATCH_TEXTS = 4096  # The library's results take a hundred bytes a piece.


class Pieces(NamedTuple):
    ids: Int[np.ndarray, "pieces"]
    spans: Int[np.ndarray, "pieces 2"]


class Tokenizer:
    """Turns text into pieces. It never truncates, pads, or reads text as a special token.

    Nor does it add special tokens, such as [CLS]: `batching/special_tokens.py` does that.
    """

    unit: ClassVar[str] = "pieces"
    target = None

    def __init__(self, spec: TokenizerSpec):
        spec.backend.no_truncation()
        spec.backend.no_padding()
        self._json = spec.backend.to_str()
        self._special = spec.special_tokens_map
        self.post_processor = PostProcessor.of(spec.backend)
        self.pair_types = spec.pair_types

        backend = _with_special_flags(spec, self.post_processor, self._json)
        _keep_special_tokens_out_of_text(backend, self._special.values())
        self._backend = backend
        self._spec = spec._replace(backend=backend)
        self._size = max(backend.get_vocab().values()) + 1
        self._merged_strings = pipeline.merged_strings(backend)
        self._space_ids = [n for n in map(backend.token_to_id, _SPACE_MARKS) if n is not None]

    @classmethod
    def wordpiece(
        cls, pieces: Sequence[str], lowercase: bool | None = None, strip_accents: bool | None = None
    ) -> "Tokenizer":
        return cls(builders.wordpiece(pieces, lowercase, strip_accents))

    @classmethod
    def from_files(cls, files: Mapping[str, str], source: str) -> "Tokenizer":
        """The reverse of `files`. `source` names the folder in an error."""
        return cls(loading.read_stored(files, source))

    def files(self) -> dict[str, str]:
        """The files that store this tokenizer, in the form that transformers reads."""
        return dict(self._files)

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        return saving.write_files(self._copy(), self.entries)

    def export_files(self, max_length: int | None, has_types: bool) -> dict[str, str]:
        """The files for a model's Hugging Face folder, which also say what the model takes."""
        spec = self._copy()
        has_types = has_types and self.pair_types
        # transformers must give a pair the special tokens and types that it has here.
        lacks_pairs = spec.backend.num_special_tokens_to_add(is_pair=True) == 0
        lacks_types = has_types and not self.post_processor.second_type
        if self.has_special_tokens and (lacks_pairs or lacks_types):
            self.post_processor._replace(second_type=int(has_types)).set_on(spec.backend)
        names = saving.input_names(has_types)
        return saving.write_files(
            spec, self.entries, model_input_names=names, model_max_length=max_length
        )

    @functools.cached_property
    def rules_hash(self) -> str:
        """A hash of all that decides the ids of a text, and of which ids are special tokens."""
        return hash_json([pipeline.canonical_form(self._backend), self.special_ids])

    def layout(self) -> object:
        """How special tokens and token types are laid out around a text or a pair."""
        return [self.post_processor, self.pair_types, sorted(self._special.items())]

    def _copy(self) -> TokenizerSpec:
        """The tokenizer as it was given, before `__init__` kept special tokens out of text."""
        return self._spec._replace(backend=tokenizers.Tokenizer.from_str(self._json))

    def __reduce__(self) -> tuple[Callable[..., "Tokenizer"], tuple[dict[str, str], str]]:
        # The library's own pickling forgets that special tokens in text must stay text.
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

    def _id(self, key: str, *fallbacks: str) -> int:
        for name in filter(None, map(self._special.get, (key, *fallbacks))):
            index = self._backend.token_to_id(name)
            if index is not None:
                return index
        raise ModelError(f"The tokenizer has no {key}, such as {USUAL_NAMES[key][0]}.")

    @property
    def has_special_tokens(self) -> bool:
        """Whether a text gets a class token and a separator. GPT-2's texts do not."""
        before, _, after, _, cls_type = self.post_processor
        return bool(before and after) or bool(cls_type)

    def special_token_settings(self) -> dict[str, int]:
        """The ids that a Hugging Face config names, whose defaults are another vocabulary's."""
        ids = {}
        if self.has_special_tokens:
            ids = {"bos_token_id": self.start, "eos_token_id": self.end}
        for key in ("pad_token", "bos_token", "eos_token", "cls_token", "sep_token"):
            if key in self._special:
                ids[f"{key}_id"] = self._id(key)
        return ids

    @property
    def start(self) -> int:
        """The class token. It comes first everywhere but in XLNet's layout."""
        before = self.post_processor.before
        return before[0] if before else self._id("cls_token")

    @property
    def opening(self) -> int:
        """What a causal model reads before a document. GPT-1 has only its unknown token."""
        if self.post_processor.before:
            return self.start
        return self._id("bos_token") if "bos_token" in self._special else self.unknown

    @property
    def has_opening(self) -> bool:
        """Qwen's tokenizer has a token to end a text, and none to begin one."""
        has_only_an_end = "eos_token" in self._special and "bos_token" not in self._special
        return bool(self.post_processor.before) or not has_only_an_end

    @functools.cached_property
    def word_openers(self) -> Bool[np.ndarray, "pieces"]:
        """Which pieces show that a new word has begun. None do where words' ends are marked."""
        if isinstance(self._backend.model, models.WordPiece):
            continuation = self._backend.model.continuing_subword_prefix
            return np.array([not piece.startswith(continuation) for piece in self.entries])
        mark = "Ġ" if pipeline.is_byte_level(self._backend) else "▁"
        added = self._backend.get_added_tokens_decoder()
        opens = np.array([piece.startswith(mark) for piece in self.entries])
        opens[[index for index, token in added.items() if token.lstrip]] = True
        return opens

    @property
    def end(self) -> int:
        return self.post_processor.after[0] if self.post_processor.after else self._id("sep_token")

    @property
    def mask(self) -> int:
        return self._id("mask_token")

    @property
    def padding(self) -> int:
        """Nothing reads the padding, so any id will do where the tokenizer names none."""
        return self._id("pad_token") if "pad_token" in self._special else 0

    @property
    def unknown(self) -> int:
        """A byte-level tokenizer may have no unknown token, so another special token stands in."""
        return self._id("unk_token", "eos_token", "bos_token")

    @property
    def special_ids(self) -> list[int]:
        named = {self._id(key) for key in self._special}
        return sorted(named.union(self.post_processor.before, self.post_processor.after))

    def tokenize(self, texts: Sequence[str]) -> list[Pieces]:
        """Each text's pieces, with character offsets, and without special tokens."""
        encodings = self._run(texts)
        flatten = itertools.chain.from_iterable
        ids = np.fromiter(flatten(each.ids for each in encodings), np.int32)
        offsets = flatten(each.offsets for each in encodings)
        spans = np.fromiter(flatten(offsets), np.int64).reshape(-1, 2)
        bounds = [0, *itertools.accumulate(map(len, encodings))]
        for text, (low, high) in zip(texts, itertools.pairwise(bounds), strict=True):
            _cover_merged(spans[low:high], text, self._merged_strings)
        # A word may begin with a bare space mark, which belongs to it, as in transformers.
        marks = np.flatnonzero(np.isin(ids, self._space_ids))
        last_of_texts = np.subtract(bounds, 1)
        for index in np.setdiff1d(marks, last_of_texts):
            if not self.piece(ids[index + 1]).startswith(_SPACE_MARKS):
                word_start = spans[index + 1, 0]
                spans[index] = word_start, word_start + 1
        return [Pieces(ids[low:high], spans[low:high]) for low, high in itertools.pairwise(bounds)]

    def split(self, texts: Sequence[Text]) -> list[list[str]]:
        found = self._run([text.string for text in texts])
        return [list(map(self.piece, pieces.ids)) for pieces in found]

    def encode(self, texts: Sequence[str], pretokenized: bool) -> Ragged:
        """A tokenizer finds the words by its own rule, so `pretokenized` changes nothing."""
        if not self._separators:
            return self._flat_pieces(texts)
        return by_distinct_strings(texts, self._flat_pieces, self._separators)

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
        flat_ids = np.array(ids, np.int32)
        return Ragged(flat_ids, begins_word[:-1], np.array(sizes), ends=np.array(ends, int))

    @functools.cached_property
    def _separators(self) -> str:
        """The characters before which a text can be cut without changing its pieces."""
        if not pipeline.restarts_at_spaces(self._backend):
            return ""
        # A line end may join the word before it, or get a space put in front of it.
        apart = self.normalized_words("a.") + self.normalized_words("\nb")
        return " \n" if self.normalized_words("a.\nb") == apart else " "

    @property
    def keeps_white_space(self) -> bool:
        """Whether sentences have other pieces in their document than each has alone."""
        whole, *sentences = self._run(["A b. C d.\nE f.", "A b.", "C d.", "E f."])
        return whole.ids != [index for sentence in sentences for index in sentence.ids]

    def has_word(self, word: str) -> bool:
        """Whether a word in running text is read as one piece of its own."""
        ids = self._run([f" {word.strip()}"])[0].ids
        return len(ids) == 1 and ids[0] not in self.special_ids

    def with_words(self, words: Sequence[str]) -> "Tokenizer":
        """A copy in which each of `words` is a piece of its own, numbered after the old ones."""
        spec = self._copy()
        tokens = [
            tokenizers.AddedToken(word, single_word=not _UNSPACED.search(word), lstrip=True)
            for word in words
        ]
        spec.backend.add_tokens(tokens)
        return Tokenizer(spec)

    def with_special_tokens(self, start: str, between: str, end: str) -> "Tokenizer":
        """A copy with three new special tokens: before a text, within a pair, and after it."""
        spec = self._copy()
        spec.backend.add_special_tokens([start, between, end])
        first, middle, last = (token_id(spec.backend, name) for name in (start, between, end))
        PostProcessor([first], [middle], [last], second_type=0).set_on(spec.backend)
        special = {**self._special, "cls_token": start, "sep_token": end}
        return Tokenizer(spec._replace(special_tokens_map=special, pair_types=False))

    def with_summary(self, last: bool) -> "Tokenizer":
        """A copy whose class token comes last, as XLNet's does, or first, as BERT's does."""
        if last == bool(self.post_processor.cls_type):
            return self
        spec = self._copy()
        special = dict(self._special, cls_token=self.piece(self.start))
        special["sep_token"] = self.piece(self.end)
        set_processor = set_xlnet_processor if last else set_bert_processor
        set_processor(spec.backend, special)
        return Tokenizer(spec._replace(special_tokens_map=special, pair_types=True))

    def normalized_words(self, text: str) -> list[str]:
        """The pre-tokenizer's words, which no piece can cross, after normalization."""
        words = self._backend.pre_tokenizer.pre_tokenize_str(self.normalize(text))
        return [word for word, _ in words]

    def normalize(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return normalizer.normalize_str(valid_unicode(text)) if normalizer else text

    def _run(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        return self._backend.encode_batch(list(map(valid_unicode, texts)), add_special_tokens=False)


def _cover_merged(spans: Int[np.ndarray, "pieces 2"], text: str, strings: Sequence[str]) -> None:
    """Move each piece that starts in one of the `merged_strings` back to that string's start.

    The library gives such a piece the last character alone, so the others would have no piece.
    """
    for string in strings:
        lasts = [match.end() - 1 for match in re.finditer(re.escape(string), text)]
        if lasts:
            spans[np.isin(spans[:, 0], lasts), 0] -= len(string) - 1


def _with_special_flags(
    spec: TokenizerSpec, processor: PostProcessor, tokenizer_json: str
) -> tokenizers.Tokenizer:
    """The backend, in which just the tokens that must stay out of text are flagged as special.

    A user's extra special tokens, such as "[E1]", must be found in text, so they lose the flag.
    """
    backend = spec.backend
    inserted = map(backend.id_to_token, processor.before + processor.between + processor.after)
    wanted = pipeline.added_names(backend) & {*spec.special_tokens_map.values(), *inserted}
    added = backend.get_added_tokens_decoder().values()
    flagged = {token.content for token in added if token.special}
    if spec.split_special_tokens:
        wanted |= flagged
    if wanted == flagged:
        return backend
    content = json.loads(tokenizer_json)
    for token in content["added_tokens"]:
        token["special"] = token["content"] in wanted
    return tokenizers.Tokenizer.from_str(json.dumps(content))


def _keep_special_tokens_out_of_text(backend: tokenizers.Tokenizer, names: Collection[str]) -> None:
    backend.encode_special_tokens = True
    if isinstance(backend.model, models.Unigram) and names:
        # A unigram model has them as ordinary entries too, so they are split before it looks.
        cuts = [f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in sorted(set(names))]
        split = pre_tokenizers.Split(tokenizers.Regex("|".join(cuts)), "merged_with_previous")
        earlier = [backend.pre_tokenizer] if backend.pre_tokenizer else []
        backend.pre_tokenizer = pre_tokenizers.Sequence([*earlier, split])
