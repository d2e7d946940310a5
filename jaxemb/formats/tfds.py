"""Text from TensorFlow Datasets."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from etils import epath

from jaxemb.errors import InputError, first_line
from jaxemb.formats.tables import Record

PREFIX = "tfds:"


def is_tfds(source: str) -> bool:
    return source.startswith(PREFIX) or epath.Path(source, "dataset_info.json").exists()


def tfds_records(source: str) -> Iterator[Record]:
    """Read `tfds:NAME`, `tfds:FOLDER` or a folder. `@SPLIT` after the first two picks a split."""
    name, _, split = source.removeprefix(PREFIX).partition("@")
    examples, features = _open(name, split or "train")
    for number, example in enumerate(examples, 1):
        fields = {key: _plain(value, features[key]) for key, value in example.items()}
        yield Record(f"{source}, example {number}", fields)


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


def _open(name: str, split: str) -> tuple[Any, Any]:
    try:
        import tensorflow_datasets as tfds
    except ImportError:
        raise InputError(f"Reading {name} needs jaxemb's 'tfds' extra.") from None
    try:
        if epath.Path(name, "dataset_info.json").exists():
            builder = tfds.builder_from_directory(name)
        else:
            builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
            if not builder.is_prepared():
                with contextlib.redirect_stdout(sys.stderr):  # it reports as it goes
                    builder.download_and_prepare(file_format="array_record")
        if builder.info.file_format == tfds.core.FileFormat.TFRECORD:
            import tensorflow  # noqa: F401  (fail here, where the error can be explained)

            examples = tfds.as_numpy(builder.as_dataset(split=split, shuffle_files=False))
        else:
            examples = builder.as_data_source(split=split)
        return examples, builder.info.features
    except ImportError as error:
        raise InputError(
            f"{name}: {first_line(error)}. TFRecord files, archives and very large splits need"
            " TensorFlow: install jaxemb's 'tensorflow' extra."
        ) from None
    except Exception as error:  # builders raise whatever their own code does
        raise InputError(f"Cannot open the data set {name}: {first_line(error)}.") from None
