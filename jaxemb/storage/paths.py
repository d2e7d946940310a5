"""One kind of path, whether it is on this machine or in a bucket.

It is etils' `epath.Path`, as in Orbax. Never turn one into a `pathlib.Path` or call its
`resolve`: both make a local name of gs://bucket.
"""

import contextlib
import importlib.util
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import fsspec
from etils import epath

from jaxemb.errors import JaxembError, first_line

Name = str | os.PathLike[str]

_REMOTE = ("gs://", "s3://", "az://", "hf://")
_DRIVERS = {"gs://": ("gcsfs", "gcs"), "s3://": ("s3fs", "s3")}  # each with our extra
_CLIENT_LIBRARIES = ("gcsfs", "s3fs", "aiohttp", "aiobotocore", "botocore", "google")

# Other machines write to the same folders, so a remembered listing would go stale.
for _protocol in ("gcs", "s3"):
    fsspec.config.conf.setdefault(_protocol, {}).setdefault("use_listings_cache", False)
# Or epath would reach buckets through TensorFlow wherever that happens to be installed.
os.environ.setdefault("EPATH_USE_TF", "false")


def is_remote(name: Name) -> bool:
    return os.fspath(name).startswith(_REMOTE)


def locate(name: Name) -> epath.Path:
    """The path that a user's name stands for."""
    for prefix, (driver, extra) in _DRIVERS.items():
        if os.fspath(name).startswith(prefix) and not importlib.util.find_spec(driver):
            raise JaxembError(f"{name} needs {driver}: install jaxemb's '{extra}' extra.")
    return epath.Path(name).expanduser()


def absolute(name: Name) -> epath.Path:
    """The same place for a process that has another current folder."""
    path = locate(name)
    return path if is_remote(path) else path.resolve()


def filesystem(name: Name) -> fsspec.AbstractFileSystem:
    """For what a path cannot do, such as reading a range or copying a folder."""
    return fsspec.filesystem(str(locate(name)).partition("://")[0] if is_remote(name) else "file")


def open_binary(name: Name) -> io.BufferedReader:
    path = locate(name)
    if is_remote(path):
        return io.BufferedReader(filesystem(path).open(str(path), "rb"))
    return Path(path).open("rb")


def read_ranges(ranges: Sequence[tuple[str, int, int | None]]) -> list[bytes]:
    """The bytes of each file from a start to an end. From a bucket, all are fetched at once."""
    if not ranges:
        return []
    paths, starts, ends = map(list, zip(*ranges, strict=True))
    found = filesystem(paths[0]).cat_ranges(paths, starts, ends)
    if failures := [content for content in found if isinstance(content, Exception)]:
        raise failures[0]
    return found


@contextlib.contextmanager
def on_this_machine(path: epath.Path) -> Iterator[Path]:
    """For libraries that read only local files: a file, or the files right in a folder."""
    if not is_remote(path):
        yield Path(path)
        return
    store = filesystem(path)
    with tempfile.TemporaryDirectory() as temporary:
        copy, is_folder = Path(temporary, path.name), path.is_dir()
        if is_folder:
            copy.mkdir()
        for name in store.find(str(path), maxdepth=1):
            if not name.endswith("/"):  # some tools store an empty object for a folder
                store.get_file(name, str(copy / Path(name).name if is_folder else copy))
        yield copy


def storage_failure(error: BaseException) -> str | None:
    """Why a disk or a bucket failed, or None if the error is about something else."""
    if isinstance(error, OSError):
        return os.strerror(error.errno) if error.errno else first_line(error)
    is_from_client = type(error).__module__.partition(".")[0] in _CLIENT_LIBRARIES
    return first_line(error) if is_from_client else None
