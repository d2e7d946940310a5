"""Text from TensorFlow Datasets."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from etils import epath

from jaxemb.errors import InputError, first_line
from jaxemb.formats.tables import as_text, choose_column

PREFIX = "tfds:"


def is_tfds(source: str) -> bool:
    return source.startswith(PREFIX) or epath.Path(source, "dataset_info.json").exists()


def read_tfds(source: str, column: str | None) -> Iterator[str | list[str]]:
    """Read `tfds:NAME`, `tfds:FOLDER` or a folder. `@SPLIT` after the first two picks a split."""
    name, _, split = source.removeprefix(PREFIX).partition("@")
    for number, example in enumerate(_open(name, split or "train"), 1):
        keys = list(example)
        value = example[keys[choose_column(keys, column, source)]]
        yield as_text(value, f"{source}, example {number}")


def _open(name: str, split: str) -> Any:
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

            return tfds.as_numpy(builder.as_dataset(split=split, shuffle_files=False))
        return builder.as_data_source(split=split)
    except ImportError as error:
        raise InputError(
            f"{name}: {first_line(error)}. TFRecord files, archives and very large splits need"
            " TensorFlow: install jaxemb's 'tensorflow' extra."
        ) from None
    except Exception as error:  # builders raise whatever their own code does
        raise InputError(f"Cannot open the data set {name}: {first_line(error)}.") from None
