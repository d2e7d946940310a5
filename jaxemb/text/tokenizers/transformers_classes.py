"""The tokenizer classes of transformers that jaxemb can follow.

A class takes only its pieces from a folder. It builds the steps around them from the switches in
tokenizer_config.json, whatever steps tokenizer.json holds.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from jaxemb.text.tokenizers import steps
from jaxemb.text.tokenizers.special_tokens_map import (
    PostProcessor,
    Roles,
    add_bert_markers,
    add_xlnet_markers,
    marker,
)

Switches = Mapping[str, Any]
"""As in tokenizer_config.json."""
Entries = list[tuple[str, float]]
"""The pieces of a unigram model, with their scores."""


@dataclasses.dataclass(frozen=True)
class TokenizerClass:
    model: type[models.Model]
    files: tuple[str, ...]
    """Where its pieces are in a folder that has no tokenizer.json."""
    roles: Roles
    """Its control pieces, where the folder names no others."""
    set_steps: Callable[[Tokenizer, Switches, Roles], None]
    set_markers: Callable[[Tokenizer, Switches, Roles], None]
    arrange: Callable[[Entries, Roles], Entries] = lambda entries, _: entries
    """From the pieces of a sentencepiece model, the same in the order of their ids."""
    placeholders: tuple[str, ...] = ()
    """Special tokens that transformers adds to the tokenizer, but that no model reads."""


def _bert_words(backend: Tokenizer, switches: Switches, _: Roles) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=switches.get("tokenize_chinese_chars", True),
        strip_accents=switches.get("strip_accents"),
        lowercase=switches.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()


def _wordpiece(backend: Tokenizer, switches: Switches, roles: Roles) -> None:
    _bert_words(backend, switches, roles)
    backend.model.unk_token = roles["unk_token"]
    backend.model.continuing_subword_prefix = "##"
    backend.model.max_input_chars_per_word = 100
    backend.decoder = decoders.WordPiece()


def _gpt1(backend: Tokenizer, _: Switches, roles: Roles) -> None:
    _bert_words(backend, {}, roles)
    backend.model.unk_token = roles["unk_token"]
    backend.model.end_of_word_suffix = "</w>"
    backend.decoder = decoders.BPEDecoder("</w>")


def _byte_level(backend: Tokenizer, switches: Switches, _: Roles) -> None:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(switches.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()


def _sentencepiece(backend: Tokenizer, switches: Switches, *first: normalizers.Normalizer) -> None:
    scheme = "always" if switches.get("add_prefix_space", True) else "never"
    backend.normalizer = normalizers.Sequence([*first, *steps.character_map(backend)])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _xlm_roberta(backend: Tokenizer, switches: Switches, _: Roles) -> None:
    _sentencepiece(backend, switches)


def _albert(backend: Tokenizer, switches: Switches, _: Roles) -> None:
    first: list[normalizers.Normalizer] = [normalizers.Replace(two, '"') for two in ("``", "''")]
    if not switches.get("keep_accents"):
        first += [normalizers.NFKD(), normalizers.StripAccents()]
    if switches.get("do_lower_case", True):
        first.append(normalizers.Lowercase())
    _sentencepiece(backend, switches, *first)


def _xlnet(backend: Tokenizer, switches: Switches, roles: Roles) -> None:
    """ALBERT's steps, but cased by default, and with no other switch."""
    _albert(backend, {"do_lower_case": switches.get("do_lower_case", False)}, roles)


def _deberta(backend: Tokenizer, switches: Switches, _: Roles) -> None:
    case = [normalizers.Lowercase()] if switches.get("do_lower_case") else []
    trim = normalizers.Strip(left=False, right=True)
    if mapping := steps.character_map(backend):
        rest = [*mapping, trim, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        rest = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), trim]
    backend.normalizer = normalizers.Sequence([*case, *rest])
    punctuation = [pre_tokenizers.Punctuation()] if switches.get("split_by_punct") else []
    scheme = "always" if switches.get("add_prefix_space", True) else "first"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*punctuation, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _bert_markers(backend: Tokenizer, _: Switches, roles: Roles) -> None:
    add_bert_markers(backend, roles)


def _xlnet_markers(backend: Tokenizer, _: Switches, roles: Roles) -> None:
    add_xlnet_markers(backend, roles)


def _roberta_markers(backend: Tokenizer, switches: Switches, roles: Roles) -> None:
    end, start = (marker(backend, roles[role]) for role in ("sep_token", "cls_token"))
    backend.post_processor = processors.RobertaProcessing(
        end, start, add_prefix_space=switches.get("add_prefix_space", False)
    )


def _xlm_roberta_markers(backend: Tokenizer, _: Switches, roles: Roles) -> None:
    start, end = (marker(backend, roles[role])[1] for role in ("bos_token", "eos_token"))
    PostProcessor([start], [end, end], [end], 0).apply(backend)


def _optional_markers(backend: Tokenizer, switches: Switches, roles: Roles) -> None:
    before, after = (
        [marker(backend, roles[role])[1]] if switches.get(f"add_{role}") and role in roles else []
        for role in ("bos_token", "eos_token")
    )
    if before or after:
        PostProcessor(before, after + before, after, 1).apply(backend)


def _xlm_roberta_order(entries: Entries, roles: Roles) -> Entries:
    first = [(roles[role], 0.0) for role in ("bos_token", "pad_token", "eos_token", "unk_token")]
    return [*first, *entries[3:], (roles["mask_token"], 0.0)]


def _camembert_order(entries: Entries, roles: Roles) -> Entries:
    names = "<s>NOTUSED", roles["pad_token"], "</s>NOTUSED", roles["unk_token"]
    first = [*((name, 0.0) for name in names), ("<unk>NOTUSED", -100.0)]
    return [*first, *entries[1:], (roles["mask_token"], 0.0)]


def _roles(pad: str, unknown: str, start: str, end: str, mask: str) -> dict[str, str]:
    ends = {"cls_token": start, "bos_token": start, "sep_token": end, "eos_token": end}
    return {"pad_token": pad, "unk_token": unknown, "mask_token": mask, **ends}


_BRACKETS = _roles("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_ANGLES = _roles("<pad>", "<unk>", "<s>", "</s>", "<mask>")
_MERGES = ("vocab.json", "merges.txt")

BERT = TokenizerClass(
    models.WordPiece,
    ("vocab.txt",),
    {role: name for role, name in _BRACKETS.items() if role not in ("bos_token", "eos_token")},
    _wordpiece,
    _bert_markers,
)
MPNET = dataclasses.replace(
    BERT, roles=_ANGLES | {"unk_token": "[UNK]"}, set_markers=_roberta_markers
)
ROBERTA = TokenizerClass(models.BPE, _MERGES, _ANGLES, _byte_level, _roberta_markers)
GPT1 = TokenizerClass(models.BPE, _MERGES, {"unk_token": "<unk>"}, _gpt1, _optional_markers)
GPT2 = dataclasses.replace(
    GPT1,
    roles=dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
    set_steps=_byte_level,
)
ALBERT = TokenizerClass(
    models.Unigram,
    ("spiece.model",),
    _BRACKETS | {"pad_token": "<pad>", "unk_token": "<unk>"},
    _albert,
    _bert_markers,
)
XLNET = TokenizerClass(
    models.Unigram,
    ("spiece.model",),
    _ANGLES | {"cls_token": "<cls>", "sep_token": "<sep>"},
    _xlnet,
    _xlnet_markers,
)
DEBERTA = TokenizerClass(models.Unigram, ("spm.model",), _BRACKETS, _deberta, _bert_markers)
XLM_ROBERTA = TokenizerClass(
    models.Unigram,
    ("sentencepiece.bpe.model",),
    _ANGLES,
    _xlm_roberta,
    _xlm_roberta_markers,
    _xlm_roberta_order,
)
CAMEMBERT = dataclasses.replace(
    XLM_ROBERTA, arrange=_camembert_order, placeholders=("<unk>NOTUSED",)
)

BY_NAME = {
    **{
        f"{name}Tokenizer": BERT
        for name in ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")
    },
    "AlbertTokenizer": ALBERT,
    "CamembertTokenizer": CAMEMBERT,
    "DebertaV2Tokenizer": DEBERTA,
    "GPT2Tokenizer": GPT2,
    "MPNetTokenizer": MPNET,
    "OpenAIGPTTokenizer": GPT1,
    "RobertaTokenizer": ROBERTA,
    "XLMRobertaTokenizer": XLM_ROBERTA,
    "XLNetTokenizer": XLNET,
}
BY_MODEL_TYPE = {
    **dict.fromkeys(("bert", "distilbert", "electra"), BERT),
    "albert": ALBERT,
    "camembert": CAMEMBERT,
    "deberta-v2": DEBERTA,
    "gpt2": GPT2,
    "mpnet": MPNET,
    "openai-gpt": GPT1,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "xlnet": XLNET,
}
"""The class of a folder that names none."""
PLAIN = ("PreTrainedTokenizer", "TokenizersBackend")
"""The names that mean: take tokenizer.json as it is."""
ALWAYS_PLAIN = ("modernbert",)
"""The model types for which transformers does so whatever class is named."""
IN_PYTHON = frozenset(
    f"{name}Tokenizer"
    for name in (
        *("Bartpho", "BertGeneration", "BertJapanese", "Bertweet", "Cpm", "Esm"),
        *("Flaubert", "GPTSw3", "Phobert", "RoCBert", "RoFormer", "XLM"),
    )
)
"""Classes with steps written in Python, which no tokenizer.json can describe."""
