"""Reading a tokenizer from a folder's files, to give the ids that transformers gives."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping

from tokenizers import AddedToken, Tokenizer, models, normalizers

from jaxemb.errors import JaxembError, ModelError, first_line, warn
from jaxemb.text.tokenizers import transformers_classes
from jaxemb.text.tokenizers.builders import SentencePieces, is_uncased, numbered
from jaxemb.text.tokenizers.pipeline import is_byte_level, tokenize_sample
from jaxemb.text.tokenizers.post_processor import PostProcessor, set_bert_processor
from jaxemb.text.tokenizers.special_tokens_map import (
    USUAL_NAMES,
    SpecialTokensMap,
    TokenizerSpec,
    choose_name,
    complete_vocabulary,
)
from jaxemb.text.tokenizers.tokenizer_config import CONFIG, LEGACY_FILES, TokenizerConfig
from jaxemb.text.tokenizers.transformers_classes import TokenizerClass

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_FILES = (TOKENIZER_JSON, CONFIG, "vocab.txt", "vocab.json", "merges.txt")
"""What a folder of jaxemb's may hold."""
PUBLISHED_FILES = (*TOKENIZER_FILES, *LEGACY_FILES, "config.json")
"""The text files that bear on the tokenizer of a Hugging Face folder."""
_AS_IT_IS = f'set "tokenizer_class" to "PreTrainedTokenizerFast" in {CONFIG}'

OpenModel = Callable[[str], SentencePieces | None]
"""Gives the folder's sentencepiece model of some name, if there is one."""


def read_stored(files: Mapping[str, str], source: str) -> TokenizerSpec:
    """From what jaxemb wrote. A model was trained with that tokenizer.json, so it is unaltered."""
    if TOKENIZER_JSON not in files:
        return read_published(files, source)
    with _reading(source):
        return _from_tokenizer_json(TokenizerConfig(files, source))


def read_published(
    files: Mapping[str, str],
    source: str,
    open_model: OpenModel = lambda _: None,
    lowercase: bool | None = None,
    strip_accents: bool | None = None,
) -> TokenizerSpec:
    """From whichever `PUBLISHED_FILES` a folder has. The last two override BERT's normalizer."""
    with _reading(source):
        config = TokenizerConfig(files, source)
        config.check_supported()
        config.hf_class = _supported_class(config)
        options = config.options
        if TOKENIZER_JSON in files:
            spec = _from_tokenizer_json(config)
            if not config.class_name and "model_type" not in config.model:
                _override(spec.backend, options.get("do_lower_case"), options.get("strip_accents"))
        else:
            if "vocab.txt" in files and lowercase is None and "do_lower_case" not in options:
                config.given["do_lower_case"] = _guess_case(config)
            spec = _from_vocab_files(config, open_model)
        _override(spec.backend, lowercase, strip_accents)
        return spec


def vocab_files_of(files: Mapping[str, str], source: str) -> tuple[str, ...]:
    """From a folder's two configs, the files of its vocabulary if it has no tokenizer.json."""
    with _reading(source):
        hf_class = _class_of(TokenizerConfig(files, source))
    return hf_class.files if hf_class else ()


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (JaxembError, Warning):
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"{source}: the tokenizer is damaged: {first_line(error)}.") from None


def _class_of(config: TokenizerConfig) -> TokenizerClass | None:
    model_type = config.model.get("model_type", "")
    if config.class_name and model_type not in transformers_classes.ALWAYS_OWN:
        return transformers_classes.BY_NAME.get(config.class_name)
    _, hf_class = transformers_classes.BY_MODEL_TYPE.get(model_type, (None, None))
    return hf_class


def _supported_class(config: TokenizerConfig) -> TokenizerClass | None:
    """The class that transformers would use, or None if there are only the files to go by."""
    name = config.class_name
    has_json = TOKENIZER_JSON in config.files
    if has_json and config.model.get("model_type") in transformers_classes.ALWAYS_PLAIN:
        return None
    if name and name not in (*transformers_classes.BY_NAME, *transformers_classes.PLAIN):
        if name in transformers_classes.IN_PYTHON or not has_json:
            raise ModelError(
                f"{config.source}: the tokenizer_class {name} is not supported. jaxemb supports"
                f" {', '.join(sorted(transformers_classes.BY_NAME))} and PreTrainedTokenizerFast."
            )
        warn(
            f"{config.source}: jaxemb does not know the tokenizer_class {name}, and follows"
            f" {TOKENIZER_JSON} alone. If that file describes it fully, {_AS_IT_IS}."
        )
    return _class_of(config)


def _guess_case(config: TokenizerConfig) -> bool:
    lowercase = is_uncased(_lines_of(config.files["vocab.txt"]))
    if config.hf_class and config.hf_class.model is models.WordPiece and not lowercase:
        warn(
            f"{config.source}: vocab.txt has capital letters, so jaxemb keeps case, but"
            f' transformers would lower-case. To settle it, set "do_lower_case" in {CONFIG}.'
        )
    return lowercase


def _from_tokenizer_json(config: TokenizerConfig) -> TokenizerSpec:
    backend = config.read_without_unused(config.files[TOKENIZER_JSON])
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None  # It is for training, and makes the pieces random.
    if config.hf_class and not isinstance(backend.model, config.hf_class.model):
        config.hf_class = None  # transformers cannot read this, so only the file is left to go by.
    if config.hf_class is transformers_classes.LLAMA and is_byte_level(backend):
        config.hf_class = None  # transformers also sees that the folder names the wrong class.
    as_written = tokenize_sample(backend)
    # Beside a tokenizer.json, transformers ignores these two options.
    spec = _complete(backend, config, add_bos_token=False, add_eos_token=False)
    if tokenize_sample(backend) != as_written:
        warn(
            f"{config.source}: {TOKENIZER_JSON} normalizes or splits text otherwise than the"
            f" tokenizer's class and {CONFIG} imply. jaxemb follows those, as transformers does."
            f" To follow {TOKENIZER_JSON}, {_AS_IT_IS}."
        )
    return spec


def _from_vocab_files(config: TokenizerConfig, open_model: OpenModel) -> TokenizerSpec:
    files = config.files
    hf_class = config.hf_class
    if hf_class and not hf_class.files:
        raise ModelError(
            f"{config.source} has no {TOKENIZER_JSON}, which jaxemb needs for a"
            f" {config.class_name}. Open and save the tokenizer with transformers to get one."
        )
    model = open_model(hf_class.files[0]) if hf_class and hf_class.model is models.Unigram else None
    if not hf_class or not (model or files.keys() >= set(hf_class.files)):
        if hf_class and config.class_name:
            raise ModelError(
                f"{config.source} has neither a {TOKENIZER_JSON} nor the"
                f" {' and '.join(hf_class.files)} of its tokenizer_class, {config.class_name}."
            )
        hf_class = config.hf_class = _guess_class(files, config.source)
    special = {**hf_class.special_tokens_map, **config.special_tokens_map}
    if model:
        backend = _read_sentencepiece(model, hf_class, special)
    elif hf_class.model is models.BPE:
        backend = _read_merges(files)
    else:
        backend = _read_vocab_txt(config, special)
    # A sentencepiece model often lacks special tokens that the model has rows for.
    return _complete(backend, config, default_rows=math.inf if model else 0)


def _lines_of(vocab_txt: str) -> list[str]:
    pieces = [line.rstrip(" \t") for line in vocab_txt.rstrip("\n \t").split("\n")]
    if not any(pieces):
        raise ValueError("its list of pieces is empty")
    return pieces


def _read_vocab_txt(config: TokenizerConfig, special: SpecialTokensMap) -> Tokenizer:
    """Special tokens that the list lacks go at its end, unless the config adds them later."""
    listed = _lines_of(config.files["vocab.txt"])
    pieces, _ = complete_vocabulary(listed, special)
    added = {token.content for token in config.added_tokens.values()}
    missing = [piece for piece in pieces[len(listed) :] if piece not in added]
    return Tokenizer(models.WordPiece(numbered([*listed, *missing])))


def _read_merges(files: Mapping[str, str]) -> Tokenizer:
    lines = files["merges.txt"].split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    merges = [(left, right) for left, right in pairs]
    return Tokenizer(models.BPE(json.loads(files["vocab.json"]), merges))


def _read_sentencepiece(
    model: SentencePieces, hf_class: TokenizerClass, special: SpecialTokensMap
) -> Tokenizer:
    """As in transformers, it is read as a unigram model, even if it was trained with merges."""
    entries = hf_class.reorder(list(zip(model.pieces, model.scores, strict=True)), special)
    pieces = [piece for piece, _ in entries]
    unk_id = pieces.index(special["unk_token"]) if special["unk_token"] in pieces else model.unk_id
    backend = Tokenizer(models.Unigram(entries, unk_id, byte_fallback=False))
    if model.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(model.precompiled_charsmap)
    names = [name for name in model.control_symbols if name in pieces]
    backend.add_tokens([AddedToken(name, special=True, normalized=False) for name in names])
    return backend


def _guess_class(files: Mapping[str, str], source: str) -> TokenizerClass:
    if "vocab.json" in files and "merges.txt" in files:
        if "</w>\n" in files["merges.txt"]:
            return transformers_classes.GPT1
        is_roberta = '"<s>"' in files["vocab.json"]
        return transformers_classes.ROBERTA if is_roberta else transformers_classes.GPT2
    if "vocab.txt" in files:
        return transformers_classes.BERT
    raise ModelError(f"{source} has neither a {TOKENIZER_JSON} nor a vocab.txt.")


def _complete(
    backend: Tokenizer, config: TokenizerConfig, default_rows: float = 0, **overrides: bool
) -> TokenizerSpec:
    """Gives a tokenizer that has its vocabulary the added tokens, pipeline and post-processor."""
    wanted = _wanted_special_tokens(backend, config)
    config.add_tokens_with_ids(backend)
    config.add_tokens_without_ids(backend, wanted, config.model.get("vocab_size", default_rows))
    special = {key: name for key, name in wanted.items() if backend.token_to_id(name) is not None}

    if config.hf_class:
        options = config.options | overrides | wanted
        config.hf_class.set_pipeline(backend, options)
        config.hf_class.set_post_processor(backend, options)
    elif not config.model and "add_bos_token" not in config.given:
        # A vocabulary with no model is used as BERT's is, if it has the tokens for that.
        has_tokens = "cls_token" in special and "sep_token" in special
        if has_tokens and not PostProcessor.of(backend).wraps_in_cls_and_sep(backend, special):
            set_bert_processor(backend, special)

    processor = PostProcessor.of(backend)
    if len(processor.before) > 1 or (len(processor.after) > 1 and not processor.cls_type):
        raise ModelError(
            f"{config.source}: the post_processor in {TOKENIZER_JSON} puts several special tokens"
            " at one end of a text, which is supported only for XLNet's layout."
        )
    pair_types = "token_type_ids" in config.given.get("model_input_names", ["token_type_ids"])
    if config.model and not processor.second_type:
        pair_types = False
    split_special_tokens = bool(config.given.get("split_special_tokens"))
    return TokenizerSpec(backend, special, split_special_tokens, pair_types)


def _wanted_special_tokens(backend: Tokenizer, config: TokenizerConfig) -> dict[str, str]:
    """A key that the folder leaves open gets the class's token, or one that has a usual name."""
    defaults = config.hf_class.special_tokens_map if config.hf_class else {}
    named = {**defaults, **config.special_tokens_map}
    candidates = set(named.values()).union(*USUAL_NAMES.values())
    known = {name for name in candidates if backend.token_to_id(name) is not None}
    known |= {token.content for token in config.added_tokens.values()}
    known -= {token.content for token in config.extra_special_tokens} - set(named.values())
    open_keys = (defaults or USUAL_NAMES).keys() - config.given.keys()
    guessed = {key: choose_name(key, named, known) for key in open_keys}
    usable = {key: name for key, name in guessed.items() if config.hf_class or name in known}
    return usable | config.special_tokens_map


def _override(backend: Tokenizer, lowercase: bool | None, strip_accents: bool | None) -> None:
    normalizer = backend.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        if lowercase is not None:
            normalizer.lowercase = lowercase
        if strip_accents is not None:
            normalizer.strip_accents = strip_accents
        backend.normalizer = normalizer  # This normalizes the added tokens anew.
