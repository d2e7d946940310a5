"""How vectors are written to and read from JSON Lines, HDF5, Parquet and .npy files."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
import orjson

from jaxemb.errors import InputError
from jaxemb.formats.decoding import take_until
from jaxemb.formats.embeddings import Embedding
from jaxemb.formats.writers.prediction_files import json_text
from jaxemb.storage.paths import Name

if TYPE_CHECKING:
    import pyarrow

_ROW_GROUP_BYTES = 16 << 20
_SENTENCE_COLUMNS = ["line", "text", "vector"]
# A .npy file has no field for its writer, but its header may be padded to any multiple of 64
# bytes. NumPy needs 128 for a matrix, so this length marks ours, and every reader accepts it.
_NPY_HEADER_BYTES = 448


def from_stored(
    words: list[str], spans: Sequence[Sequence[int]] | None, vectors: np.ndarray, line: int
) -> Embedding:
    pairs = None if spans is None else [(start, end) for start, end in spans]
    return Embedding(words, pairs, vectors, line)


def write_jsonl(file: IO[bytes], results: Iterable[Embedding]) -> None:
    for result in results:
        vectors = np.ascontiguousarray(result.vectors)
        labels = {"line": result.line, "words": result.words, "spans": result.spans}
        labels |= {"shape": vectors.shape, "dtype": vectors.dtype.name}
        # orjson is for the numbers alone: it refuses a lone surrogate, which a word may hold.
        numbers = orjson.dumps(vectors, option=orjson.OPT_SERIALIZE_NUMPY)
        file.write(b'%s, "vectors": %s}\n' % (json_text(labels)[:-1], numbers))


def _write_jsonl(path: Path, results: Iterable[Embedding]) -> None:
    with path.open("wb") as file:
        write_jsonl(file, results)


def _read_jsonl(file: IO[bytes]) -> Iterator[Embedding]:
    for row in map(json.loads, file):
        vectors = np.array(row["vectors"], row["dtype"]).reshape(row["shape"])
        yield from_stored(row["words"], row["spans"], vectors, row["line"])


def _is_our_jsonl(file: IO[bytes]) -> bool:
    keys = list(json.loads(file.readline()))
    return keys == ["line", "words", "spans", "shape", "dtype", "vectors"]


def _write_hdf5(path: Path, results: Iterable[Embedding]) -> None:
    import h5py

    # Through a Python file, so that a full disk is an OSError and not a crash in the library.
    with path.open("w+b") as raw, h5py.File(raw, "w") as file:
        cache = file.id.get_mdc_config()
        cache.max_size = cache.initial_size = cache.min_size = 1 << 18
        cache.set_initial_size = True
        file.id.set_mdc_config(cache)  # or it grows with the number of data sets
        for result in results:
            dataset = file.create_dataset(str(result.line), data=result.vectors, track_times=False)
            dataset.attrs["words"] = json.dumps(result.words)
            dataset.attrs["spans"] = json.dumps(result.spans)


def _read_hdf5(raw: IO[bytes]) -> Iterator[Embedding]:
    import h5py

    with h5py.File(raw) as file:
        for line in sorted(map(int, file)):
            dataset = file[str(line)]
            words = json.loads(dataset.attrs["words"])
            spans = json.loads(dataset.attrs["spans"])
            yield from_stored(words, spans, dataset[...], line)


def _is_our_hdf5(raw: IO[bytes]) -> bool:
    import h5py

    with h5py.File(raw) as file:
        names = list(file)
        if not names or file.attrs or not all(name.isdecimal() for name in names):
            return False
        return set(file[names[0]].attrs) == {"words", "spans"}


def _row_groups(results: Iterator[Embedding]) -> Iterator[list[Embedding]]:
    while group := take_until(results, lambda each: each.vectors.nbytes + 256, _ROW_GROUP_BYTES):
        yield group
        del group  # or two are held at once


def _word_table(group: list[Embedding]) -> "pyarrow.Table":
    """A row for each text, whose vectors are nested lists: [layers,] words, dim."""
    import pyarrow as pa

    *layers, _, dim = group[0].vectors.shape
    numbers = pa.array(np.concatenate([result.vectors.ravel() for result in group]))
    rows = np.repeat([len(result.words) for result in group], layers or 1)
    vectors = pa.FixedSizeListArray.from_arrays(numbers, dim)
    vectors = pa.ListArray.from_arrays(np.cumulative_sum(rows, include_initial=True), vectors)
    if layers:
        vectors = pa.ListArray.from_arrays(np.arange(len(group) + 1) * layers[0], vectors)
    words = [[word.encode("utf-8", "backslashreplace") for word in r.words] for r in group]
    columns = {
        "line": pa.array([result.line for result in group], pa.int64()),
        "words": pa.array(words, pa.list_(pa.string())),
        "spans": pa.array([result.spans for result in group], pa.list_(pa.list_(pa.int32()))),
        "vectors": vectors,
    }
    return pa.table(columns, metadata={"shape": json.dumps([*layers, -1, dim])})


def _sentence_table(group: list[Embedding]) -> "pyarrow.Table":
    import pyarrow as pa

    matrix = np.concatenate([result.vectors for result in group])
    texts = [result.words[0].encode("utf-8", "backslashreplace") for result in group]
    lines = pa.array([result.line for result in group], pa.int64())
    vectors = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
    return pa.table([lines, pa.array(texts, pa.string()), vectors], _SENTENCE_COLUMNS)


def _write_parquet(path: Path, results: Iterable[Embedding], sentences: bool = False) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    tables = map(_sentence_table if sentences else _word_table, _row_groups(iter(results)))
    first = next(tables, pa.table({"line": pa.array([], pa.int64())}))
    # Vectors neither compress nor repeat.
    options = {"use_dictionary": False, "compression": "none", "write_statistics": ["line"]}
    with pyarrow.parquet.ParquetWriter(path, first.schema, **options) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _read_parquet(raw: IO[bytes]) -> Iterator[Embedding]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(raw) as file:
        for group in range(file.num_row_groups if file.metadata.num_rows else 0):
            table = file.read_row_group(group)
            is_of_sentences = table.column_names == _SENTENCE_COLUMNS
            yield from _sentences_of(table) if is_of_sentences else _words_of(table)


def _is_our_parquet(raw: IO[bytes]) -> bool:
    """A user's table may have our columns. It will not also have the writer's settings."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(raw) as file:
        names = file.schema_arrow.names
        if not file.metadata.num_rows:
            return names == ["line"]
        if names not in (["line", "words", "spans", "vectors"], _SENTENCE_COLUMNS):
            return False
        labels = file.metadata.row_group(0).column(1)
        return labels.compression == "UNCOMPRESSED" and not labels.is_stats_set


def _words_of(table: "pyarrow.Table") -> Iterator[Embedding]:
    shape = json.loads(table.schema.metadata[b"shape"])
    labels = table.select(["line", "words", "spans"]).to_pylist()
    for row, cell in zip(labels, table["vectors"], strict=True):
        numbers = cell.values
        for _ in shape[1:]:
            numbers = numbers.flatten()
        vectors = numbers.to_numpy(zero_copy_only=False, writable=True).reshape(shape)
        yield from_stored(row["words"], row["spans"], vectors, row["line"])


def _sentences_of(table: "pyarrow.Table") -> Iterator[Embedding]:
    for line, text, vector in zip(*table.columns, strict=True):
        numbers = vector.values.to_numpy(zero_copy_only=False, writable=True)
        yield Embedding([text.as_py()], None, numbers[None], line.as_py())


def _npy_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    magic = np.lib.format.magic(1, 0)
    length = _NPY_HEADER_BYTES - len(magic) - 2
    return magic + length.to_bytes(2, "little") + repr(fields).ljust(length - 1).encode() + b"\n"


def _write_npy(path: Path, results: Iterable[Embedding]) -> None:
    """The header comes last, since the number of rows is known only at the end."""
    rows = 0
    vectors = np.empty((0, 0), np.float32)
    with path.open("wb") as file:
        file.seek(_NPY_HEADER_BYTES)
        for result in results:
            vectors = result.vectors
            file.write(vectors.tobytes())
            rows += len(vectors)
        file.seek(0)
        file.write(_npy_header((rows, vectors.shape[1]), vectors.dtype))


def _read_npy(file: IO[bytes]) -> Iterator[Embedding]:
    """The file does not hold the texts, so each label is empty."""
    np.lib.format.read_magic(file)
    shape, is_by_columns, dtype = np.lib.format.read_array_header_1_0(file)
    if len(shape) != 2 or is_by_columns or dtype not in (np.float16, np.float32):
        raise ValueError("it is not a matrix of float32 or float16 rows")
    for line in range(shape[0]):
        row = np.frombuffer(bytearray(file.read(shape[1] * dtype.itemsize)), dtype)
        yield Embedding([""], None, row.reshape(1, shape[1]), line)


def _is_our_npy(file: IO[bytes]) -> bool:
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    file.seek(0)
    return file.read(_NPY_HEADER_BYTES) == _npy_header(shape, dtype)


class VectorFormat(NamedTuple):
    write: Callable[[Path, Iterable[Embedding]], None]
    read: Callable[[IO[bytes]], Iterator[Embedding]]
    is_ours: Callable[[IO[bytes]], bool]
    """Whether a file is just as `write` left it."""


_HDF5 = VectorFormat(_write_hdf5, _read_hdf5, _is_our_hdf5)
_PARQUET = VectorFormat(_write_parquet, _read_parquet, _is_our_parquet)
_FORMATS = {
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".jsonl": VectorFormat(_write_jsonl, _read_jsonl, _is_our_jsonl),
    ".parquet": _PARQUET,
}
SENTENCE_FORMATS = _FORMATS | {
    ".parquet": _PARQUET._replace(write=functools.partial(_write_parquet, sentences=True)),
    ".npy": VectorFormat(_write_npy, _read_npy, _is_our_npy),
}


def vector_format(path: Name, sentences: bool = False) -> VectorFormat:
    """With `sentences`, every text has exactly one vector, which allows simpler files."""
    formats = SENTENCE_FORMATS if sentences else _FORMATS
    if found := formats.get(Path(path).suffix.lower()):
        return found
    also = "" if sentences else ", or for sentence vectors .npy"
    raise InputError(f"{path}: a file of vectors must end in one of {', '.join(formats)}{also}.")
