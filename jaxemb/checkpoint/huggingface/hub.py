"""Fetching just the files that a model needs from the Hugging Face hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from jaxemb.checkpoint.huggingface.tensors import WEIGHT_FILES, shard_names
from jaxemb.errors import ModelError, first_line, suggestion, warn
from jaxemb.formats.decoding import read_text

CONFIG = "config.json"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")
_FILE_SUFFIXES = (".zip", ".txt", ".json", ".hdf5", ".safetensors", ".model")


def fetch_config(name: str | os.PathLike[str]) -> Path:
    """Just config.json, by which a model can be refused before gigabytes are downloaded."""
    return _open(name).first_of(CONFIG)


def fetch(name: str | os.PathLike[str], weights: bool) -> Path:
    """The cached folder of `owner/name` or `owner/name@revision`.

    What is in the cache is used without asking the hub, so a later start is quick, works
    offline, and gives the same vectors.
    """
    repository = _open(name)
    if weights:
        repository.first_of(CONFIG)  # The other files then come from its commit.
    tokenizer = _fetch_tokenizer(repository, str(name))
    if weights:
        for shard in shard_names(repository.first_of(*WEIGHT_FILES)):
            repository.first_of(shard)
    return tokenizer.parent


def _open(name: str | os.PathLike[str]) -> "_Repository":
    path = Path(name)
    is_name = (
        isinstance(name, str) and _HUB_NAME.fullmatch(name) and path.suffix not in _FILE_SUFFIXES
    )
    if not is_name:
        raise ModelError(f"No such file or folder: {name}.{_suggest_path(path)}")
    return _Repository(str(name))


def _fetch_tokenizer(repository: "_Repository", name: str) -> Path:
    """tokenizer.json comes last, so once the cache has it, the hub need not be asked again."""
    from jaxemb.text.tokenizers import loading, tokenizer_config

    is_cached = bool(repository.get(loading.TOKENIZER_JSON, cached_only=True))
    files = {}
    failure = None
    for file in (tokenizer_config.CONFIG, CONFIG, *tokenizer_config.LEGACY_FILES):
        is_settled = is_cached and file != tokenizer_config.CONFIG
        try:
            if found := repository.get(file, cached_only=is_settled or bool(failure)):
                files[file] = read_text(found)
        except ModelError as error:
            failure = error
    own_vocabulary = loading.vocab_files_of(files, name)[:1]
    choices = (loading.TOKENIZER_JSON, *own_vocabulary, "vocab.txt", "vocab.json")
    if failure and not any(repository.get(file, cached_only=True) for file in choices):
        raise failure
    if failure:
        warn(f"The hub cannot be reached, so the tokenizer of '{name}' has only its cached files.")
    tokenizer = repository.first_of(*dict.fromkeys(choices))
    if tokenizer.name == "vocab.json":
        repository.first_of("merges.txt")
    return tokenizer


def file_getter(name: str, fetched: Path) -> Callable[[str], Path | None]:
    """Gets other files from the commit that `fetch` took, or None for those that it lacks."""
    return _Repository(f"{name.partition('@')[0]}@{fetched.name}").get


def _suggest_path(path: Path) -> str:
    return suggestion(str(path), map(str, path.parent.iterdir()) if path.parent.is_dir() else [])


class _Repository:
    def __init__(self, name: str):
        self._name = name
        self._id, _, revision = name.partition("@")
        self._revision = revision or None

    def first_of(self, *files: str) -> Path:
        failures: list[ModelError] = []
        for file in files:
            try:
                if found := self.get(file, cached_only=bool(failures)):
                    return found
            except ModelError as failure:  # offline, a later choice may yet be in the cache
                failures.append(failure)
        if failures:
            raise failures[0]
        raise ModelError(
            f"'{self._name}' is neither a folder here nor a model on the Hugging Face hub that"
            f" has {' or '.join(files)}.{_suggest_path(Path(self._name))}"
        )

    def get(self, file: str, cached_only: bool = False) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            cached = huggingface_hub.try_to_load_from_cache(self._id, file, revision=self._revision)
            if cached is None and not cached_only:
                cached = huggingface_hub.hf_hub_download(self._id, file, revision=self._revision)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise ModelError(
                f"'{self._name}' is a gated model. Accept its terms at"
                f" https://huggingface.co/{self._id}, and log in with `hf auth login`, or set"
                " HF_TOKEN, as the user who accepted them."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ModelError(
                f"'{self._name}' is neither a folder here nor a model on the Hugging Face hub."
                f"{_suggest_path(Path(self._name))} For a private model, log in with"
                " `hf auth login`."
            ) from None
        except Exception as error:  # network failures come from several libraries
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None  # from a mirror, which does not say what it lacks
            raise ModelError(
                f"'{self._name}' is not a folder here, and its {file} is not in the cache and could"
                f" not be downloaded. Check the name and the network. ({first_line(error)})"
            ) from None
        if not isinstance(cached, str):  # the cache knows that there is no such file
            return None
        self._revision = Path(cached).parents[file.count("/")].name  # all files from one commit
        return Path(cached)
