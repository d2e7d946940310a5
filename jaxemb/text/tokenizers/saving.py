"""Storing a tokenizer, in the form that transformers reads."""

import json
from collections.abc import Iterable

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from jaxemb.text.tokenizers.post_processor import PostProcessor
from jaxemb.text.tokenizers.special_tokens_map import USUAL_NAMES, TokenizerSpec


def write_files(spec: TokenizerSpec, pieces: Iterable[str], **more: object) -> dict[str, str]:
    """The content of each file. `more` goes into tokenizer_config.json."""
    backend = spec.backend
    processor = PostProcessor.of(backend)
    is_wrapped = processor.wraps_in_cls_and_sep(backend, spec.special_tokens_map)
    files = {"tokenizer.json": backend.to_str()}
    config: dict[str, object] = dict.fromkeys(USUAL_NAMES)
    config.update(sorted(spec.special_tokens_map.items()))
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if _has_bert_pipeline(backend):
        files["vocab.txt"] = "".join(f"{piece}\n" for piece in pieces)
        config["do_lower_case"] = backend.normalizer.lowercase
        config["strip_accents"] = backend.normalizer.strip_accents
        config["tokenize_chinese_chars"] = backend.normalizer.handle_chinese_chars
        if is_wrapped and processor.between == processor.after and processor.second_type == 1:
            config["tokenizer_class"] = "BertTokenizer"
    if not is_wrapped:
        config["add_bos_token"] = bool(processor.before)
        config["add_eos_token"] = bool(processor.after)
    if processor.cls_type:  # transformers reads the class token at the very end of a row.
        config["padding_side"] = "left"
    if spec.split_special_tokens:
        config["split_special_tokens"] = True
    if not spec.pair_types:
        config["model_input_names"] = input_names(has_types=False)
    return files | {"tokenizer_config.json": json.dumps(config | more, indent=2) + "\n"}


def input_names(has_types: bool) -> list[str]:
    """What transformers is to pass from the tokenizer to the model."""
    types = ["token_type_ids"] if has_types else []
    return ["input_ids", *types, "attention_mask"]


def _has_bert_pipeline(backend: Tokenizer) -> bool:
    model = backend.model
    return (
        isinstance(model, models.WordPiece)
        and (model.continuing_subword_prefix, model.max_input_chars_per_word) == ("##", 100)
        and isinstance(backend.normalizer, normalizers.BertNormalizer)
        and backend.normalizer.clean_text
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    )
