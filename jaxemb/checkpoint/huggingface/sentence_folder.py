"""The files that sentence-transformers adds to a folder. Saved models and runs have them too.

modules.json                        the modules, in order, each with a subfolder
sentence_bert_config.json           the length at which a text is cut, and lower-casing
config_sentence_transformers.json   prompts, and the size to which a vector is cut
1_Pooling/, 2_Dense/ ...            a module's config.json, and any weights
"""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numpy as np
import safetensors.numpy
from etils import epath
from pydantic import AliasChoices, Field, PositiveInt

from jaxemb.checkpoint.huggingface.tensors import WEIGHTS, open_tensors
from jaxemb.checkpoint.sentence_modules import (
    ACTIVATIONS,
    Dense,
    Mode,
    Normalize,
    SentenceModules,
    Unsupported,
    find_or_reason,
)
from jaxemb.checkpoint.stored import StoredModel, check_tensors
from jaxemb.config import Config
from jaxemb.errors import JaxembError, ModelError, check_choice, warn
from jaxemb.formats.decoding import read_json, read_text
from jaxemb.models.model_config import Traits
from jaxemb.storage.paths import Name, is_remote, locate, on_this_machine
from jaxemb.storage.writing import staged, write_files
from jaxemb.text.tokenizers import Tokenizer

Find = Callable[[str], epath.Path | Path | None]
"""From a file's name within the model's folder to its path, if there is such a file."""
C = TypeVar("C", bound=Config)

_MODULES = "modules.json"
_MODEL = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
SENTENCE_FILES = (_MODULES, _MODEL, _TRANSFORMER_FILES[0])
"""Those that `write_modules` puts at the top of a folder."""
# Each mode's name in `pooling_mode`, and its older flag. Flags are concatenated in this order.
_MODES: dict[Mode, tuple[str, str]] = {
    "first": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "sqrt_length": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}


# What each file may say. Any other key or value could change the vectors, and is refused by name.


class _Entry(Config):
    idx: int = 0
    name: str = ""
    path: str = Field(pattern=r"^(\w[\w.-]*)?$")
    type: str
    kwargs: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """The library has moved its classes about, so just their names count."""
        is_the_librarys = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_the_librarys else f"custom {self.type}"


class _ModelSettings(Config):
    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] = Field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    similarity_fn_name: str | None = None
    version: object = Field(None, alias="__version__")
    requirements: object = None


class _TextInput(Config):
    method: Literal["forward"] = "forward"
    method_output_name: Literal["last_hidden_state"] = "last_hidden_state"


class _TransformerSettings(Config):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[Literal["text"], _TextInput] = Field(default_factory=dict)
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    unpad_inputs: bool | None = None


class _PoolingSettings(Config):
    embedding_dimension: int = Field(
        validation_alias=AliasChoices("embedding_dimension", "word_embedding_dimension")
    )
    pooling_mode: str | list[str] | None = None
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False
    include_prompt: bool = True


class _StepSettings(Config):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _DenseSettings(_StepSettings):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def read_modules(find: Find, traits: Traits, source: str) -> SentenceModules | Unsupported | None:
    listing = find(_MODULES)
    if not listing:
        return None
    try:
        return _Reader(find, source).modules(read_text(listing), traits)
    except JaxembError as error:
        return Unsupported(str(error))


def _tokenizer_config(find: Find) -> dict[str, Any]:
    path = find("tokenizer_config.json")
    return read_json(path) if path else {}


def with_library_token_types(model: StoredModel, find: Find) -> StoredModel:
    """sentence-transformers gives XLNet token types only if its tokenizer's config asks for them.

    XLNet is the one family whose vectors depend on them for a single text.
    """
    if model.config.traits().name != "xlnet" or not find(_MODULES):
        return model
    if "token_type_ids" in _tokenizer_config(find).get("model_input_names", ()):
        return model
    files = cast(Tokenizer, model.vocabulary).export_files(None, has_types=False)
    return dataclasses.replace(model, vocabulary=Tokenizer.from_files(files, "a copy"))


@dataclasses.dataclass(frozen=True)
class _Reader:
    find: Find
    source: str

    def _settings(self, kind: type[C], *names: str) -> C:
        """From the first of these files that exists, or else the defaults."""
        for name in names:
            if path := self.find(name):
                return kind.parse(read_json(path), f"{self.source}: {name}")
        return kind.parse({}, f"{self.source}: {names[0]}")

    def modules(self, listing: str, traits: Traits) -> SentenceModules:
        model = self._settings(_ModelSettings, _MODEL)
        prompts = {name: text or "" for name, text in model.prompts.items()}
        if model.default_prompt_name not in (None, *prompts):
            raise ModelError(
                f"{self.source}: {_MODEL} names the default prompt"
                f" '{model.default_prompt_name}', which is not among its prompts."
            )
        pooling_entry, *step_entries = self._entries(listing)
        transformer = self._settings(_TransformerSettings, *_TRANSFORMER_FILES)
        pooling = self._settings(_PoolingSettings, f"{pooling_entry.path}/config.json")
        modes = self._modes(pooling)
        steps: list[Dense | Normalize] = []
        dim = traits.dim * len(modes)
        for entry in step_entries:
            if entry.kind == "Dense":
                dense = self._dense(entry.path, dim)
                steps.append(dense)
                dim = len(dense.tensors["linear.weight"])
            else:
                self._settings(_StepSettings, f"{entry.path}/config.json")
                steps.append(Normalize())
        return SentenceModules(
            max_length=self._max_length(transformer, traits.max_length),
            prompts=prompts,
            default_prompt=model.default_prompt_name,
            lowercase=transformer.do_lower_case,
            modes=modes,
            pools_prompt=pooling.include_prompt,
            steps=tuple(steps),
            truncate_dim=model.truncate_dim,
            similarity=model.similarity_fn_name,
        )

    def _entries(self, listing: str) -> list[_Entry]:
        """The modules that follow the Transformer."""
        source = f"{self.source}: {_MODULES}"
        try:
            entries = [_Entry.parse(entry, source) for entry in list(json.loads(listing))]
        except (json.JSONDecodeError, TypeError):
            raise ModelError(f"{source} is damaged: it must be a list of modules.") from None
        kinds = [entry.kind for entry in entries]
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise ModelError(
                f"{source} lists {', '.join(kinds) or 'nothing'}. jaxemb follows a Transformer,"
                " then a Pooling, then any Dense and Normalize modules."
            )
        if entries[0].path:
            raise ModelError(f"{source} names another Transformer, in {entries[0].path}.")
        return entries[1:]

    def _max_length(self, transformer: _TransformerSettings, longest: int) -> int:
        tokenizer = _tokenizer_config(self.find)
        if tokenizer.get("truncation_side", "right") != "right":
            raise ModelError(
                f"{self.source}: tokenizer_config.json has a truncation_side other than right."
            )
        limit = transformer.max_seq_length or tokenizer.get("model_max_length")
        return int(limit) if isinstance(limit, int | float) and 0 < limit < longest else longest

    def _modes(self, pooling: _PoolingSettings) -> tuple[Mode, ...]:
        given = pooling.pooling_mode
        if not given:
            flagged = (mode for mode, (_, flag) in _MODES.items() if getattr(pooling, flag))
            return tuple(flagged) or ("mean",)
        known = {name: mode for mode, (name, _) in _MODES.items()}
        names = [given] if isinstance(given, str) else given
        for name in names:
            check_choice(f"{self.source}: pooling_mode", name, known)
        return tuple(known[name] for name in names)

    def _dense(self, folder: str, inputs: int) -> Dense:
        settings = self._settings(_DenseSettings, f"{folder}/config.json")
        source = f"{self.source}: {folder}"
        outputs = settings.out_features
        activation = re.sub(r"^torch\.nn\.(\w+\.)*", "", settings.activation_function)
        check_choice(f"{source}: activation_function", activation, ACTIVATIONS)
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
        if settings.bias:
            shapes["linear.bias"] = (outputs,)
        if settings.use_residual and inputs != outputs:
            shapes["residual.weight"] = (outputs, inputs)
        weights = self.find(f"{folder}/{WEIGHTS}") or self.find(f"{folder}/pytorch_model.bin")
        if not weights:
            raise ModelError(f"{source} has no {WEIGHTS} or pytorch_model.bin.")
        with on_this_machine(locate(weights.parent)) as local:
            stored = open_tensors(local, source)
            check_tensors(source, stored, shapes)
            tensors = {key: np.array(stored[key].read(), np.float32, order="C") for key in shapes}
        return Dense(activation, settings.use_residual, tensors)


def write_modules(model: StoredModel, folder: Name) -> None:
    """Add any modules that the model has, under the names that old releases also read."""
    modules = find_or_reason(model.sentence_modules)
    if isinstance(modules, Unsupported):
        warn(f"The model is written without any sentence-transformers modules. {modules.reason}")
    if not isinstance(modules, SentenceModules):
        return
    entries = [("Transformer", ""), ("Pooling", "1_Pooling")]
    files: dict[str, object] = {
        _TRANSFORMER_FILES[0]: {
            "max_seq_length": modules.max_length,
            "do_lower_case": modules.lowercase,
        },
        _MODEL: {
            "prompts": dict(modules.prompts),
            "default_prompt_name": modules.default_prompt,
            "similarity_fn_name": modules.similarity,
            "truncate_dim": modules.truncate_dim,
        },
        "1_Pooling/config.json": _pooling_settings(modules, model.config.traits().dim),
    }
    for number, step in enumerate(modules.steps, 2):
        kind = type(step).__name__
        path = f"{number}_{kind}"
        entries.append((kind, path))
        if not is_remote(folder):  # a bucket has no folders to make
            (locate(folder) / path).mkdir(parents=True, exist_ok=True)
        if isinstance(step, Dense):
            files[f"{path}/config.json"] = _dense_settings(step)
            with staged(locate(folder) / path / WEIGHTS) as file:
                file.write_bytes(safetensors.numpy.save(dict(step.tensors)))
    files[_MODULES] = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(entries)
    ]
    write_files(folder, {name: json.dumps(value, indent=2) + "\n" for name, value in files.items()})


def _pooling_settings(modules: SentenceModules, dim: int) -> Mapping[str, object]:
    settings = {"word_embedding_dimension": dim, "include_prompt": modules.pools_prompt}
    if modules.modes == tuple(mode for mode in _MODES if mode in modules.modes):
        return settings | {flag: mode in modules.modes for mode, (_, flag) in _MODES.items()}
    return {**settings, "pooling_mode": [_MODES[mode][0] for mode in modules.modes]}


def _dense_settings(dense: Dense) -> Mapping[str, object]:
    outputs, inputs = dense.tensors["linear.weight"].shape
    return {
        "in_features": inputs,
        "out_features": outputs,
        "bias": "linear.bias" in dense.tensors,
        "activation_function": f"torch.nn.{dense.activation}",
        **({"use_residual": True} if dense.has_residual else {}),
    }
