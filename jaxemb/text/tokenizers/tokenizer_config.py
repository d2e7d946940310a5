"""What the small files beside a vocabulary say, merged as transformers merges them."""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

from jaxemb.errors import ModelError
from jaxemb.text.tokenizers.special_tokens_map import ROLES

MODEL_CONFIG, CONFIG = "config.json", "tokenizer_config.json"
LEGACY_FILES = _SPECIAL, _ADDED = "special_tokens_map.json", "added_tokens.json"
"""These count only where tokenizer_config.json does not list the added tokens itself."""

_UNSUPPORTED = ("fast_tokenizer_files", "fix_mistral_regex", "init_inputs")
_SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
Token = str | Mapping[str, Any]
"""A token as JSON has it: its text alone, or that under "content" with its options."""


class Settings:
    def __init__(self, files: Mapping[str, str]):
        self.model: dict[str, Any] = json.loads(files.get(MODEL_CONFIG, "{}"))
        self.given: dict[str, Any] = json.loads(files.get(CONFIG, "{}"))
        self.lists_added_tokens = "added_tokens_decoder" in self.given
        self._special = _special_tokens(self.given)
        self._added = {
            int(index): _token(token)
            for index, token in self.given.get("added_tokens_decoder", {}).items()
        }
        if not self.lists_added_tokens:
            older = json.loads(files.get(_SPECIAL, "{}"))
            self.given |= older
            special = {*self.roles.values(), *(token.content for token in self._special)}
            self._special += _special_tokens(older)
            self._added = {
                index: AddedToken(text, special=text in special, normalized=text not in special)
                for text, index in json.loads(files.get(_ADDED, "{}")).items()
            }

    def check(self, source: str) -> None:
        """Refuse what jaxemb cannot follow."""
        for key in _UNSUPPORTED:
            if self.given.get(key):
                raise ModelError(f"{source}: {key} in {CONFIG} is not supported.")
        code = self.given.get("auto_map") or {}
        if isinstance(code, list) or "AutoTokenizer" in code:
            raise ModelError(
                f"{source}: auto_map in {CONFIG} names a tokenizer with code of its own, which"
                " jaxemb does not run. If the other files describe it fully, remove the key."
            )

    @property
    def class_name(self) -> str | None:
        name = self.given.get("tokenizer_class") or self.model.get("tokenizer_class")
        return name.removesuffix("Fast") if name else None

    @property
    def roles(self) -> dict[str, str]:
        return {role: _token(self.given[role]).content for role in ROLES if self.given.get(role)}

    @property
    def added_tokens(self) -> list[tuple[int, AddedToken]]:
        """The tokens that come with an id, in its order."""
        return sorted(self._added.items())

    @property
    def special_tokens(self) -> list[AddedToken]:
        """The special tokens that have no role, such as a user's marker for entities."""
        return list(self._special)


def _token(token: Token, **overrides: bool) -> AddedToken:
    fields = {"content": token} if isinstance(token, str) else token
    options = {key: fields[key] for key in _TOKEN_OPTIONS if key in fields} | overrides
    return AddedToken(fields["content"], **{"normalized": not options.get("special"), **options})


def _special_tokens(given: Mapping[str, Any]) -> list[AddedToken]:
    tokens: list[Token] = [
        token
        for key, token in given.items()
        if key.endswith("_token") and key not in ROLES and isinstance(token, str | dict)
    ]
    for listed in filter(None, map(given.get, _SPECIAL_LISTS)):
        tokens += listed.values() if isinstance(listed, dict) else listed
    return [_token(token, special=True) for token in tokens]
