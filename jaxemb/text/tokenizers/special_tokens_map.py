"""The names of special tokens, such as [CLS]. `batching/special_tokens.py` adds them to a text."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import tokenizers

SpecialTokensMap = Mapping[str, str]
"""As in transformers: from a key, such as "cls_token", to its token."""
KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
"""In the order in which transformers numbers the special tokens that a vocabulary lacks."""
USUAL_NAMES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>", "<|endoftext|>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
BERT_SPECIAL_TOKENS = tuple(names[0] for names in USUAL_NAMES.values())


class TokenizerSpec(NamedTuple):
    """The library's tokenizer, with the settings that transformers keeps beside it."""

    backend: tokenizers.Tokenizer
    special_tokens_map: SpecialTokensMap
    split_special_tokens: bool = False
    """Whether the extra special tokens, which are not in the map, are read as ordinary text too."""
    pair_types: bool = True
    """Whether the second text of a pair has a token type of its own."""


def choose_name(key: str, wanted: SpecialTokensMap, known: Collection[str]) -> str:
    """The wanted name if it is known, or else a usual one that is, or else the first of them."""
    names = [name for name in (wanted.get(key), *USUAL_NAMES.get(key, ())) if name]
    known_names = [name for name in names if name in known]
    return (known_names or names)[0]


def complete_vocabulary(
    pieces: Sequence[str], wanted: SpecialTokensMap
) -> tuple[list[str], SpecialTokensMap]:
    """The pieces, followed by any special tokens that they lack, and the map of those tokens."""
    known = set(pieces)
    special = {key: choose_name(key, wanted, known) for key in USUAL_NAMES}
    missing = [name for name in special.values() if name not in known]
    return [*pieces, *missing], special
