"""Reading a tokenizer from a folder's files, to give the ids that transformers gives."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import tokenizers
from tokenizers import models, normalizers

from jaxemb.errors import JaxembError, ModelError, first_line, warn
from jaxemb.text.tokenizers import added_tokens, steps, transformers_classes, vocab_files
from jaxemb.text.tokenizers.builders import SentencePieces, is_uncased
from jaxemb.text.tokenizers.special_tokens_map import (
    USUAL_NAMES,
    Parts,
    PostProcessor,
    Roles,
    add_bert_markers,
    choose_name,
)
from jaxemb.text.tokenizers.tokenizer_config import CONFIG, LEGACY_FILES, MODEL_CONFIG, Settings
from jaxemb.text.tokenizers.transformers_classes import Switches, TokenizerClass

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_FILES = (TOKENIZER_JSON, CONFIG, "vocab.txt", "vocab.json", "merges.txt")
"""What a folder of jaxemb's may hold."""
PUBLISHED_FILES = (*TOKENIZER_FILES, *LEGACY_FILES, MODEL_CONFIG)
"""The text files that bear on the tokenizer of a Hugging Face folder."""
_AS_IT_IS = f'set "tokenizer_class" to "PreTrainedTokenizerFast" in {CONFIG}'

OpenModel = Callable[[str], SentencePieces | None]
"""Gives the folder's sentencepiece model of some name, if there is one."""


def read_stored(files: Mapping[str, str], source: str) -> Parts:
    """What jaxemb wrote. Its tokenizer.json is what a model was trained with, so it stands."""
    if TOKENIZER_JSON not in files:
        return read_published(files, source)
    with _reading(source):
        return _from_whole(files[TOKENIZER_JSON], None, Settings(files), {}, source)


def read_published(
    files: Mapping[str, str],
    source: str,
    open_model: OpenModel = lambda _: None,
    lowercase: bool | None = None,
    strip_accents: bool | None = None,
) -> Parts:
    """From whichever `PUBLISHED_FILES` a folder has. The two switches overrule those of BERT."""
    with _reading(source):
        settings = Settings(files)
        settings.check(source)
        kind = _named_class(settings, TOKENIZER_JSON in files, source)
        switches = {key: value for key, value in settings.given.items() if value is not None}
        if TOKENIZER_JSON in files:
            parts = _from_whole(files[TOKENIZER_JSON], kind, settings, switches, source)
            if not settings.class_name and "model_type" not in settings.model:
                case, accents = switches.get("do_lower_case"), switches.get("strip_accents")
                _overrule(parts.backend, lowercase=case, strip_accents=accents)
        else:
            if "vocab.txt" in files and lowercase is None and "do_lower_case" not in switches:
                switches["do_lower_case"] = _guess_case(files["vocab.txt"], kind, source)
            parts = _from_pieces(files, open_model, kind, settings, switches, source)
        _overrule(parts.backend, lowercase=lowercase, strip_accents=strip_accents)
        return parts


def vocab_files_of(files: Mapping[str, str], source: str) -> tuple[str, ...]:
    """Given a folder's two configs, the files that have its pieces if tokenizer.json is absent."""
    with _reading(source):
        kind = _class_of(Settings(files))
    return kind.files if kind else ()


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (JaxembError, Warning):
        raise
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{source}: the tokenizer is damaged: {first_line(error)}.") from None


def _class_of(settings: Settings) -> TokenizerClass | None:
    if settings.class_name:
        return transformers_classes.BY_NAME.get(settings.class_name)
    return transformers_classes.BY_MODEL_TYPE.get(settings.model.get("model_type", ""))


def _named_class(settings: Settings, has_whole: bool, source: str) -> TokenizerClass | None:
    """The class that transformers would use, or None if the files must speak for themselves."""
    name = settings.class_name
    if has_whole and settings.model.get("model_type") in transformers_classes.ALWAYS_PLAIN:
        return None
    if name and name not in (*transformers_classes.BY_NAME, *transformers_classes.PLAIN):
        if name in transformers_classes.IN_PYTHON or not has_whole:
            raise ModelError(
                f"{source}: the tokenizer_class {name} is not supported. jaxemb supports"
                f" {', '.join(sorted(transformers_classes.BY_NAME))} and PreTrainedTokenizerFast."
            )
        warn(
            f"{source}: jaxemb does not know the tokenizer_class {name}, and follows"
            f" {TOKENIZER_JSON} alone. If that file describes it fully, {_AS_IT_IS}."
        )
    return _class_of(settings)


def _guess_case(vocab_txt: str, kind: TokenizerClass | None, source: str) -> bool:
    lowercase = is_uncased(vocab_files.lines_of(vocab_txt))
    if kind and kind.model is models.WordPiece and not lowercase:
        warn(
            f"{source}: vocab.txt has capital letters, so jaxemb keeps case, but transformers would"
            f' lower-case. To settle it, set "do_lower_case" in {CONFIG}.'
        )
    return lowercase


def _from_whole(
    text: str, kind: TokenizerClass | None, settings: Settings, switches: Switches, source: str
) -> Parts:
    backend = added_tokens.read_without_spares(text, kind, settings)
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None  # it is for training, and makes the pieces random
    if kind and not isinstance(backend.model, kind.model):
        kind = None  # transformers cannot read this, so the file is all that there is to go by
    # Beside a tokenizer.json, transformers takes no notice of these two.
    switches = {**switches, "add_bos_token": False, "add_eos_token": False}
    written = steps.trial_words(backend)
    parts = _complete(backend, kind, settings, switches, source)
    if steps.trial_words(backend) != written:
        warn(
            f"{source}: {TOKENIZER_JSON} normalizes or splits text otherwise than the tokenizer's"
            f" class and {CONFIG} imply. jaxemb follows those, as transformers does. To follow"
            f" {TOKENIZER_JSON}, {_AS_IT_IS}."
        )
    return parts


def _from_pieces(
    files: Mapping[str, str],
    open_model: OpenModel,
    kind: TokenizerClass | None,
    settings: Settings,
    switches: Switches,
    source: str,
) -> Parts:
    if kind and kind.model is models.Unigram and (model := open_model(kind.files[0])):
        backend = vocab_files.from_sentencepiece(model, kind, {**kind.roles, **settings.roles})
        return _complete(backend, kind, settings, switches, source, is_short_of_controls=True)
    if not kind or not files.keys() >= set(kind.files):
        if kind and settings.class_name:
            raise ModelError(
                f"{source} has neither a {TOKENIZER_JSON} nor the {' and '.join(kind.files)} of its"
                f" tokenizer_class, {settings.class_name}."
            )
        kind = _guess_class(files, source)
    if kind.model is models.BPE:
        return _complete(vocab_files.from_merges(files), kind, settings, switches, source)
    added = {token.content for _, token in settings.added_tokens}
    wanted = {**kind.roles, **settings.roles}
    backend = vocab_files.from_list(files["vocab.txt"], wanted, added)
    return _complete(backend, kind, settings, switches, source)


def _guess_class(files: Mapping[str, str], source: str) -> TokenizerClass:
    if files.keys() >= set(transformers_classes.GPT2.files):
        if "</w>\n" in files["merges.txt"]:
            return transformers_classes.GPT1
        return (
            transformers_classes.ROBERTA
            if '"<s>"' in files["vocab.json"]
            else transformers_classes.GPT2
        )
    if "vocab.txt" in files:
        return transformers_classes.BERT
    raise ModelError(f"{source} has neither a {TOKENIZER_JSON} nor a vocab.txt.")


def _complete(
    backend: tokenizers.Tokenizer,
    kind: TokenizerClass | None,
    settings: Settings,
    switches: Switches,
    source: str,
    is_short_of_controls: bool = False,
) -> Parts:
    """Give a tokenizer that has its pieces all the rest: added tokens, steps and markers."""
    wanted = _wanted_roles(backend, kind, settings)
    rows = settings.model.get("vocab_size", math.inf if is_short_of_controls else 0)
    added_tokens.add_listed(backend, kind, settings, source)
    added_tokens.add_special(backend, kind, settings, wanted, rows)
    roles = {role: name for role, name in wanted.items() if backend.token_to_id(name) is not None}
    if kind:
        kind.set_steps(backend, switches, wanted)
        kind.set_markers(backend, switches, wanted)
    elif not settings.model and "add_bos_token" not in settings.given:
        _ensure_markers(backend, roles)
    template = PostProcessor.of(backend)
    if len(template.before) > 1 or (len(template.after) > 1 and not template.summary_type):
        raise ModelError(
            f"{source}: the post_processor in {TOKENIZER_JSON} puts several pieces at one end of"
            " a text, which is supported only for XLNet's layout."
        )
    pair_types = "token_type_ids" in settings.given.get("model_input_names", ["token_type_ids"])
    if settings.model and not template.second_type:
        pair_types = False
    return Parts(backend, roles, bool(settings.given.get("split_special_tokens")), pair_types)


def _wanted_roles(
    backend: tokenizers.Tokenizer, kind: TokenizerClass | None, settings: Settings
) -> dict[str, str]:
    """A role that the folder leaves open goes to the class's piece, or to one of a usual name."""
    named = {**(kind.roles if kind else {}), **settings.roles}
    usual = [name for names in USUAL_NAMES.values() for name in names]
    known = {name for name in (*usual, *named.values()) if backend.token_to_id(name) is not None}
    known |= {token.content for _, token in settings.added_tokens}
    known -= {token.content for token in settings.special_tokens} - set(named.values())
    open_roles = (kind.roles if kind else USUAL_NAMES).keys() - settings.given.keys()
    guessed = {role: choose_name(role, named, known) for role in open_roles}
    return {role: name for role, name in guessed.items() if kind or name in known} | settings.roles


def _ensure_markers(backend: tokenizers.Tokenizer, roles: Roles) -> None:
    """A vocabulary with no model is used as BERT's is, if it has the pieces for that."""
    if roles.keys() >= {"cls_token", "sep_token"}:
        start, end = ([backend.token_to_id(roles[role])] for role in ("cls_token", "sep_token"))
        template = PostProcessor.of(backend)
        if (template.before, template.after) != (start, end):
            add_bert_markers(backend, roles)


def _overrule(backend: tokenizers.Tokenizer, **asked: bool | None) -> None:
    if isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer):
        for switch, value in asked.items():
            if value is not None:
                setattr(normalizer, switch, value)
        backend.normalizer = normalizer  # so that the added tokens are normalized anew
