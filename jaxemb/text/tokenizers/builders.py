"""Tokenizers for the vocabularies that jaxemb trains, and for bare lists of pieces."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from jaxemb.text.tokenizers.special_tokens_map import (
    BERT_SPECIAL_TOKENS,
    Parts,
    Roles,
    add_bert_markers,
    with_control_pieces,
)
from jaxemb.text.words import valid_unicode

LEAST_BYTE_BPE_SIZE = len(BERT_SPECIAL_TOKENS) + 256
_LONGEST_TRAINING_TEXT = 1 << 13  # characters. The trainer's time grows with the square of a word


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
    controls: list[str]


def is_uncased(pieces: Sequence[str]) -> bool:
    return all(piece.islower() for piece in pieces if piece.isascii() and piece.isalpha())


def wordpiece(pieces: Sequence[str], lowercase: bool | None, strip_accents: bool | None) -> Parts:
    """BERT's tokenizer over the lines of a vocab.txt.

    Unless told, it lower-cases if no piece has a capital, and strips accents if it
    lower-cases. Control pieces that the list lacks are added at its end.
    """
    pieces, roles = with_control_pieces(pieces, {})
    lowercase = is_uncased(pieces) if lowercase is None else lowercase
    backend = tokenizers.Tokenizer(models.WordPiece(numbered(pieces), unk_token=roles["unk_token"]))
    backend.normalizer = normalizers.BertNormalizer(True, True, strip_accents, lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return _with_markers(backend, roles)


def bpe(
    pieces: Sequence[str], merges: Sequence[Merge], lowercase: bool, strip_accents: bool
) -> Parts:
    """Merges within BERT's words, with no mark for where a word begins or ends."""
    pieces, roles = with_control_pieces(pieces, {})
    model = models.BPE(numbered(pieces), list(merges), unk_token=roles["unk_token"])
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(True, True, strip_accents, lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return _with_markers(backend, roles)


def train_byte_bpe(texts: Iterable[str], size: int, lowercase: bool, strip_accents: bool) -> Parts:
    """GPT-2's merges of bytes, which read any text and keep its white space."""
    backend = tokenizers.Tokenizer(models.BPE())
    if lowercase or strip_accents:
        backend.normalizer = _case_and_accents(lowercase, strip_accents)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(BERT_SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    slices = (
        valid_unicode(text[start : start + _LONGEST_TRAINING_TEXT])
        for text in texts
        for start in range(0, len(text), _LONGEST_TRAINING_TEXT)
    )
    backend.train_from_iterator(slices, trainer)
    _, roles = with_control_pieces(BERT_SPECIAL_TOKENS, {})
    return _with_markers(backend, roles)


def sentencepiece(model: SentencePieces, lowercase: bool, strip_accents: bool) -> Parts:
    """Tokenizes as sentencepiece does, but with offsets, and in a form that transformers reads."""
    pieces, roles = with_control_pieces(model.pieces, {"unk_token": model.pieces[model.unknown]})
    core: models.Model
    if model.merges is None:
        scores = [*model.scores, *[0.0] * (len(pieces) - len(model.scores))]
        core = models.Unigram(
            list(zip(pieces, scores, strict=True)), model.unknown, model.has_bytes
        )
    else:
        core = models.BPE(
            numbered(pieces),
            model.merges,
            unk_token=roles["unk_token"],
            fuse_unk=True,
            byte_fallback=model.has_bytes,
        )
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
    return _with_markers(backend, roles)


def _with_markers(backend: tokenizers.Tokenizer, roles: Roles) -> Parts:
    add_bert_markers(backend, roles)
    backend.add_special_tokens(list(roles.values()))
    return Parts(backend, roles)


def _case_and_accents(lowercase: bool, strip_accents: bool) -> normalizers.Normalizer:
    accents = [normalizers.NFD(), normalizers.StripAccents(), normalizers.NFC()]
    return normalizers.Sequence(accents * strip_accents + [normalizers.Lowercase()] * lowercase)


def fold(text: str, lowercase: bool, strip_accents: bool) -> str:
    """What `sentencepiece` does to text before the model's own normalisation."""
    return _case_and_accents(lowercase, strip_accents).normalize_str(valid_unicode(text))


def numbered(pieces: Sequence[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(pieces)}
