"""The tokenizer classes of transformers that jaxemb can follow.

A class takes only the vocabulary from a folder. It builds the rest of the pipeline from the options
in tokenizer_config.json, whatever pipeline tokenizer.json holds.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from jaxemb.text.tokenizers.pipeline import precompiled_normalizer
from jaxemb.text.tokenizers.post_processor import (
    PostProcessor,
    sep_and_cls,
    set_bert_processor,
    set_xlnet_processor,
    token_id,
)
from jaxemb.text.tokenizers.special_tokens_map import BERT_SPECIAL_TOKENS, SpecialTokensMap

Options = Mapping[str, Any]
"""The arguments of the class in transformers, such as "do_lower_case" and "unk_token"."""
Entries = list[tuple[str, float]]
"""The pieces of a unigram model, with their scores."""
# Qwen's vocabulary was learned over the words that this pattern finds.
_QWEN2_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclasses.dataclass(frozen=True)
class TokenizerClass:
    model: type[models.Model]
    files: tuple[str, ...]
    """Where its vocabulary is in a folder that has no tokenizer.json, if jaxemb reads that."""
    special_tokens_map: SpecialTokensMap
    """Its defaults, for a folder that names no others."""
    set_pipeline: Callable[[Tokenizer, Options], None]
    set_post_processor: Callable[[Tokenizer, Options], None]
    reorder: Callable[[Entries, SpecialTokensMap], Entries] = lambda entries, _: entries
    """Puts the pieces of a sentencepiece model in the order of their ids."""
    placeholders: tuple[str, ...] = ()
    """Special tokens that transformers adds to the tokenizer, but that no model reads."""


def _bert_words(backend: Tokenizer, options: Options) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()


def _wordpiece(backend: Tokenizer, options: Options) -> None:
    _bert_words(backend, options)
    backend.model.unk_token = options["unk_token"]
    backend.model.continuing_subword_prefix = "##"
    backend.model.max_input_chars_per_word = 100
    backend.decoder = decoders.WordPiece()


def _gpt1(backend: Tokenizer, options: Options) -> None:
    _bert_words(backend, {})
    backend.model.unk_token = options["unk_token"]
    backend.model.end_of_word_suffix = "</w>"
    backend.decoder = decoders.BPEDecoder("</w>")


def _byte_level(backend: Tokenizer, options: Options) -> None:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(options.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()


def _qwen2(backend: Tokenizer, options: Options) -> None:
    words = pre_tokenizers.Split(Regex(_QWEN2_WORD), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(options.get("add_prefix_space", False), use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    backend.decoder = decoders.ByteLevel()


def _llama(backend: Tokenizer, options: Options) -> None:
    scheme = "always" if options.get("legacy") else "first"
    if not options.get("add_prefix_space", True):
        scheme = "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.model.fuse_unk = backend.model.byte_fallback = True


def _sentencepiece(backend: Tokenizer, options: Options, *first: normalizers.Normalizer) -> None:
    scheme = "always" if options.get("add_prefix_space", True) else "never"
    backend.normalizer = normalizers.Sequence([*first, *precompiled_normalizer(backend)])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _albert(backend: Tokenizer, options: Options) -> None:
    first: list[normalizers.Normalizer] = [normalizers.Replace(two, '"') for two in ("``", "''")]
    if not options.get("keep_accents"):
        first += [normalizers.NFKD(), normalizers.StripAccents()]
    if options.get("do_lower_case", True):
        first.append(normalizers.Lowercase())
    _sentencepiece(backend, options, *first)


def _xlnet(backend: Tokenizer, options: Options) -> None:
    """ALBERT's pipeline, but cased by default, and with no other option."""
    _albert(backend, {"do_lower_case": options.get("do_lower_case", False)})


def _deberta(backend: Tokenizer, options: Options) -> None:
    case = [normalizers.Lowercase()] if options.get("do_lower_case") else []
    trim = normalizers.Strip(left=False, right=True)
    if precompiled := precompiled_normalizer(backend):
        rest = [*precompiled, trim, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        rest = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), trim]
    backend.normalizer = normalizers.Sequence([*case, *rest])
    punctuation = [pre_tokenizers.Punctuation()] if options.get("split_by_punct") else []
    scheme = "always" if options.get("add_prefix_space", True) else "first"
    metaspace = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*punctuation, metaspace])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _roberta_processor(backend: Tokenizer, options: Options) -> None:
    sep, cls = sep_and_cls(backend, options)
    adds_space = options.get("add_prefix_space", False)
    backend.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=adds_space)


def _xlm_roberta_processor(backend: Tokenizer, options: Options) -> None:
    bos = token_id(backend, options["bos_token"])
    eos = token_id(backend, options["eos_token"])
    PostProcessor([bos], [eos, eos], [eos], second_type=0).set_on(backend)


def _gpt_processor(backend: Tokenizer, options: Options) -> None:
    has_bos = options.get("add_bos_token") and "bos_token" in options
    has_eos = options.get("add_eos_token") and "eos_token" in options
    before = [token_id(backend, options["bos_token"])] if has_bos else []
    after = [token_id(backend, options["eos_token"])] if has_eos else []
    if before or after:
        PostProcessor(before, after + before, after, second_type=1).set_on(backend)


def _xlm_roberta_order(entries: Entries, special: SpecialTokensMap) -> Entries:
    first = [(special[key], 0.0) for key in ("bos_token", "pad_token", "eos_token", "unk_token")]
    return [*first, *entries[3:], (special["mask_token"], 0.0)]


def _camembert_order(entries: Entries, special: SpecialTokensMap) -> Entries:
    names = "<s>NOTUSED", special["pad_token"], "</s>NOTUSED", special["unk_token"]
    first = [(name, 0.0) for name in names]
    return [*first, ("<unk>NOTUSED", -100.0), *entries[1:], (special["mask_token"], 0.0)]


def _token_map(pad: str, unk: str, cls: str, sep: str, mask: str) -> dict[str, str]:
    ends = {"cls_token": cls, "bos_token": cls, "sep_token": sep, "eos_token": sep}
    return {"pad_token": pad, "unk_token": unk, "mask_token": mask, **ends}


_BRACKETS = _token_map(*BERT_SPECIAL_TOKENS)
_ANGLES = _token_map("<pad>", "<unk>", "<s>", "</s>", "<mask>")
_MERGES = ("vocab.json", "merges.txt")

BERT = TokenizerClass(
    models.WordPiece,
    ("vocab.txt",),
    {key: name for key, name in _BRACKETS.items() if key not in ("bos_token", "eos_token")},
    _wordpiece,
    set_bert_processor,
)
MPNET = dataclasses.replace(
    BERT, special_tokens_map=_ANGLES | {"unk_token": "[UNK]"}, set_post_processor=_roberta_processor
)
ROBERTA = TokenizerClass(models.BPE, _MERGES, _ANGLES, _byte_level, _roberta_processor)
GPT1 = TokenizerClass(models.BPE, _MERGES, {"unk_token": "<unk>"}, _gpt1, _gpt_processor)
GPT2 = dataclasses.replace(
    GPT1,
    special_tokens_map=dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
    set_pipeline=_byte_level,
)
QWEN2 = dataclasses.replace(
    GPT1,
    special_tokens_map=dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>"),
    set_pipeline=_qwen2,
)
LLAMA = TokenizerClass(
    models.BPE,
    (),
    {key: _ANGLES[key] for key in ("unk_token", "bos_token", "eos_token")},
    _llama,
    _gpt_processor,
)
ALBERT = TokenizerClass(
    models.Unigram,
    ("spiece.model",),
    _BRACKETS | {"pad_token": "<pad>", "unk_token": "<unk>"},
    _albert,
    set_bert_processor,
)
XLNET = TokenizerClass(
    models.Unigram,
    ("spiece.model",),
    _ANGLES | {"cls_token": "<cls>", "sep_token": "<sep>"},
    _xlnet,
    set_xlnet_processor,
)
DEBERTA = TokenizerClass(models.Unigram, ("spm.model",), _BRACKETS, _deberta, set_bert_processor)
XLM_ROBERTA = TokenizerClass(
    models.Unigram,
    ("sentencepiece.bpe.model",),
    _ANGLES,
    _sentencepiece,
    _xlm_roberta_processor,
    _xlm_roberta_order,
)
CAMEMBERT = dataclasses.replace(
    XLM_ROBERTA, reorder=_camembert_order, placeholders=("<unk>NOTUSED",)
)

BY_MODEL_TYPE = {
    "albert": ("Albert", ALBERT),
    "bert": ("Bert", BERT),
    "camembert": ("Camembert", CAMEMBERT),
    "deberta-v2": ("DebertaV2", DEBERTA),
    "distilbert": ("DistilBert", BERT),
    "electra": ("Electra", BERT),
    "gpt2": ("GPT2", GPT2),
    "mpnet": ("MPNet", MPNET),
    "nomic_bert": ("Bert", BERT),
    "openai-gpt": ("OpenAIGPT", GPT1),
    "qwen2": ("Qwen2", QWEN2),
    "qwen3": ("Qwen2", QWEN2),
    "roberta": ("Roberta", ROBERTA),
    "xlm-roberta": ("XLMRoberta", XLM_ROBERTA),
    "xlnet": ("XLNet", XLNET),
}
"""The class of a folder that names none, after its name in transformers."""
BY_NAME = {f"{name}Tokenizer": hf_class for name, hf_class in BY_MODEL_TYPE.values()}
BY_NAME |= {f"{name}Tokenizer": BERT for name in ("ConvBert", "MobileBert", "SqueezeBert")}
BY_NAME["LlamaTokenizer"] = LLAMA
PLAIN = ("PreTrainedTokenizer", "TokenizersBackend")
"""The names that mean: take tokenizer.json as it is."""
ALWAYS_PLAIN = ("mistral", "modernbert")
"""The model types for which transformers does so whatever class is named."""
ALWAYS_OWN = ("qwen2",)
"""The model types for which it takes their own class, whatever is named."""
IN_PYTHON = frozenset(
    f"{name}Tokenizer"
    for name in (
        *("Bartpho", "BertGeneration", "BertJapanese", "Bertweet", "Cpm", "Esm"),
        *("Flaubert", "GPTSw3", "Phobert", "RoCBert", "RoFormer", "XLM"),
    )
)
"""Classes whose pipelines are written in Python, which no tokenizer.json can describe."""
