"""The jaxemb format, which a saved model and a run's folder share.

model.json      the format version and the model's config
vocab.txt ...   the vocabulary's files
weights/        a saved model's Orbax checkpoint, or
checkpoints/N/  a run's, for step N. Both hold the parameters as the item "params"
"""

import jax
from etils import epath
from flax.traverse_util import flatten_dict

from jaxemb.checkpoint.stored import StoredModel, check_shape
from jaxemb.config import Config
from jaxemb.errors import ModelError
from jaxemb.formats.storage import manifest, new_folder, read_files, read_manifest, write_files
from jaxemb.models.elmo import ElmoConfig
from jaxemb.models.parameters import AnyConfig, param_shapes
from jaxemb.text.subwords import TOKENIZER_FILES, Tokenizer
from jaxemb.text.vocabulary import Vocabulary, WordVocabulary

FORMAT_VERSION = 1
MANIFEST = "model.json"
CHECKPOINTS = "checkpoints"
_WEIGHTS = "weights"


class _Manifest(Config):
    format_version: int
    model: AnyConfig


def write_description(
    folder: epath.PathLike, config: AnyConfig, vocabulary: Vocabulary | None
) -> None:
    files = vocabulary.files() if vocabulary else {}
    write_files(folder, files | {MANIFEST: manifest(FORMAT_VERSION, model=config.model_dump())})


def read_description(folder: epath.Path) -> tuple[AnyConfig, Vocabulary | None]:
    path = folder / MANIFEST
    config = _Manifest.parse(read_manifest(path, FORMAT_VERSION), str(path)).model
    files = read_files(folder, TOKENIZER_FILES)
    if not isinstance(config, ElmoConfig):
        return config, Tokenizer.from_files(files, str(folder))
    return config, WordVocabulary.from_files(files, str(folder)) if files else None


def write_model(model: StoredModel, path: epath.PathLike) -> None:
    from jaxemb.checkpoint import arrays  # Orbax takes a second to import

    with new_folder(path) as folder:
        write_description(folder, model.config, model.vocabulary)
        arrays.save_trees(folder / _WEIGHTS, {"params": jax.device_get(model.params)})


def is_checkpoint(path: epath.Path) -> bool:
    return path.parent.name == CHECKPOINTS and (path.parent.parent / MANIFEST).exists()


def read_model(path: epath.Path) -> StoredModel:
    """Read a saved model, a run's newest checkpoint, or the checkpoint that `path` names."""
    from jaxemb.checkpoint import arrays

    def load(checkpoint: epath.Path) -> dict:
        return arrays.load_trees(checkpoint, {"params": None})["params"]

    config, vocabulary = read_description(path.parent.parent if is_checkpoint(path) else path)
    if is_checkpoint(path):
        params = load(path)
    elif (path / _WEIGHTS).exists():
        params = load(path / _WEIGHTS)
    else:
        _, params = arrays.load_newest(path / CHECKPOINTS, load)
    found = flatten_dict(params["model"], sep="/")
    expected = flatten_dict(param_shapes(config)["model"], sep="/")
    if mismatched := found.keys() ^ expected.keys():
        raise ModelError(f"{path}: the weights and {MANIFEST} disagree on '{min(mismatched)}'.")
    for name, array in found.items():
        check_shape(str(path), name, array.shape, expected[name].shape)
    return StoredModel(config, {"heads": {}, **params}, vocabulary)
