"""Text from TensorFlow Datasets (TFDS).

TFDS builds a data set once, into shards of serialized examples. This module reads the shards
itself, which is faster, keeps the stored order and needs no TensorFlow.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import google_crc32c
from etils import epath

from jaxemb.errors import InputError
from jaxemb.formats.readers.tables.parquet import parquet_records
from jaxemb.formats.readers.tfds_building import INFO, open_builder, tfds_errors
from jaxemb.formats.records import Record
from jaxemb.storage.paths import is_remote, locate

PREFIX = "tfds:"

_SMALL_BYTES = 64 << 20  # not worth dividing
_BATCH = 1024  # examples read at once


def tfds_records(source: str, choose: Callable[[list[str]], list[str]] = list) -> Iterator[Record]:
    """Read `tfds:NAME`, `tfds:FOLDER` or a folder. `@SPLIT` after the first two picks a split.

    Decodes only the features that `choose` picks from the names.
    """
    name, split = _parse(source)
    with tfds_errors(name):
        info = open_builder(name).info
        used = choose(list(info.features.keys()))
        decode = _decoder({key: info.features[key] for key in used})
        read = _READERS[info.file_format.value if info.file_format else "tfrecord"]
        shards = info.splits[split].file_instructions
    numbers = itertools.count(1)
    for shard in shards:
        with tfds_errors(shard.filename):
            for example in read(shard.filename, shard.skip, shard.skip + shard.take):
                yield Record(f"{source}, example {next(numbers)}", decode(example))


def class_names(source: str, column: str) -> tuple[str, ...]:
    """In order, the names of a feature that is a `ClassLabel`, or a list of them. Else, none."""
    if not source.startswith(PREFIX) and not (locate(source) / INFO).exists():
        return ()
    name, _ = _parse(source)
    with tfds_errors(name):
        features = open_builder(name).info.features
    return tuple(getattr(features[column], "names", ())) if column in features else ()


def divide(source: str) -> list[str]:
    """Build a data set if need be, and cut it into one source per shard, or one if it is small.

    In order, they hold the examples of `source`. Any process that sees the folder can read them.
    """
    name, split = _parse(source)
    with tfds_errors(name):
        builder = open_builder(name)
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


def _parse(source: str) -> tuple[str, str]:
    """The name or folder, and the split. A folder's path may have an @ of its own."""
    found = re.fullmatch(rf"{PREFIX}(.*?)(?:@([^@/]*))?", source, re.DOTALL)
    name, split = found.groups() if found else (source, None)
    return os.path.expanduser(name), split or "train"  # noqa: PTH111  (keeps gs://)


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
