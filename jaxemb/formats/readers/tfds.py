"""Text from TensorFlow Datasets (TFDS).

TFDS builds a data set once, into shards of serialized examples. This module reads the shards
itself, which is faster, keeps the stored order and needs no TensorFlow.
"""

import contextlib
import datetime
import importlib.util
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import IO, Any

import google_crc32c
from etils import epath

from jaxemb.errors import InputError, first_line, suggestion
from jaxemb.formats.readers.tables.parquet import parquet_records
from jaxemb.formats.records import Record
from jaxemb.storage.paths import is_remote, locate

PREFIX = "tfds:"
INFO = "dataset_info.json"  # marks the folder of a built data set

_SMALL_BYTES = 64 << 20  # not worth dividing
_BATCH = 1024  # examples read at once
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


def tfds_records(source: str, choose: Callable[[list[str]], list[str]] = list) -> Iterator[Record]:
    """Read `tfds:NAME`, `tfds:FOLDER` or a folder. `@SPLIT` after the first two picks a split.

    Decodes only the features that `choose` picks from the names.
    """
    with _opened(source) as (builder, split):
        info = builder.info
        used = choose(list(info.features.keys()))
        decode = _decoder({key: info.features[key] for key in used})
        read = _READERS[info.file_format.value if info.file_format else "tfrecord"]
        shards = info.splits[split].file_instructions
    numbers = itertools.count(1)
    for shard in shards:
        with _tfds_errors(shard.filename):
            for example in read(shard.filename, shard.skip, shard.skip + shard.take):
                yield Record(f"{source}, example {next(numbers)}", decode(example))


def class_names(source: str, column: str) -> tuple[str, ...]:
    """In order, the names of a feature that is a `ClassLabel`, or a list of them. Else, none."""
    if not source.startswith(PREFIX) and not (locate(source) / INFO).exists():
        return ()
    with _opened(source) as (builder, _):
        features = builder.info.features
    return tuple(getattr(features[column], "names", ())) if column in features else ()


def divide(source: str) -> list[str]:
    """Build a data set if need be, and cut it into one source per shard, or one if it is small.

    In order, they hold the examples of `source`. Any process that sees the folder can read them.
    """
    with _opened(source) as (builder, split):
        splits = builder.info.splits
        shards = splits[split].file_instructions
    folder = builder.data_dir if is_remote(builder.data_dir) else builder.data_path.resolve()
    starts = {}  # for each shard, its split, and the index in it of the shard's first example
    for whole in splits.values():
        offsets = itertools.accumulate(whole.shard_lengths, initial=0)
        for path, offset in zip(whole.filepaths, offsets, strict=False):
            starts[str(path)] = whole, offset
    parts, size = [], 0
    for shard in shards:
        whole, offset = starts[shard.filename]
        start = offset + shard.skip
        parts.append(f"{whole.name}[{start}:{start + shard.take}]")
        size += whole.num_bytes * shard.take / whole.num_examples  # 0 if TFDS did not record it
    if not parts or 0 < size <= _SMALL_BYTES:
        parts = [split]
    return [f"{PREFIX}{folder}@{part}" for part in parts]


@contextlib.contextmanager
def _opened(source: str) -> Iterator[tuple[Any, str]]:
    """The data set's builder, and the split. A folder's path may have an @ of its own."""
    found = re.fullmatch(rf"{PREFIX}(.*?)(?:@([^@/]*))?", source, re.DOTALL)
    name, split = found.groups() if found else (source, None)
    name = os.path.expanduser(name)  # noqa: PTH111  (keeps gs://)
    with _tfds_errors(name):
        yield _open_builder(name), split or "train"


# Each reader gives a shard's serialized examples from `start` to `stop`.


def _array_records(path: str, start: int, stop: int) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.closing(ArrayRecordReader(path)) as reader:
        for first in range(start, stop, _BATCH):
            yield from reader.read(first, min(first + _BATCH, stop))


def _tf_records(path: str, start: int, stop: int) -> Iterator[bytes]:
    """A record is its length (8 bytes), a checksum (4), its content and another checksum (4)."""
    with epath.Path(path).open("rb") as file:
        for number in range(stop):
            length = int.from_bytes(_read_checked(file, 8, path), "little")
            content = _read_checked(file, length, path)
            if number >= start:
                yield content


def _read_checked(file: IO[Any], size: int, path: str) -> bytes:
    stored = file.read(size + 4)
    if len(stored) < size + 4:
        raise InputError(f"{path} is cut short. Delete its folder, and build it again.")
    content = stored[:size]
    crc = google_crc32c.value(content)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF  # as TFRecord stores a CRC-32C
    if masked != int.from_bytes(stored[size:], "little"):
        raise InputError(f"{path} fails its checksum. Delete its folder, and build it again.")
    return content


def _parquet_records(path: str, start: int, stop: int) -> Iterator[bytes]:
    return (row.fields["data"] for row in itertools.islice(parquet_records(path), start, stop))


_READERS = {"array_record": _array_records, "tfrecord": _tf_records, "parquet": _parquet_records}


def _decoder(features: dict[str, Any]) -> Callable[[bytes], dict[str, Any]]:
    """A function from a serialized example to the values of these features."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2

    # Plain text is taken straight from the example, many times faster than TFDS decodes it.
    texts = {k for k, f in features.items() if isinstance(f, tfds.features.Text) and not f.shape}
    others = tfds.features.FeaturesDict({k: f for k, f in features.items() if k not in texts})

    def decode(example: bytes) -> dict[str, Any]:
        values = others.deserialize_example_np(example) if len(texts) < len(features) else {}
        stored = tf_example_pb2.Example.FromString(example).features.feature
        values |= {key: next(iter(stored[key].bytes_list.value), None) for key in texts}
        return {key: _as_python(values[key], feature) for key, feature in features.items()}

    return decode


def _as_python(value: Any, feature: Any) -> Any:
    """Lists for arrays, and names for the numbers of classes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _as_python(part, feature[key]) for key, part in value.items()}
    if isinstance(value, list):
        return [_as_python(part, feature) for part in value]
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):  # an error only if it is used as text
            return value.decode()
    return feature.names[value] if hasattr(feature, "names") and value >= 0 else value


# Having TFDS build a data set, or saying what that needs.


def _is_built(folder: str) -> bool:
    return epath.Path(folder, INFO).exists()


@contextlib.contextmanager
def _tfds_errors(name: str) -> Iterator[None]:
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


def _open_builder(name: str) -> Any:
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
    target = builder.data_dir
    stage = contextlib.nullcontext if is_remote(target) else tfds.core.utils.incomplete_dir
    with stage(target) as folder:
        epath.Path(folder).mkdir(parents=True, exist_ok=True)
        builder.info.features.save_config(folder)  # old copies come without features.json
        names = [*(name for name in files if name != INFO), INFO]
        for name in tfds.core.utils.tqdm(names, unit=" files"):
            with files[name]() as given, epath.Path(folder, name).open("wb") as copy:
                shutil.copyfileobj(given, copy, 1 << 20)
