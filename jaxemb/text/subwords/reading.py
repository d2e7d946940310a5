"""Reading a tokenizer from a folder's files."""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from jaxemb.errors import ModelError, first_line
from jaxemb.text.subwords.building import with_markers, wordpiece
from jaxemb.text.subwords.controls import ROLES, Parts, find_role

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)


def _byte_level(vocabulary: str, merges: str, settings: Mapping[str, Any]) -> Parts:
    """GPT-2's and RoBERTa's older pair of files."""
    lines = (line for line in merges.split("\n") if line and not line.startswith("#version"))
    pairs = [(left, right) for left, right in (line.split(" ") for line in lines)]
    backend = tokenizers.Tokenizer(models.BPE(json.loads(vocabulary), pairs))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()
    roles = {role: name for role in ROLES if (name := find_role(backend, settings, role))}
    if "cls_token" not in roles:
        return Parts(backend, roles)
    return with_markers(backend, roles, processors.RobertaProcessing)


def read_files(
    files: Mapping[str, str],
    source: str,
    lowercase: bool | None = None,
    strip_accents: bool | None = None,
) -> Parts:
    """Build from whichever `TOKENIZER_FILES` a folder has. The two switches overrule them."""
    is_byte_level = {"vocab.json", "merges.txt"} <= files.keys()
    if not is_byte_level and "tokenizer.json" not in files and "vocab.txt" not in files:
        raise ModelError(f"{source} has neither a tokenizer.json nor a vocab.txt.")
    try:
        settings = json.loads(files.get("tokenizer_config.json", "{}"))
        if lowercase is None:
            lowercase = settings.get("do_lower_case")
        if strip_accents is None:
            strip_accents = settings.get("strip_accents")
        if "tokenizer.json" not in files and is_byte_level:
            return _byte_level(files["vocab.json"], files["merges.txt"], settings)
        if "tokenizer.json" not in files:
            lines = files["vocab.txt"].rstrip("\n \t").split("\n")
            pieces = [line.rstrip(" \t") for line in lines]
            if not any(pieces):
                raise ValueError("its list of pieces is empty")
            return wordpiece(pieces, lowercase, strip_accents, settings)
        backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
        # Where the two files disagree, transformers follows tokenizer_config.json.
        if isinstance(backend.normalizer, normalizers.BertNormalizer):
            for switch, value in (("lowercase", lowercase), ("strip_accents", strip_accents)):
                if value is not None:
                    setattr(backend.normalizer, switch, value)
        return Parts(backend, settings)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{source}: the tokenizer is damaged: {first_line(error)}.") from None
