"""tokenizer_config.json and the small files beside it, merged as transformers merges them."""

import json
import math
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from jaxemb.errors import ModelError
from jaxemb.text.tokenizers.pipeline import added_names
from jaxemb.text.tokenizers.special_tokens_map import KEYS, SpecialTokensMap
from jaxemb.text.tokenizers.transformers_classes import TokenizerClass

CONFIG = "tokenizer_config.json"
LEGACY_FILES = ("special_tokens_map.json", "added_tokens.json")
"""These count only where tokenizer_config.json does not list the added tokens itself."""

_UNSUPPORTED = ("fast_tokenizer_files", "fix_mistral_regex", "init_inputs")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerConfig:
    hf_class: TokenizerClass | None = None
    """The class of transformers to follow, once chosen. None leaves only the files to go by."""

    def __init__(self, files: Mapping[str, str], source: str):
        self.files = files
        self.source = source
        self.model: dict[str, Any] = json.loads(files.get("config.json", "{}"))
        self.given: dict[str, Any] = json.loads(files.get(CONFIG, "{}"))
        self.lists_added_tokens = "added_tokens_decoder" in self.given
        self.extra_special_tokens = _extra_special_tokens(self.given)
        listed = self.given.get("added_tokens_decoder", {})
        self.added_tokens = {int(index): _token(token) for index, token in listed.items()}
        if not self.lists_added_tokens:
            self._merge_legacy_files()

    def _merge_legacy_files(self) -> None:
        legacy_map, legacy_added = (json.loads(self.files.get(name, "{}")) for name in LEGACY_FILES)
        self.given |= legacy_map
        special = {token.content for token in self.extra_special_tokens}
        special.update(self.special_tokens_map.values())
        self.extra_special_tokens += _extra_special_tokens(legacy_map)
        self.added_tokens = {
            index: AddedToken(text, special=text in special, normalized=text not in special)
            for text, index in legacy_added.items()
        }

    def check_supported(self) -> None:
        for key in _UNSUPPORTED:
            if self.given.get(key):
                raise ModelError(f"{self.source}: {key} in {CONFIG} is not supported.")
        code = self.given.get("auto_map") or {}
        if isinstance(code, list) or "AutoTokenizer" in code:
            raise ModelError(
                f"{self.source}: auto_map in {CONFIG} names a tokenizer with code of its own, which"
                " jaxemb does not run. If the other files describe it fully, remove the key."
            )

    @property
    def class_name(self) -> str | None:
        name = self.given.get("tokenizer_class") or self.model.get("tokenizer_class")
        return name.removesuffix("Fast") if name else None

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return {key: _token(self.given[key]).content for key in KEYS if self.given.get(key)}

    @property
    def options(self) -> dict[str, Any]:
        """The settings that have a value, other than the special tokens."""
        given = self.given.items()
        return {key: value for key, value in given if value is not None and key not in KEYS}

    def _is_unused(self, index: int, token: AddedToken) -> bool:
        """Whether a token can be left out: the model has no row for it, and no text needs it."""
        if index < self.model.get("vocab_size", math.inf):
            return False
        never_in_text = set(self.special_tokens_map.values())
        if self.hf_class:
            never_in_text.update(
                self.hf_class.special_tokens_map.values(), self.hf_class.placeholders
            )
        return token.content in never_in_text

    def read_without_unused(self, tokenizer_json: str) -> Tokenizer:
        """The file may have gained a padding token that its model never did."""
        backend = Tokenizer.from_str(tokenizer_json)
        added = backend.get_added_tokens_decoder()
        unused = [index for index, token in added.items() if self._is_unused(index, token)]
        if not unused:
            return backend
        content = json.loads(tokenizer_json)
        content["added_tokens"] = [x for x in content["added_tokens"] if x["id"] not in unused]
        return Tokenizer.from_str(json.dumps(content))

    def add_tokens_with_ids(self, backend: Tokenizer) -> None:
        """They are numbered as transformers numbers them, which must give their listed ids."""
        present = added_names(backend)
        for index, token in sorted(self.added_tokens.items()):
            is_new = backend.token_to_id(token.content) is None
            if is_new and self._is_unused(index, token):
                continue
            if self.lists_added_tokens or token.content not in present:
                backend.add_tokens([token])
            found = backend.token_to_id(token.content)
            if is_new and found != index:
                raise ModelError(
                    f"{self.source}: the added token {token.content!r} is listed with the"
                    f" id {index}, but the next free id is {found}. The files are not of the same"
                    " tokenizer."
                )

    def add_tokens_without_ids(
        self, backend: Tokenizer, special: SpecialTokensMap, model_rows: float
    ) -> None:
        """A new special token needs a row in the model's table of embeddings."""
        present = added_names(backend)
        for name in filter(None, map(special.get, KEYS)):
            has_row = backend.token_to_id(name) is not None or backend.get_vocab_size() < model_rows
            if has_row and name not in present:
                backend.add_tokens([AddedToken(name, special=True, normalized=False)])
        for token in self.extra_special_tokens:
            is_taken = token.content in present or token.content in special.values()
            if not is_taken and not self._is_unused(backend.get_vocab_size(), token):
                backend.add_tokens([token])


def _token(token: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    """JSON has a token's text alone, or that under "content" with the token's options."""
    fields = {"content": token} if isinstance(token, str) else token
    options = {key: fields[key] for key in _TOKEN_OPTIONS if key in fields} | overrides
    options.setdefault("normalized", not options.get("special"))
    return AddedToken(fields["content"], **options)


def _extra_special_tokens(given: Mapping[str, Any]) -> list[AddedToken]:
    """Those that are not in the special tokens map, such as a user's "[E1]" for entities."""
    tokens = [
        token
        for key, token in given.items()
        if key.endswith("_token") and key not in KEYS and isinstance(token, str | dict)
    ]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = given.get(key) or []
        tokens += listed.values() if isinstance(listed, dict) else listed
    return [_token(token, special=True) for token in tokens]
