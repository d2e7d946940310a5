"""The jaxemb format, which a saved model and a run's folder share.

model.json      the format version, the model's config, and any task
vocab.txt ...   the vocabulary's files
weights/        a saved model's Orbax checkpoint, or
checkpoints/N/  a run's, for step N. Both hold the parameters as the item "params"
frozen/         in a run that trains only some of the parameters, the rest
modules.json    with the other files of sentence_folder.py, if it came from sentence-transformers
"""

import jax
from etils import epath
from flax.traverse_util import flatten_dict

from jaxemb.checkpoint.huggingface.sentence_folder import write_modules
from jaxemb.checkpoint.migrations import MODEL_FORMAT
from jaxemb.checkpoint.stored import StoredModel, TaskModel, check_tensors
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.config import Config, override
from jaxemb.errors import ModelError
from jaxemb.formats.manifests import manifest, read_files, read_manifest
from jaxemb.models.architecture import Params
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.registry import AnyConfig, architecture_of, param_shapes
from jaxemb.storage.paths import Name, absolute, locate
from jaxemb.storage.writing import new_folder, write_files
from jaxemb.text.vocabularies.vocabulary import UNITS, VOCABULARY_FILES, Vocabulary

MANIFEST = "model.json"
CHECKPOINTS, FROZEN = "checkpoints", "frozen"
_WEIGHTS = "weights"


class _Manifest(Config):
    format_version: int
    model: AnyConfig | None
    task: TaskSpec | None = None
    tuned_vectors: bool = False
    """Whether this is a run that fine-tunes with no task's head."""


def write_description(
    folder: Name,
    config: ModelConfig | None,
    vocabulary: Vocabulary | None,
    task: TaskSpec | None = None,
    **more: bool,
) -> None:
    files = vocabulary.files() if vocabulary else {}
    content = {"model": config and config.model_dump(), "task": task and task.model_dump()}
    write_files(folder, files | {MANIFEST: manifest(MODEL_FORMAT, **content, **more)})


def _read_manifest(folder: epath.Path) -> _Manifest:
    path = folder / MANIFEST
    return _Manifest.parse(read_manifest(path, MODEL_FORMAT), str(path))


def read_task(folder: epath.Path) -> TaskSpec | None:
    return _read_manifest(folder).task


def has_tuned_vectors(folder: Name) -> bool:
    return _read_manifest(root_of(locate(folder))).tuned_vectors


def read_description(folder: epath.Path) -> tuple[ModelConfig, Vocabulary | None]:
    config = _read_manifest(folder).model
    if config is None:
        raise ModelError(f"{folder} has no language model: it can only evaluate and predict.")
    files = read_files(folder, VOCABULARY_FILES)
    reader = UNITS[architecture_of(config).unit]
    # Published ELMo weights come with no vocabulary, and read any word without one.
    if not files and not config.traits().vocab_size:
        return config, None
    return config, reader.from_files(files, str(folder))


def write_model(model: StoredModel, path: Name) -> None:
    with new_folder(path) as folder:
        write_description(folder, model.config, model.vocabulary, model.task)
        write_params(folder / _WEIGHTS, model.in_float32().params)
        write_modules(model, folder)


def write_params(path: Name, params: Params) -> None:
    from jaxemb.checkpoint import arrays  # Orbax takes a second to import.

    arrays.save_trees(path, {"params": jax.device_get(params)})


def is_checkpoint(path: epath.Path) -> bool:
    return path.parent.name == CHECKPOINTS and (path.parent.parent / MANIFEST).exists()


def is_native(path: epath.Path) -> bool:
    return path.is_dir() and ((path / MANIFEST).exists() or is_checkpoint(path))


def root_of(path: epath.Path) -> epath.Path:
    """The folder that describes a model: for a checkpoint, its run's."""
    return path.parent.parent if is_checkpoint(path) else path


def _read_params(path: epath.Path, best: bool) -> Params:
    from jaxemb.checkpoint import arrays

    def load(checkpoint: epath.Path) -> Params:
        return arrays.load_trees(checkpoint, {"params": None})["params"]

    if is_checkpoint(path):
        params = load(path)
    elif (path / _WEIGHTS).exists():
        return load(path / _WEIGHTS)
    else:
        _, params = arrays.load_newest(path / CHECKPOINTS, load, best)
    frozen = root_of(path) / FROZEN
    return override(load(frozen), params) if frozen.exists() else params


def read_baseline(path: epath.Path) -> TaskModel | None:
    """The task model in a folder, if it is one that has no language model."""
    found = _read_manifest(root_of(path))
    if found.model or not found.task:
        return None
    return TaskModel(found.task, _read_params(path, best=True)["heads"], None)


def read_model(path: epath.Path) -> StoredModel:
    """A saved model, a checkpoint, or a run: its newest checkpoint, or if fine-tuned its best."""
    config, vocabulary = read_description(root_of(path))
    described = _read_manifest(root_of(path))
    task = described.task
    params = _read_params(path, best=bool(task) or described.tuned_vectors)
    found = flatten_dict(params.get("model", {}), sep="/")
    expected = flatten_dict(param_shapes(config)["model"], sep="/")
    check_tensors(str(path), found, {name: leaf.shape for name, leaf in expected.items()})
    return StoredModel(
        config, {"heads": {}, **params}, vocabulary, task, folder=str(absolute(path))
    )
