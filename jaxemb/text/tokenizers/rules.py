"""The rules by which a tokenizer turns text into ids, in a form that can be compared."""

import json
from typing import Any

import numpy as np
import tokenizers


def rules_of(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Equal for two tokenizer.json files that say the same thing in different ways."""
    # The last digit of a unigram score can change each time that the file is read and written.
    content = json.loads(backend.to_str(), parse_float=lambda text: float(np.float32(text)))
    return {
        "normalizer": _steps(content["normalizer"]),
        "pre_tokenizer": _steps(content["pre_tokenizer"]),
        "model": _in_use(content["model"]),
        "added_tokens": [token for token in content["added_tokens"] if not token["special"]],
    }


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        inner_stages = stage.get("normalizers") or stage.get("pretokenizers") or []
        return [step for inner in inner_stages for step in _steps(inner)]
    if stage["type"] == "BertNormalizer" and stage["strip_accents"] is None:
        stage = {**stage, "strip_accents": stage["lowercase"]}
    return [_in_use(stage)]


def _in_use(settings: dict[str, Any]) -> dict[str, Any]:
    """Null, false and the empty string all mean "off". Offsets have no bearing on the ids."""
    return {key: value for key, value in settings.items() if value and key != "trim_offsets"}
