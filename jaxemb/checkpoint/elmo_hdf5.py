"""ELMo as it was published: an options.json beside an HDF5 file."""

import json
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.checkpoint.stored import StoredModel, aligned_zeros, check_tensors
from jaxemb.errors import ModelError, first_line
from jaxemb.formats.decoding import read_json
from jaxemb.models.architecture import Params
from jaxemb.models.elmo import DIRECTIONS, ElmoConfig
from jaxemb.models.registry import param_shapes
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import new_folder, write_files
from jaxemb.text.characters import NUM_CHARACTERS

_MAX_UNZIPPED_BYTES = 16 << 30
_OPTIONS = {  # our key, and its path in options.json
    "width": "lstm/projection_dim",
    "cell_width": "lstm/dim",
    "num_layers": "lstm/n_layers",
    "cell_clip": "lstm/cell_clip",
    "projection_clip": "lstm/proj_clip",
    "skip_connections": "lstm/use_skip_connections",
    "character_width": "char_cnn/embedding/dim",
    "filters": "char_cnn/filters",
    "activation": "char_cnn/activation",
    "num_highways": "char_cnn/n_highway",
    "word_length": "char_cnn/max_characters_per_token",
}
_OPTIONAL = {
    "cell_clip": None,
    "projection_clip": None,
    "skip_connections": False,
    "num_highways": 0,
}


class _Dataset(NamedTuple):
    name: str
    shape: tuple[int, ...]
    parts: list[tuple[str, Any]]
    """Our arrays that are concatenated to make it: the path of each, and an index into it."""


def _datasets(config: ElmoConfig, shapes: Params) -> Iterator[_Dataset]:
    def whole(name: str, path: str, shape: tuple[int, ...] = ()) -> _Dataset:
        return _Dataset(name, shape or shapes[f"tokens/{path}"].shape, [(f"tokens/{path}", ...)])

    yield whole("char_embed", "characters/embedding")
    for i, (size, count) in enumerate(config.filters):
        kernel_shape = (1, size, config.character_width, count)
        yield whole(f"CNN/W_cnn_{i}", f"filter_{i}/kernel", kernel_shape)
        yield whole(f"CNN/b_cnn_{i}", f"filter_{i}/bias")
    for i in range(config.num_highways):
        # Despite its name, "carry" gates the transformed branch.
        for theirs, ours in (("carry", "gate"), ("transform", "transform")):
            yield whole(f"CNN_high_{i}/W_{theirs}", f"highway_{i}/{ours}/kernel")
            yield whole(f"CNN_high_{i}/b_{theirs}", f"highway_{i}/{ours}/bias")
    if "tokens/projection/kernel" in shapes:
        yield whole("CNN_proj/W_proj", "projection/kernel")
        yield whole("CNN_proj/b_proj", "projection/bias")
    width = config.width
    cell = config.cell_width
    for index, direction in enumerate(DIRECTIONS):
        for layer in range(config.num_layers):
            name = f"RNN_{index}/RNN/MultiRNNCell/Cell{layer}/LSTMCell"
            kernels = [(f"{direction}/input/kernel", layer), (f"{direction}/recurrent", layer)]
            yield _Dataset(f"{name}/W_0", (2 * width, 4 * cell), kernels)
            yield _Dataset(f"{name}/B", (4 * cell,), [(f"{direction}/input/bias", layer)])
            yield _Dataset(f"{name}/W_P_0", (cell, width), [(f"{direction}/projection", layer)])


def _is_options(name: str) -> bool:
    return name.lower().endswith("options.json") and not name.startswith("._")


def _is_weights(name: str) -> bool:
    return name.lower().endswith((".hdf5", ".h5")) and not name.startswith("._")


def is_bilm(path: epath.Path) -> bool:
    if path.is_dir():
        return any(_is_options(file.name) or file.suffix == ".hdf5" for file in path.iterdir())
    return path.suffix.lower() == ".zip"


def _has_characters(path: Path) -> bool:
    try:
        with h5py.File(path) as file:
            return "char_embed" in file
    except OSError:
        return False


def _only(files: list[Path], what: str, source: str) -> Path:
    if len(files) != 1:
        found = ", ".join(sorted(file.name for file in files)) or "none"
        raise ModelError(f"{source} must hold one {what} to be an ELMo model; it has {found}.")
    return files[0]


def read_model(path: Path) -> StoredModel:
    if path.is_dir():
        return _read_folder(path, str(path))
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNZIPPED_BYTES:
                raise ModelError(f"{path} unpacks to more than {_MAX_UNZIPPED_BYTES >> 30} GiB.")
            for member in archive.namelist():
                name = Path(member.replace("\\", "/")).name
                if _is_options(name) or _is_weights(name):
                    with archive.open(member) as packed, Path(folder, name).open("xb") as file:
                        shutil.copyfileobj(packed, file)
            return _read_folder(Path(folder), str(path))
    except FileExistsError:
        raise ModelError(f"{path} holds more than one model. Unzip it, and name one.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ModelError(f"Cannot unzip {path}: {first_line(error)}.") from None


def _read_config(path: Path, source: str) -> ElmoConfig:
    options = flatten_dict(read_json(path), sep="/")
    settings = _OPTIONAL | {ours: options[key] for ours, key in _OPTIONS.items() if key in options}
    for ours, key in _OPTIONS.items():
        if ours not in settings:
            raise ModelError(f"{source}: {path.name} lacks '{key.replace('/', '.')}'.")
    return ElmoConfig.parse(settings, f"{source}: {path.name}")


def _read_folder(folder: Path, source: str) -> StoredModel:
    files = list(folder.iterdir())
    options = _only([file for file in files if _is_options(file.name)], "*options.json", source)
    config = _read_config(options, source)
    weights = [file for file in files if _is_weights(file.name)]
    # Vectors are HDF5 files too, and often lie beside the weights.
    weights = list(filter(_has_characters, weights)) or weights
    path = _only(weights, "*.hdf5 of weights", source)
    shapes = flatten_dict(param_shapes(config)["model"], sep="/")
    datasets = list(_datasets(config, shapes))
    try:
        with h5py.File(path) as file:
            names: list[str] = []
            file.visit(names.append)
            found = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
            check_tensors(source, found, {dataset.name: dataset.shape for dataset in datasets})
            params = {name: aligned_zeros(leaf.shape) for name, leaf in shapes.items()}
            for dataset in datasets:
                parts = np.split(found[dataset.name][...], len(dataset.parts))
                for (name, index), part in zip(dataset.parts, parts, strict=True):
                    params[name][index] = part.reshape(params[name][index].shape)
    except OSError as error:
        raise ModelError(f"{source}: {path.name} is damaged: {first_line(error)}.") from None
    return StoredModel(config, {"model": unflatten_dict(params, sep="/"), "heads": {}}, None)


def write_model(model: StoredModel, path: Name) -> None:
    """The softmax is left out, as the format has no place for it."""
    if not isinstance(model.config, ElmoConfig):
        raise ModelError("Only ELMo has a bilm form. For this model, use huggingface or jaxemb.")
    options = {key: getattr(model.config, ours) for ours, key in _OPTIONS.items()}
    options["char_cnn/n_characters"] = NUM_CHARACTERS + 1
    options_json = json.dumps(unflatten_dict(options, sep="/"), indent=2)
    params = flatten_dict(model.params["model"], sep="/")
    with new_folder(path) as folder, h5py.File(folder / "weights.hdf5", "w") as file:
        write_files(folder, {"options.json": options_json})
        for dataset in _datasets(model.config, params):
            parts = [params[name][index] for name, index in dataset.parts]
            file[dataset.name] = np.concatenate(parts).reshape(dataset.shape)
