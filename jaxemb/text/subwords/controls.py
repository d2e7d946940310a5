"""Control pieces: those that mark padding, unknown text, masks and the ends of a text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

# Each role's key in tokenizer_config.json, and the names that it goes by without one.
ROLES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>", "<|endoftext|>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
CONTROL_PIECES = tuple(names[0] for names in ROLES.values())


class Parts(NamedTuple):
    """What a `Tokenizer` is made of."""

    backend: tokenizers.Tokenizer
    roles: Mapping[str, Any]


def with_control_pieces(
    pieces: Sequence[str], settings: Mapping[str, Any]
) -> tuple[list[str], dict[str, str]]:
    """The pieces, followed by any control pieces that they lack, and the piece for each role."""
    known, roles = set(pieces), {}
    for role in ROLES:
        names = _names(settings, role)
        roles[role] = next((name for name in names if name in known), names[0])
    return [*pieces, *(name for name in roles.values() if name not in known)], roles


def _names(settings: Mapping[str, Any], role: str) -> tuple[str, ...]:
    given = settings.get(role)
    given = given.get("content") if isinstance(given, dict) else given
    return (given, *ROLES[role]) if given else ROLES[role]


def find_role(backend: tokenizers.Tokenizer, settings: Mapping[str, Any], role: str) -> str | None:
    present = (name for name in _names(settings, role) if backend.token_to_id(name) is not None)
    return next(present, None)
