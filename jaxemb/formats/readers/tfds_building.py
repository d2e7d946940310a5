"""Having TensorFlow Datasets build a data set, or saying what that needs."""

import contextlib
import datetime
import importlib.util
import os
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
# The optional modules that the large text data sets need. TFDS has no such list, and a build
# finds that a module is missing only after its download.
_NEEDS = {
    **dict.fromkeys(("imdb_reviews", "lm1b", "pg19"), ("tensorflow",)),
    **dict.fromkeys(("dolma", "media_sum", "wiki_dialog"), ("apache_beam",)),
    **dict.fromkeys(("beir", "c4_wsrs", "wiki40b"), ("apache_beam", "tensorflow")),
    "big_patent": ("apache_beam", "nltk"),
    "c4": ("apache_beam", "gcld3", "langdetect", "nltk", "tensorflow", "tldextract"),
    "wikipedia": ("apache_beam", "mwparserfromhell", "mwxml"),
}

_Files = Mapping[str, Callable[[], Any]]  # by name, a function that opens the file


def _is_built(folder: str) -> bool:
    return epath.Path(folder, INFO).exists()


@contextlib.contextmanager
def tfds_errors(name: str) -> Iterator[None]:
    """Turn any error of TFDS into one line that names the data set."""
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
    packages = [module for module in modules if module not in _EXTRAS]
    if extras:
        packages.insert(0, f"'jaxemb[{extras}]'")
    return f"more packages: pip install {' '.join(packages)}"


def open_builder(name: str) -> Any:
    """The TFDS builder of a data set, which is built first if need be."""
    with contextlib.redirect_stdout(sys.stderr):  # TFDS reports as it goes
        import tensorflow_datasets as tfds

        if _is_built(name):
            return tfds.builder_from_directory(name)
        if is_remote(name) or name.startswith(("/", ".")):
            raise InputError(f"{name} is not a TFDS folder: it has no {INFO}.")
        try:
            builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
        except tfds.core.DatasetNotFoundError:
            known = tfds.list_builders(with_community_datasets=False)
            raise InputError(f"TFDS has no data set {name}.{suggestion(name, known)}") from None
        if _is_built(builder.data_dir):
            return builder
        _build(name, builder)
        return tfds.builder_from_directory(builder.data_dir)


def _build(name: str, builder: Any) -> None:
    """Build a data set, or copy TFDS's ready-made one if a build is too slow or cannot run."""
    import tensorflow_datasets as tfds

    is_beam_builder = isinstance(builder, tfds.core.BeamBasedBuilder)
    needs = _NEEDS.get(builder.name, ("apache_beam",) if is_beam_builder else ())
    missing = [module for module in needs if not importlib.util.find_spec(module)]
    # A build with Beam can take days on one machine.
    if (missing or "apache_beam" in needs) and _copy_ready_made(builder, missing):
        return
    try:
        _download_and_prepare(name, builder)
    except Exception as error:
        module = _missing_module(error)
        if not module:
            raise
        _copy_ready_made(builder, [module])


def _download_and_prepare(name: str, builder: Any) -> None:
    import tensorflow_datasets as tfds

    if not is_remote(builder.data_dir):
        builder.download_and_prepare(file_format="array_record")
        return
    with tempfile.TemporaryDirectory() as scratch:  # ArrayRecord writes only to a local disk
        local = tfds.builder(name, data_dir=scratch)
        config = tfds.download.DownloadConfig(manual_dir=builder.data_dir_root / "downloads/manual")
        local.download_and_prepare(file_format="array_record", download_config=config)
        _store({path.name: partial(path.open, "rb") for path in local.data_path.iterdir()}, builder)


def _copy_ready_made(builder: Any, missing: list[str]) -> bool:
    """Whether there was a copy to fetch. If not, `missing` modules are an error."""
    try:
        files, note = _ready_made(builder), ""
    except OSError:
        files, note = {}, " (TFDS's ready-made copies cannot be reached)"
    if files:
        _store(files, builder)
    elif missing:
        raise InputError(f"Building {builder.info.full_name}{note} needs {_to_install(missing)}")
    return bool(files)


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
        names = [*(name for name in files if name != INFO), INFO]
        for name in tfds.core.utils.tqdm(names, unit=" files"):
            with files[name]() as given, epath.Path(folder, name).open("wb") as copy:
                shutil.copyfileobj(given, copy, 1 << 20)
