"""Inspecting a tokenizer's pipeline: its added tokens, its normalizer and its pre-tokenizer."""

import base64
import json
import re
from typing import Any

import numpy as np
from tokenizers import Tokenizer, normalizers

Step = dict[str, Any]
"""A normalizer or a pre-tokenizer, as tokenizer.json has it."""

_SPLITTING_AT_SPACES = ("BertPreTokenizer", "ByteLevel", "Metaspace", "WhitespaceSplit")
_KEEPING_SPACES = {
    *("BertNormalizer", "Lowercase", "Precompiled", "StripAccents"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}
# A token of nothing but spaces does not match, since white space stays with the word after it.
_CROSSES_WORD_END = re.compile(r"\S\s")
_SAMPLE = "Naïve Co-op, 東京 12"


def _steps(component: Any) -> list[Step]:
    return [] if component is None else _flatten(json.loads(component.__getstate__()))


def _flatten(step: Step) -> list[Step]:
    if step["type"] != "Sequence":
        return [step]
    children = step.get("normalizers") or step.get("pretokenizers") or []
    return [leaf for child in children for leaf in _flatten(child)]


def added_names(backend: Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def tokenize_sample(backend: Tokenizer) -> list[str]:
    """The pieces of a text that shows case, accents and splitting."""
    return backend.encode(_SAMPLE, add_special_tokens=False).tokens


def is_byte_level(backend: Tokenizer) -> bool:
    return any(step["type"] == "ByteLevel" for step in _steps(backend.pre_tokenizer))


def precompiled_normalizer(backend: Tokenizer) -> list[normalizers.Normalizer]:
    """The step that holds sentencepiece's own normalization, in a list that may be empty."""
    for step in _steps(backend.normalizer):
        if step["type"] == "Precompiled":
            return [normalizers.Precompiled(base64.b64decode(step["precompiled_charsmap"]))]
    return []


def merged_strings(backend: Tokenizer) -> list[str]:
    """The strings that the normalizer turns into one character, such as '' for a quotation mark."""
    return [
        step["pattern"]["String"]
        for step in _steps(backend.normalizer)
        if step["type"] == "Replace"
        and len(step["pattern"].get("String", "").strip()) > 1
        and len(step["content"]) == 1
    ]


def restarts_at_spaces(backend: Tokenizer) -> bool:
    """Whether a text's pieces are those of its words, each taken with the space before it."""
    first = next(iter(_steps(backend.pre_tokenizer)), {})
    is_splitting_on = first.get("use_regex", True) and first.get("split", True)
    added = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    return (
        first.get("type") in _SPLITTING_AT_SPACES
        and is_splitting_on
        and all(_keeps_spaces(step) for step in _steps(backend.normalizer))
        and not any(_CROSSES_WORD_END.search(token.content) or token.rstrip for token in added)
    )


def _keeps_spaces(normalizer: Step) -> bool:
    replaced = normalizer.get("pattern", {}).get("String")
    if replaced is None:
        return normalizer["type"] in _KEEPING_SPACES
    return " " not in replaced + normalizer["content"]


def canonical_form(backend: Tokenizer) -> dict[str, Any]:
    """All that decides a text's ids. It is equal for two files that say the same in two ways."""
    # The last digit of a unigram score can change each time that the file is read and written.
    content = json.loads(backend.to_str(), parse_float=lambda text: float(np.float32(text)))
    return {
        "normalizer": [_canonical(step) for step in _steps(backend.normalizer)],
        "pre_tokenizer": [_canonical(step) for step in _steps(backend.pre_tokenizer)],
        "model": _canonical(content["model"]),
        "added_tokens": [token for token in content["added_tokens"] if not token["special"]],
    }


def _canonical(step: Step) -> Step:
    """Null, false and the empty string all mean "off". Offsets have no bearing on the ids."""
    if step["type"] == "BertNormalizer" and step["strip_accents"] is None:
        step = {**step, "strip_accents": step["lowercase"]}
    return {key: value for key, value in step.items() if value and key != "trim_offsets"}
