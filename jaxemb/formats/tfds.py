"""Text from TensorFlow Datasets (TFDS).

TFDS builds a data set once, into a folder of files called shards, which hold serialized
examples. This module has TFDS build the folder, and reads the shards itself, so that reading
is fast, keeps the stored order and needs no TensorFlow.
"""

import contextlib
import datetime
import importlib.util
import inspect
import itertools
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from etils import epath

from jaxemb.errors import InputError, first_line, suggestion
from jaxemb.formats.storage import is_remote
from jaxemb.formats.tables import Record, parquet_records

PREFIX = "tfds:"

_INFO = "dataset_info.json"  # marks the folder of a built data set
_SMALL_BYTES = 64 << 20  # not worth dividing
_BATCH = 1024  # examples read at once
_READY_MADE = "tfds-data/datasets"  # in Google Cloud Storage, open to all
_EXTRAS = {"apache_beam": "beam", "gcsfs": "gcs", "tensorflow": "tensorflow"}  # by module

_Files = Mapping[str, Callable[[], Any]]  # by name, a function that opens the file


def is_tfds(source: str) -> bool:
    return source.startswith(PREFIX) or _is_built(source)


def tfds_records(source: str, choose: Callable[[list[str]], list[str]] = list) -> Iterator[Record]:
    """Read `tfds:NAME`, `tfds:FOLDER` or a folder. `@SPLIT` after the first two picks a split.

    Decodes only the features that `choose` picks from the names.
    """
    name, split = _parse(source)
    with _explained(name):
        info = _open(name).info
        decode = _decoder({key: info.features[key] for key in choose(list(info.features.keys()))})
        read = _READERS[info.file_format.value if info.file_format else "tfrecord"]
        shards = info.splits[split].file_instructions
    numbers = itertools.count(1)
    for shard in shards:
        with _explained(shard.filename):
            for example in read(shard.filename, shard.skip, shard.skip + shard.take):
                yield Record(f"{source}, example {next(numbers)}", decode(example))


def divide(source: str) -> list[str]:
    """Build a data set if need be, and cut it into one source per shard, or one if it is small.

    In order, they hold the examples of `source`. Any process that sees the folder can read them.
    """
    name, split = _parse(source)
    with _explained(name):
        builder = _open(name)
        splits = builder.info.splits
        shards = splits[split].file_instructions
    folder = builder.data_dir if is_remote(builder.data_dir) else builder.data_path.resolve()
    places = {  # each shard's split, and where in the split it starts
        str(path): (whole, start)
        for whole in splits.values()
        for path, start in zip(
            whole.filepaths, itertools.accumulate(whole.shard_lengths, initial=0), strict=False
        )
    }
    parts, size = [], 0
    for shard in shards:
        whole, start = places[shard.filename]
        start += shard.skip
        parts.append(f"{whole.name}[{start}:{start + shard.take}]")
        size += whole.num_bytes * shard.take / whole.num_examples  # 0 if TFDS did not record it
    if not parts or 0 < size <= _SMALL_BYTES:
        parts = [split]
    return [f"{PREFIX}{folder}@{part}" for part in parts]


def _parse(source: str) -> tuple[str, str]:
    """The name or folder, and the split. A folder's path may have an @ of its own."""
    found = re.fullmatch(rf"{PREFIX}(.*?)(?:@([^@/]*))?", source, re.DOTALL)
    name, split = found.groups() if found else (source, None)
    return os.path.expanduser(name), split or "train"  # noqa: PTH111  (keeps gs://)


def _is_built(folder: str) -> bool:
    return epath.Path(folder, _INFO).exists()


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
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


# Building


def _open(name: str) -> Any:
    """The TFDS builder of a data set, which is built first if need be."""
    with contextlib.redirect_stdout(sys.stderr):  # TFDS reports as it goes
        import tensorflow_datasets as tfds

        if _is_built(name):
            return tfds.builder_from_directory(name)
        if is_remote(name) or name.startswith(("/", ".")):
            raise InputError(f"{name} is not a TFDS folder: it has no {_INFO}.")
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
    return files if _INFO in files else {}


def _store(files: _Files, builder: Any) -> None:
    """Copy a built data set to the builder's folder, which looks built only once it is whole."""
    import tensorflow_datasets as tfds

    print(f"Copying the built data set {builder.info.full_name} to {builder.data_dir}")
    # A local folder is renamed at the end. A bucket has no such step, so _INFO goes last.
    stage = (
        contextlib.nullcontext if is_remote(builder.data_dir) else tfds.core.utils.incomplete_dir
    )
    with stage(builder.data_dir) as folder:
        epath.Path(folder).mkdir(parents=True, exist_ok=True)
        builder.info.features.save_config(folder)  # old copies come without features.json
        for name in tfds.core.utils.tqdm(sorted(files, key=lambda n: n == _INFO), unit=" files"):
            with files[name]() as given, epath.Path(folder, name).open("wb") as copy:
                shutil.copyfileobj(given, copy, 1 << 20)


# Reading. Each reader gives a shard's serialized examples from `start` to `stop`.


def _array_records(path: str, start: int, stop: int) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.closing(ArrayRecordReader(path)) as reader:
        for first in range(start, stop, _BATCH):
            yield from reader.read(first, min(first + _BATCH, stop))


def _tf_records(path: str, start: int, stop: int) -> Iterator[bytes]:
    """A record is its length (8 bytes), a checksum (4), its content and another checksum (4)."""
    with epath.Path(path).open("rb") as file:

        def read(size: int) -> Any:
            if len(content := file.read(size)) < size:
                raise InputError(f"{path} is cut short. Delete its folder, and build it again.")
            return content

        for number in range(stop):
            (length,) = struct.unpack("<Q4x", read(12))
            content = read(length + 4)
            if number >= start:
                yield content[:length]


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
        return {key: _plain(values[key], feature) for key, feature in features.items()}

    return decode


def _plain(value: Any, feature: Any) -> Any:
    """Lists for arrays, and names for the numbers of classes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(part, feature[key]) for key, part in value.items()}
    if isinstance(value, list):
        return [_plain(part, feature) for part in value]
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):  # an error only if it is used as text
            return value.decode()
    return feature.names[value] if hasattr(feature, "names") and value >= 0 else value
