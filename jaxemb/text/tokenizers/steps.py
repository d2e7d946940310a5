"""What the steps in a tokenizer.json do to text."""

import base64
import json
import re
from typing import Any, cast

import tokenizers
from tokenizers import normalizers, pre_tokenizers

Stage = normalizers.Normalizer | pre_tokenizers.PreTokenizer

# By their names in tokenizer.json.
_SPLITTING_AT_SPACES = ("BertPreTokenizer", "ByteLevel", "Metaspace", "WhitespaceSplit")
_CHANGING_LETTERS_ALONE = {
    *("BertNormalizer", "Lowercase", "Precompiled", "StripAccents"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}


# A token of nothing but spaces crosses none, since white space stays with the word after it.
_CROSSES_A_WORDS_END = re.compile(r"\S\s")
_TRIAL = "Naïve Co-op, 東京 12"


def trial_words(backend: tokenizers.Tokenizer) -> list[str]:
    """What the steps before the model make of a text that shows case, accents and splitting."""
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    text = _TRIAL if normalizer is None else normalizer.normalize_str(_TRIAL)
    return [text] if splitter is None else [word for word, _ in splitter.pre_tokenize_str(text)]


def character_map(backend: tokenizers.Tokenizer) -> list[normalizers.Precompiled]:
    """The step that holds sentencepiece's own normalization, if there is one."""
    return [
        normalizers.Precompiled(base64.b64decode(step["precompiled_charsmap"]))
        for step in _steps(backend.normalizer, "normalizers")
        if step["type"] == "Precompiled"
    ][:1]


def merged_strings(backend: tokenizers.Tokenizer) -> list[str]:
    """The strings that the normalizer turns into one character, such as '' for a quotation mark."""
    return [
        step["pattern"]["String"]
        for step in _steps(backend.normalizer, "normalizers")
        if step["type"] == "Replace"
        and len(step["pattern"].get("String", "").strip()) > 1
        and len(step["content"]) == 1
    ]


def restarts_at_spaces(backend: tokenizers.Tokenizer) -> bool:
    first = next(iter(_steps(backend.pre_tokenizer, "pretokenizers")), {})
    splits = first.get("use_regex", True) and first.get("split", True)
    # Replacing one fixed string by another is harmless if neither has a space.
    changes = {
        step["type"]
        for step in _steps(backend.normalizer, "normalizers")
        if " " in step.get("pattern", {}).get("String", " ") + step.get("content", "")
    }
    added = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    return (
        first.get("type") in _SPLITTING_AT_SPACES
        and splits
        and changes <= _CHANGING_LETTERS_ALONE
        and not any(_CROSSES_A_WORDS_END.search(token.content) or token.rstrip for token in added)
    )


def _steps(stage: Stage | None, key: str) -> list[dict[str, Any]]:
    """A stage's steps as tokenizer.json has them. It lists those of a sequence under `key`."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        return [leaf for inner in step[key] for leaf in flatten(inner)] if key in step else [step]

    return [] if stage is None else flatten(json.loads(cast(bytes, stage.__getstate__())))
