"""What the steps in a tokenizer.json do to text."""

import json
from typing import Any

# By their names in tokenizer.json.
_SPLITTING_AT_SPACES = ("BertPreTokenizer", "ByteLevel", "Metaspace", "WhitespaceSplit")
_CHANGING_LETTERS_ALONE = {
    *("BertNormalizer", "Lowercase", "Precompiled", "StripAccents"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}


def restarts_at_spaces(tokenizer_json: str) -> bool:
    stored = json.loads(tokenizer_json)
    first = next(iter(_steps(stored["pre_tokenizer"], "pretokenizers")), {})
    splits = first.get("use_regex", True) and first.get("split", True)
    changes = {
        step["type"]
        for step in _steps(stored["normalizer"], "normalizers")
        if " " in step.get("pattern", {}).get("String", " ") + step.get("content", "")
    }  # but for the replacement of one fixed string by another, with no space in either
    added = [token for token in stored["added_tokens"] if not token["special"]]
    return (
        first.get("type") in _SPLITTING_AT_SPACES
        and splits
        and changes <= _CHANGING_LETTERS_ALONE
        and not any(" " in token["content"] or token["rstrip"] for token in added)
    )


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A stage of tokenizer.json, which is nothing, one step, or a sequence of them under `key`."""
    if stage and key in stage:
        return [step for inner in stage[key] for step in _steps(inner, key)]
    return [stage] if stage else []
