"""Having TensorFlow Datasets build a data set, or saying what that needs."""

import contextlib
import datetime
import importlib.util
import inspect
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from etils import epath

from jaxemb.errors import InputError, first_line, suggestion
from jaxemb.storage.paths import is_remote

INFO = "dataset_info.json"  # marks the folder of a built data set
_READY_MADE = "tfds-data/datasets"  # in Google Cloud Storage, open to all
_EXTRAS = {"apache_beam": "beam", "gcsfs": "gcs", "tensorflow": "tensorflow"}  # by module

_Files = Mapping[str, Callable[[], Any]]  # by name, a function that opens the file


def is_built(folder: str) -> bool:
    return epath.Path(folder, INFO).exists()


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # builders raise whatever their own code does
        if module := _missing_module(error):
            raise InputError(f"The data set {name} needs {_to_install([module])}") from None
        raise InputError(f"Cannot read the data set {name}: {first_line(error)}.") from None


def _missing_module(error: BaseException | None) -> str | None:
    """The module whose absence led to an error, however TFDS has wrapped it."""
    while error and not (isinstance(error, ModuleNotFoundError) and error.name):
        error = error.__cause__ or error.__context__
    return error.name if isinstance(error, ModuleNotFoundError) else None


def _to_install(modules: list[str]) -> str:
    extras = ",".join(_EXTRAS[module] for module in modules if module in _EXTRAS)
    packages = [f"'jaxemb[{extras}]'"] * bool(extras) + [m for m in modules if m not in _EXTRAS]
    return f"more packages: pip install {' '.join(packages)}"


def open_builder(name: str) -> Any:
    """The TFDS builder of a data set, which is built first if need be."""
    with contextlib.redirect_stdout(sys.stderr):  # TFDS reports as it goes
        import tensorflow_datasets as tfds

        if is_built(name):
            return tfds.builder_from_directory(name)
        if is_remote(name) or name.startswith(("/", ".")):
            raise InputError(f"{name} is not a TFDS folder: it has no {INFO}.")
        try:
            builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
        except tfds.core.DatasetNotFoundError:
            known = tfds.list_builders(with_community_datasets=False)
            raise InputError(f"TFDS has no data set {name}.{suggestion(name, known)}") from None
        if is_built(builder.data_dir):
            return builder
        _build(name, builder)
        return tfds.builder_from_directory(builder.data_dir)


def _build(name: str, builder: Any) -> None:
    import tensorflow_datasets as tfds

    # TFDS would find that a package is missing only after the download.
    needs, note = _needs(builder), ""
    missing = [module for module in needs if not importlib.util.find_spec(module)]
    if missing or "apache_beam" in needs:  # a build with Beam can take days on one machine
        try:
            files = _ready_made(builder)
        except OSError:
            files, note = {}, " (TFDS's ready-made copies cannot be reached)"
        if files:
            return _store(files, builder)
    if missing:
        raise InputError(f"Building {builder.info.full_name}{note} needs {_to_install(missing)}")
    if not is_remote(builder.data_dir):
        return builder.download_and_prepare(file_format="array_record")
    with tempfile.TemporaryDirectory() as scratch:  # ArrayRecord writes only to a local disk
        local = tfds.builder(name, data_dir=scratch)
        by_hand = tfds.download.DownloadConfig(
            manual_dir=builder.data_dir_root / "downloads/manual"
        )
        local.download_and_prepare(file_format="array_record", download_config=by_hand)
        return _store({p.name: partial(p.open, "rb") for p in local.data_path.iterdir()}, builder)


def _needs(builder: Any) -> list[str]:
    """The optional modules that a build imports. TFDS has no list: the builder's code tells."""
    import tensorflow_datasets as tfds

    code = ""
    for part in _own_code(type(builder)):
        with contextlib.suppress(OSError, TypeError):  # a notebook's classes have no file
            code += inspect.getsource(part)
    needs = set()
    if isinstance(builder, tfds.core.BeamBasedBuilder) or re.search(r"\bbeam\.[A-Za-z]", code):
        # Lower case only: a name such as PIL_Image is not a module's.
        needs = {"apache_beam", *re.findall(r"lazy_imports\.([a-z0-9_]+)\b", code)}
    downloads = [info.filename or url for url, info in (builder.url_infos or {}).items()]
    only_archives = downloads and all(n.endswith((".zip", ".tar", "gz", ".bz2")) for n in downloads)
    unpacks = "iter_archive(" in code or (only_archives and "extract(" in code)
    if unpacks or re.search(r"\btf\.(io|train)\.", code):
        needs.add("tensorflow")
    return sorted(needs)


def _own_code(builder_class: type) -> Iterator[Any]:
    for parent in builder_class.__mro__:
        module = parent.__module__
        if not module.startswith("tensorflow_datasets."):
            yield parent  # its module may be about much else
        elif not module.startswith("tensorflow_datasets.core."):
            yield from (sys.modules[module], sys.modules.get(f"{module}_utils"))  # as c4_utils


def _ready_made(builder: Any) -> _Files:
    """The copy in TFDS's public bucket, if any. TFDS itself no longer looks there."""
    from pyarrow import fs  # reads the bucket with no account and no extra package

    bucket = fs.GcsFileSystem(anonymous=True, retry_time_limit=datetime.timedelta(seconds=15))
    folder = fs.FileSelector(f"{_READY_MADE}/{builder.info.full_name}", allow_not_found=True)
    files = {
        file.base_name: partial(bucket.open_input_stream, file.path, compression=None)
        for file in bucket.get_file_info(folder)
        if file.is_file
    }
    return files if INFO in files else {}


def _store(files: _Files, builder: Any) -> None:
    """Copy a built data set to the builder's folder, which looks built only once it is whole."""
    import tensorflow_datasets as tfds

    print(f"Copying the built data set {builder.info.full_name} to {builder.data_dir}")
    # A local folder is renamed at the end. A bucket has no such step, so INFO goes last.
    stage = (
        contextlib.nullcontext if is_remote(builder.data_dir) else tfds.core.utils.incomplete_dir
    )
    with stage(builder.data_dir) as folder:
        epath.Path(folder).mkdir(parents=True, exist_ok=True)
        builder.info.features.save_config(folder)  # old copies come without features.json
        for name in tfds.core.utils.tqdm(sorted(files, key=lambda n: n == INFO), unit=" files"):
            with files[name]() as given, epath.Path(folder, name).open("wb") as copy:
                shutil.copyfileobj(given, copy, 1 << 20)
