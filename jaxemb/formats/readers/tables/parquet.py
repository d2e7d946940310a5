"""Parquet tables."""

import re
from collections.abc import Callable, Iterator

from jaxemb.formats.decoding import parse_json_object, parser_errors
from jaxemb.formats.readers.file_format import FileFormat
from jaxemb.formats.records import Record, check_distinct
from jaxemb.storage.paths import open_binary

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # an unnamed index, which is no column


def parquet_records(path: str, choose: Callable[[list[str]], list[str]] = list) -> Iterator[Record]:
    """Reads only the columns that `choose` picks from the names."""
    import pyarrow.parquet

    with parser_errors(path, "Parquet"), open_binary(path) as file:
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        names = [name for name in table.schema_arrow.names if not _PANDAS_INDEX.fullmatch(name)]
        used = choose(names)
        check_distinct(used, path)
        batches = table.iter_batches(1024, columns=used)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(f"{path}, row {number}", row)


def class_names(source: str, column: str) -> tuple[str, ...]:
    """Hugging Face saves a `ClassLabel` as numbers, and their names in the file's metadata."""
    if not source.lower().endswith(PARQUET.suffixes):
        return ()
    import pyarrow.parquet

    with open_binary(source) as file:
        metadata = pyarrow.parquet.read_schema(file).metadata or {}
    described = parse_json_object(metadata.get(b"huggingface", b"{}").decode(), source)
    match described.get("info", {}).get("features", {}).get(column):
        case {"names": names} | {"feature": {"names": names}} | [{"names": names}]:
            return tuple(map(str, names))
    return ()


PARQUET = FileFormat(
    "parquet", lambda file, request: parquet_records(file.path, request.choose), (".parquet",)
)
