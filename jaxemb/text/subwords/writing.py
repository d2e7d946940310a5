"""Storing a tokenizer."""

import json
from collections.abc import Iterable
from typing import Any

from tokenizers import models, normalizers

from jaxemb.text.subwords.controls import Parts


def write_files(stored: str, parts: Parts, pieces: Iterable[str]) -> dict[str, str]:
    """The files that store this tokenizer, in the form that transformers reads."""
    settings: dict[str, Any] = {role: name for role, name in parts.roles.items() if name}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    files = {"tokenizer.json": stored}
    normalizer = parts.backend.normalizer
    is_wordpiece = isinstance(parts.backend.model, models.WordPiece)
    if is_wordpiece and isinstance(normalizer, normalizers.BertNormalizer):
        settings |= {
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": normalizer.lowercase,
            "strip_accents": normalizer.strip_accents,
            "tokenize_chinese_chars": normalizer.handle_chinese_chars,
        }
        files["vocab.txt"] = "".join(f"{piece}\n" for piece in pieces)
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2) + "\n"}
