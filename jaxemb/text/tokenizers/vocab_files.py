"""The pieces of a folder that has no tokenizer.json."""

import json
from collections.abc import Collection, Mapping

from tokenizers import AddedToken, Tokenizer, models, normalizers

from jaxemb.text.tokenizers.builders import SentencePieces, numbered
from jaxemb.text.tokenizers.special_tokens_map import Roles, with_control_pieces
from jaxemb.text.tokenizers.transformers_classes import TokenizerClass


def lines_of(vocab_txt: str) -> list[str]:
    pieces = [line.rstrip(" \t") for line in vocab_txt.rstrip("\n \t").split("\n")]
    if not any(pieces):
        raise ValueError("its list of pieces is empty")
    return pieces


def from_list(vocab_txt: str, wanted: Roles, added: Collection[str]) -> Tokenizer:
    """Control pieces that the list lacks go at its end, unless they are `added` later."""
    listed = lines_of(vocab_txt)
    pieces, _ = with_control_pieces(listed, wanted)
    missing = [piece for piece in pieces[len(listed) :] if piece not in added]
    return Tokenizer(models.WordPiece(numbered([*listed, *missing])))


def from_merges(files: Mapping[str, str]) -> Tokenizer:
    lines = (line for line in files["merges.txt"].split("\n") if line)
    pairs = (line.split(" ") for line in lines if not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    return Tokenizer(models.BPE(json.loads(files["vocab.json"]), merges))


def from_sentencepiece(model: SentencePieces, kind: TokenizerClass, roles: Roles) -> Tokenizer:
    """As in transformers, it is read as a unigram model, even if it was trained with merges."""
    entries = kind.arrange(list(zip(model.pieces, model.scores, strict=True)), roles)
    pieces = [piece for piece, _ in entries]
    unknown = pieces.index(roles["unk_token"]) if roles["unk_token"] in pieces else model.unknown
    backend = Tokenizer(models.Unigram(entries, unknown, byte_fallback=False))
    if model.normalization:
        backend.normalizer = normalizers.Precompiled(model.normalization)
    controls = [name for name in model.controls if name in pieces]
    backend.add_tokens([AddedToken(name, special=True, normalized=False) for name in controls])
    return backend
