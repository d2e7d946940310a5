"""The tokens that a folder adds to its vocabulary, numbered as transformers numbers them."""

import json
import math

from tokenizers import AddedToken, Tokenizer

from jaxemb.errors import ModelError
from jaxemb.text.tokenizers.special_tokens_map import KEYS, SpecialTokensMap
from jaxemb.text.tokenizers.tokenizer_config import TokenizerConfig
from jaxemb.text.tokenizers.transformers_classes import TokenizerClass


class AddedTokens:
    def __init__(self, config: TokenizerConfig, hf_class: TokenizerClass | None):
        self._config = config
        self._never_in_text = set(config.special_tokens_map.values())
        if hf_class:
            self._never_in_text.update(hf_class.special_tokens_map.values(), hf_class.placeholders)

    def _is_unused(self, index: int, token: AddedToken) -> bool:
        """Whether a token can be left out: the model has no row for it, and no text needs it."""
        has_row = index < self._config.model.get("vocab_size", math.inf)
        return token.content in self._never_in_text and not has_row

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

    def add_those_with_ids(self, backend: Tokenizer) -> None:
        present = added_names(backend)
        for index, token in sorted(self._config.added_tokens.items()):
            is_new = backend.token_to_id(token.content) is None
            if is_new and self._is_unused(index, token):
                continue
            if self._config.lists_added_tokens or token.content not in present:
                backend.add_tokens([token])
            found = backend.token_to_id(token.content)
            if is_new and found != index:
                raise ModelError(
                    f"{self._config.source}: the added token {token.content!r} is listed with the"
                    f" id {index}, but the next free id is {found}. The files are not of the same"
                    " tokenizer."
                )

    def add_those_without_ids(
        self, backend: Tokenizer, special: SpecialTokensMap, model_rows: float
    ) -> None:
        """A new special token needs a row in the model's table of embeddings."""
        present = added_names(backend)
        for name in filter(None, map(special.get, KEYS)):
            has_row = backend.token_to_id(name) is not None or backend.get_vocab_size() < model_rows
            if has_row and name not in present:
                backend.add_tokens([AddedToken(name, special=True, normalized=False)])
        for token in self._config.extra_special_tokens:
            is_taken = token.content in present or token.content in special.values()
            if not is_taken and not self._is_unused(backend.get_vocab_size(), token):
                backend.add_tokens([token])


def added_names(backend: Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}
