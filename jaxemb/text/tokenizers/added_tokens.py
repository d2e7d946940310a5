"""The tokens that a folder adds to its vocabulary, numbered as transformers numbers them."""

import json
import math

import tokenizers
from tokenizers import AddedToken

from jaxemb.errors import ModelError
from jaxemb.text.tokenizers.special_tokens_map import ROLES, Roles
from jaxemb.text.tokenizers.tokenizer_config import Settings
from jaxemb.text.tokenizers.transformers_classes import TokenizerClass


def read_without_spares(
    text: str, kind: TokenizerClass | None, settings: Settings
) -> tokenizers.Tokenizer:
    """From a tokenizer.json, which may have gained a padding token that its model never did."""
    backend = tokenizers.Tokenizer.from_str(text)
    added = backend.get_added_tokens_decoder().items()
    if spare := [index for index, token in added if _is_spare(index, token, kind, settings)]:
        content = json.loads(text)
        content["added_tokens"] = [x for x in content["added_tokens"] if x["id"] not in spare]
        backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    return backend


def _is_spare(
    index: int, token: AddedToken, kind: TokenizerClass | None, settings: Settings
) -> bool:
    """Whether a token can be left out: the model has no row for it, and no text needs it."""
    unread = {
        *settings.roles.values(),
        *((*kind.roles.values(), *kind.placeholders) if kind else ()),
    }
    return token.content in unread and index >= settings.model.get("vocab_size", math.inf)


def _added_names(backend: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def add_listed(
    backend: tokenizers.Tokenizer, kind: TokenizerClass | None, settings: Settings, source: str
) -> None:
    present = _added_names(backend)
    for index, token in settings.added_tokens:
        is_new = backend.token_to_id(token.content) is None
        if is_new and _is_spare(index, token, kind, settings):
            continue
        if settings.lists_added_tokens or token.content not in present:
            backend.add_tokens([token])
        if is_new and (found := backend.token_to_id(token.content)) != index:
            raise ModelError(
                f"{source}: the added token {token.content!r} is listed with the id {index}, but"
                f" the next free id is {found}. The files are not of the same tokenizer."
            )


def add_special(
    backend: tokenizers.Tokenizer,
    kind: TokenizerClass | None,
    settings: Settings,
    roles: Roles,
    rows: float,
) -> None:
    """Those that the folder names without an id. A new control piece needs a row in the model."""
    present = _added_names(backend)
    for name in filter(None, map(roles.get, ROLES)):
        has_row = backend.token_to_id(name) is not None or backend.get_vocab_size() < rows
        if has_row and name not in present:
            backend.add_tokens([AddedToken(name, special=True, normalized=False)])
    for token in settings.special_tokens:
        is_taken = token.content in present or token.content in roles.values()
        if not is_taken and not _is_spare(backend.get_vocab_size(), token, kind, settings):
            backend.add_tokens([token])
