"""Subword tokenizers. The `tokenizers` library does the cutting, and only this module knows it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Int
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from jaxemb.errors import ModelError, first_line

# Each role's key in tokenizer_config.json, and the names that it goes by without one.
_ROLES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
CONTROL_PIECES = tuple(names[0] for names in _ROLES.values())
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Pieces(NamedTuple):
    ids: Int[np.ndarray, "pieces"]
    spans: Int[np.ndarray, "pieces 2"]


class Tokenizer:
    """Cuts text into pieces. It never truncates, pads, or reads text as a control piece."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]):
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self._backend = backend
        self._roles = {role: _find_role(backend, settings, role) for role in _ROLES}
        self._size = max(backend.get_vocab().values()) + 1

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
        ids = {piece: index for index, piece in enumerate(pieces)}
        control, size = {}, len(pieces)
        for role in _ROLES:
            names = _names(settings, role)
            control[role] = next((name for name in names if name in ids), names[0])
            if control[role] not in ids:
                ids[control[role]], size = size, size + 1
        if lowercase is None:
            letters = (piece for piece in pieces if piece.isascii() and piece.isalpha())
            lowercase = all(piece.islower() for piece in letters)
        backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=control["unk_token"]))
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=strip_accents,
            lowercase=lowercase,
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        start, end = control["cls_token"], control["sep_token"]
        backend.post_processor = processors.BertProcessing((end, ids[end]), (start, ids[start]))
        backend.decoder = decoders.WordPiece()
        backend.add_special_tokens(list(control.values()))
        return cls(backend, control)

    @classmethod
    def from_files(
        cls,
        files: Mapping[str, str],
        source: str,
        lowercase: bool | None = None,
        strip_accents: bool | None = None,
    ) -> "Tokenizer":
        """Build from whichever `TOKENIZER_FILES` a folder has. The two switches overrule them."""
        if "tokenizer.json" not in files and "vocab.txt" not in files:
            raise ModelError(f"{source} has neither a tokenizer.json nor a vocab.txt.")
        try:
            settings = json.loads(files.get("tokenizer_config.json", "{}"))
            if lowercase is None:
                lowercase = settings.get("do_lower_case")
            if strip_accents is None:
                strip_accents = settings.get("strip_accents")
            if "tokenizer.json" not in files:
                pieces = files["vocab.txt"].rstrip("\n").split("\n")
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
        files = {"tokenizer.json": self._backend.to_str()}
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
        return Tokenizer, (self._backend, self._roles)

    def __len__(self) -> int:
        return self._size

    def piece(self, index: int) -> str:
        # A vocab.txt with a repeated line leaves an id that no text reaches.
        return self._backend.id_to_token(index) or f"[unused-{index}]"

    def _id(self, role: str) -> int:
        if self._roles[role] is None:
            raise ModelError(f"The tokenizer has no {role}, such as {_ROLES[role][0]}.")
        return self._backend.token_to_id(self._roles[role])

    @property
    def start(self) -> int:
        return self._id("cls_token")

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

    def cut(self, texts: Sequence[str]) -> list[Pieces]:
        """Each text's pieces, with character offsets, and without start and end markers."""
        return [
            Pieces(np.array(found.ids, np.int32), np.array(found.offsets, np.int64).reshape(-1, 2))
            for found in self._encode(texts)
        ]

    def cut_for_training(
        self, texts: Sequence[str]
    ) -> list[tuple[Int[np.ndarray, "pieces"], Bool[np.ndarray, "pieces"]]]:
        """Each text's piece ids, never none, and which of them begin a word."""
        return [
            (np.array(found.ids or [self.unknown]), np.diff([-1, *(found.word_ids or [0])]) != 0)
            for found in self._encode(texts)
        ]

    def normalized_words(self, text: str) -> list[str]:
        """The stretches of `text` that pieces cannot cross, as the vocabulary sees them."""
        normal = self._backend.normalizer.normalize_str(_valid(text))
        return [word for word, _ in self._backend.pre_tokenizer.pre_tokenize_str(normal)]

    def _encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        return self._backend.encode_batch(list(map(_valid, texts)), add_special_tokens=False)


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
