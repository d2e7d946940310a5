"""Parquet tables."""

from collections.abc import Callable, Iterator

from jaxemb.errors import InputError, JaxembError, first_line
from jaxemb.formats.layouts.base import Layout
from jaxemb.formats.tables import Record
from jaxemb.storage.paths import Name, open_binary


def parquet_records(
    path: Name, choose: Callable[[list[str]], list[str]] = list
) -> Iterator[Record]:
    """Reads only the columns that `choose` picks from the names."""
    import pyarrow.parquet

    try:
        with open_binary(path) as file:
            table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
            batches = table.iter_batches(1024, columns=choose(table.schema_arrow.names))
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", row)
    except JaxembError:
        raise
    except Exception as error:  # damage also shows up as Python's own errors, such as in decoding
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}.") from None


PARQUET = Layout(
    "parquet", lambda file, request: parquet_records(file.path, request.choose), (".parquet",)
)
