"""Storing a tokenizer, in the form that transformers reads."""

import json
from collections.abc import Iterable

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from jaxemb.text.tokenizers.special_tokens_map import USUAL_NAMES, Parts, PostProcessor


def write_files(parts: Parts, pieces: Iterable[str], **more: object) -> dict[str, str]:
    """The content of each file. `more` goes into tokenizer_config.json."""
    backend, roles = parts.backend, parts.roles
    files, template = {"tokenizer.json": backend.to_str()}, PostProcessor.of(backend)
    settings: dict[str, object] = {**dict.fromkeys(USUAL_NAMES), **dict(sorted(roles.items()))}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    start, end = (
        [backend.token_to_id(roles[role])] if role in roles else None
        for role in ("cls_token", "sep_token")
    )
    if _has_bert_steps(backend):
        files["vocab.txt"] = "".join(f"{piece}\n" for piece in pieces)
        settings |= {
            "do_lower_case": backend.normalizer.lowercase,
            "strip_accents": backend.normalizer.strip_accents,
            "tokenize_chinese_chars": backend.normalizer.handle_chinese_chars,
        }
        if template == (start, end, end, 1, 0):
            settings["tokenizer_class"] = "BertTokenizer"
    if (template.before, template.after) != (start, end):
        settings |= {"add_bos_token": bool(template.before), "add_eos_token": bool(template.after)}
    if template.summary_type:  # transformers reads the summary at the very end of a row
        settings["padding_side"] = "left"
    if parts.splits_special:
        settings["split_special_tokens"] = True
    if not parts.pair_types:
        settings["model_input_names"] = input_names(has_types=False)
    return files | {"tokenizer_config.json": json.dumps(settings | more, indent=2) + "\n"}


def input_names(has_types: bool) -> list[str]:
    """What transformers is to pass from the tokenizer to the model."""
    return ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]


def _has_bert_steps(backend: tokenizers.Tokenizer) -> bool:
    model, normalizer = backend.model, backend.normalizer
    return (
        isinstance(model, models.WordPiece)
        and (model.continuing_subword_prefix, model.max_input_chars_per_word) == ("##", 100)
        and isinstance(normalizer, normalizers.BertNormalizer)
        and normalizer.clean_text
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    )
