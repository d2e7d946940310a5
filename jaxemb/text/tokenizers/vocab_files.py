"""Reading the vocabulary of a folder that has no tokenizer.json."""

import json
from collections.abc import Collection, Mapping

from tokenizers import AddedToken, Tokenizer, models, normalizers

from jaxemb.text.tokenizers.builders import SentencePieces, numbered
from jaxemb.text.tokenizers.special_tokens_map import SpecialTokensMap, complete_vocabulary
from jaxemb.text.tokenizers.transformers_classes import TokenizerClass


def lines_of(vocab_txt: str) -> list[str]:
    pieces = [line.rstrip(" \t") for line in vocab_txt.rstrip("\n \t").split("\n")]
    if not any(pieces):
        raise ValueError("its list of pieces is empty")
    return pieces


def from_vocab_txt(vocab_txt: str, special: SpecialTokensMap, added: Collection[str]) -> Tokenizer:
    """Special tokens that the list lacks go at its end, unless they are `added` later."""
    listed = lines_of(vocab_txt)
    pieces, _ = complete_vocabulary(listed, special)
    missing = [piece for piece in pieces[len(listed) :] if piece not in added]
    return Tokenizer(models.WordPiece(numbered([*listed, *missing])))


def from_merges(files: Mapping[str, str]) -> Tokenizer:
    lines = files["merges.txt"].split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    merges = [(left, right) for left, right in pairs]
    return Tokenizer(models.BPE(json.loads(files["vocab.json"]), merges))


def from_sentencepiece(
    model: SentencePieces, hf_class: TokenizerClass, special: SpecialTokensMap
) -> Tokenizer:
    """As in transformers, it is read as a unigram model, even if it was trained with merges."""
    entries = hf_class.reorder(list(zip(model.pieces, model.scores, strict=True)), special)
    pieces = [piece for piece, _ in entries]
    unk_id = pieces.index(special["unk_token"]) if special["unk_token"] in pieces else model.unk_id
    backend = Tokenizer(models.Unigram(entries, unk_id, byte_fallback=False))
    if model.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(model.precompiled_charsmap)
    names = [name for name in model.control_symbols if name in pieces]
    backend.add_tokens([AddedToken(name, special=True, normalized=False) for name in names])
    return backend
