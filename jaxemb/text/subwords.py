"""Subword tokenizers. The `tokenizers` library does the cutting, and only this module knows it."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
import tokenizers
from jaxtyping import Bool, Int
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from jaxemb.errors import ModelError, first_line

# Each role's key in tokenizer_config.json, and the names that it goes by without one.
_ROLES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>", "<|endoftext|>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
CONTROL_PIECES = tuple(names[0] for names in _ROLES.values())
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
_SPACE_MARKS = ("▁", "Ġ")  # sentencepiece's and GPT-2's
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_BATCH_TEXTS = 4096  # the library's results take a hundred bytes a piece

# By their names in tokenizer.json.
_SPLITTING_AT_SPACES = ("BertPreTokenizer", "ByteLevel", "Metaspace", "WhitespaceSplit")
_CHANGING_LETTERS_ALONE = {
    *("BertNormalizer", "Lowercase", "Precompiled", "StripAccents"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}


class Pieces(NamedTuple):
    ids: Int[np.ndarray, "pieces"]
    spans: Int[np.ndarray, "pieces 2"]


class Ragged(NamedTuple):
    """The tokens of many texts, end to end."""

    ids: Int[np.ndarray, "tokens"]
    begins_word: Bool[np.ndarray, "tokens"]
    sizes: Int[np.ndarray, "texts"]


Merge = tuple[str, str]


class SentencePieces(NamedTuple):
    """The content of a sentencepiece model."""

    pieces: list[str]
    scores: list[float]
    merges: list[Merge] | None
    """None for a unigram model."""
    unknown: int
    normalization: bytes
    adds_space: bool
    has_bytes: bool


class Tokenizer:
    """Cuts text into pieces. It never truncates, pads, or reads text as a control piece."""

    unit = "pieces"

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]):
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self._backend = backend
        self._roles = {role: _find_role(backend, settings, role) for role in _ROLES}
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
        cls,
        pieces: Sequence[str],
        lowercase: bool | None = None,
        strip_accents: bool | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> "Tokenizer":
        """BERT's tokenizer over the lines of a vocab.txt.

        Unless told, it lower-cases if no piece has a capital, and strips accents if it
        lower-cases. Control pieces that the list lacks are added at its end.
        """
        settings = settings or {}
        pieces, roles = _with_control_pieces(pieces, settings)
        if lowercase is None:
            letters = (piece for piece in pieces if piece.isascii() and piece.isalpha())
            lowercase = all(piece.islower() for piece in letters)
        backend = tokenizers.Tokenizer(models.WordPiece(_ids(pieces), unk_token=roles["unk_token"]))
        chinese = settings.get("tokenize_chinese_chars", True)
        backend.normalizer = normalizers.BertNormalizer(True, chinese, strip_accents, lowercase)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        return cls._with_markers(backend, roles)

    @classmethod
    def bpe(
        cls, pieces: Sequence[str], merges: Sequence[Merge], lowercase: bool, strip_accents: bool
    ) -> "Tokenizer":
        """Merges within BERT's words, with no mark for where a word begins or ends."""
        pieces, roles = _with_control_pieces(pieces, {})
        model = models.BPE(_ids(pieces), list(merges), unk_token=roles["unk_token"])
        backend = tokenizers.Tokenizer(model)
        backend.normalizer = normalizers.BertNormalizer(True, True, strip_accents, lowercase)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return cls._with_markers(backend, roles)

    @classmethod
    def sentencepiece(
        cls, model: SentencePieces, lowercase: bool, strip_accents: bool
    ) -> "Tokenizer":
        """Cuts as sentencepiece does, but with offsets, and in a form that transformers reads."""
        pieces, roles = _with_control_pieces(
            model.pieces, {"unk_token": model.pieces[model.unknown]}
        )
        core: models.Model
        if model.merges is None:
            scores = [*model.scores, *[0.0] * (len(pieces) - len(model.scores))]
            core = models.Unigram(
                list(zip(pieces, scores, strict=True)), model.unknown, model.has_bytes
            )
        else:
            options: dict[str, Any] = {
                "unk_token": roles["unk_token"],
                "fuse_unk": True,
                "byte_fallback": model.has_bytes,
            }
            core = models.BPE(_ids(pieces), model.merges, **options)
        backend = tokenizers.Tokenizer(core)
        backend.normalizer = normalizers.Sequence(
            [
                _case_and_accents(lowercase, strip_accents),
                *([normalizers.Precompiled(model.normalization)] if model.normalization else []),
            ]
        )
        scheme = "always" if model.adds_space else "never"
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            if model.adds_space
            else [pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
        backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
        return cls._with_markers(backend, roles)

    @classmethod
    def _with_markers(
        cls,
        backend: tokenizers.Tokenizer,
        roles: dict[str, str],
        processing: Any = processors.BertProcessing,
    ) -> "Tokenizer":
        ids = backend.get_vocab()
        end, start = ((roles[role], ids[roles[role]]) for role in ("sep_token", "cls_token"))
        backend.post_processor = processing(end, start)
        backend.add_special_tokens(list(roles.values()))
        return cls(backend, roles)

    @classmethod
    def _byte_level(cls, vocabulary: str, merges: str, settings: Mapping[str, Any]) -> "Tokenizer":
        """GPT-2's and RoBERTa's older pair of files."""
        lines = (line for line in merges.split("\n") if line and not line.startswith("#version"))
        pairs = [(left, right) for left, right in (line.split(" ") for line in lines)]
        backend = tokenizers.Tokenizer(models.BPE(json.loads(vocabulary), pairs))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False))
        backend.decoder = decoders.ByteLevel()
        roles = {role: name for role in _ROLES if (name := _find_role(backend, settings, role))}
        if "cls_token" not in roles:
            return cls(backend, roles)
        return cls._with_markers(backend, roles, processors.RobertaProcessing)

    @classmethod
    def from_files(
        cls,
        files: Mapping[str, str],
        source: str,
        lowercase: bool | None = None,
        strip_accents: bool | None = None,
    ) -> "Tokenizer":
        """Build from whichever `TOKENIZER_FILES` a folder has. The two switches overrule them."""
        is_byte_level = {"vocab.json", "merges.txt"} <= files.keys()
        if not is_byte_level and "tokenizer.json" not in files and "vocab.txt" not in files:
            raise ModelError(f"{source} has neither a tokenizer.json nor a vocab.txt.")
        try:
            settings = json.loads(files.get("tokenizer_config.json", "{}"))
            if lowercase is None:
                lowercase = settings.get("do_lower_case")
            if strip_accents is None:
                strip_accents = settings.get("strip_accents")
            if "tokenizer.json" not in files and is_byte_level:
                return cls._byte_level(files["vocab.json"], files["merges.txt"], settings)
            if "tokenizer.json" not in files:
                lines = files["vocab.txt"].rstrip("\n \t").split("\n")
                pieces = [line.rstrip(" \t") for line in lines]
                if not any(pieces):
                    raise ValueError("its list of pieces is empty")
                return cls.wordpiece(pieces, lowercase, strip_accents, settings)
            backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
            # Where the two files disagree, transformers follows tokenizer_config.json.
            if isinstance(backend.normalizer, normalizers.BertNormalizer):
                for switch, value in (("lowercase", lowercase), ("strip_accents", strip_accents)):
                    if value is not None:
                        setattr(backend.normalizer, switch, value)
            return cls(backend, settings)
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{source}: the tokenizer is damaged: {first_line(error)}.") from None

    def files(self) -> dict[str, str]:
        """The files that store this tokenizer, in the form that transformers reads."""
        settings: dict[str, Any] = {role: name for role, name in self._roles.items() if name}
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        files = {"tokenizer.json": self._stored}
        normalizer = self._backend.normalizer
        is_wordpiece = isinstance(self._backend.model, models.WordPiece)
        if is_wordpiece and isinstance(normalizer, normalizers.BertNormalizer):
            settings |= {
                "tokenizer_class": "BertTokenizer",
                "do_lower_case": normalizer.lowercase,
                "strip_accents": normalizer.strip_accents,
                "tokenize_chinese_chars": normalizer.handle_chinese_chars,
            }
            files["vocab.txt"] = "".join(f"{self.piece(index)}\n" for index in range(len(self)))
        return files | {"tokenizer_config.json": json.dumps(settings, indent=2) + "\n"}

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
            raise ModelError(f"The tokenizer has no {role}, such as {_ROLES[role][0]}.")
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
        stored = json.loads(self._stored)
        first = next(iter(_steps(stored["pre_tokenizer"], "pretokenizers")), {})
        splits = first.get("use_regex", True) and first.get("split", True)
        changes = {
            step["type"]
            for step in _steps(stored["normalizer"], "normalizers")
            if " " in step.get("pattern", {}).get("String", " ") + step.get("content", "")
        }  # but for the replacement of one fixed string by another, with no space in either
        added = [token for token in stored["added_tokens"] if not token["special"]]
        return (
            first.get("type") in _SPLITTING_AT_SPACES
            and splits
            and changes <= _CHANGING_LETTERS_ALONE
            and not any(" " in token["content"] or token["rstrip"] for token in added)
        )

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
        return normalizer.normalize_str(_valid(text)) if normalizer else text

    def _encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        return self._backend.encode_batch(list(map(_valid, texts)), add_special_tokens=False)


def _case_and_accents(lowercase: bool, strip_accents: bool) -> normalizers.Normalizer:
    accents = [normalizers.NFD(), normalizers.StripAccents(), normalizers.NFC()]
    return normalizers.Sequence(accents * strip_accents + [normalizers.Lowercase()] * lowercase)


def fold(text: str, lowercase: bool, strip_accents: bool) -> str:
    """What `Tokenizer.sentencepiece` does to text before the model's own normalisation."""
    return _case_and_accents(lowercase, strip_accents).normalize_str(_valid(text))


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A stage of tokenizer.json, which is nothing, one step, or a sequence of them under `key`."""
    if stage and key in stage:
        return [step for inner in stage[key] for step in _steps(inner, key)]
    return [stage] if stage else []


def _ids(pieces: Sequence[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(pieces)}


def _with_control_pieces(
    pieces: Sequence[str], settings: Mapping[str, Any]
) -> tuple[list[str], dict[str, str]]:
    """The pieces, followed by any control pieces that they lack, and the piece for each role."""
    known, roles = set(pieces), {}
    for role in _ROLES:
        names = _names(settings, role)
        roles[role] = next((name for name in names if name in known), names[0])
    return [*pieces, *(name for name in roles.values() if name not in known)], roles


def _valid(text: str) -> str:
    """Lone surrogates cannot cross into the library. One character for one keeps the offsets."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _names(settings: Mapping[str, Any], role: str) -> tuple[str, ...]:
    given = settings.get(role)
    given = given.get("content") if isinstance(given, dict) else given
    return (given, *_ROLES[role]) if given else _ROLES[role]


def _find_role(backend: tokenizers.Tokenizer, settings: Mapping[str, Any], role: str) -> str | None:
    present = (name for name in _names(settings, role) if backend.token_to_id(name) is not None)
    return next(present, None)
