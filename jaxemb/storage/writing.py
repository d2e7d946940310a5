"""Writing files and folders so that they count only once they are whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from etils import epath

from jaxemb.errors import InputError
from jaxemb.storage.paths import Name, filesystem, is_remote, locate, storage_failure

_UPLOADING = "_uploading"  # a bucket cannot rename, so this marks a folder until it is whole


@contextlib.contextmanager
def writing(path: Name) -> Iterator[None]:
    """Turn a failure of the disk or the bucket into one line that names the path."""
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:
        if reason := storage_failure(error):
            raise InputError(f"Cannot write {path}: {reason}.") from None
        raise


def make_folder(folder: epath.Path) -> None:
    """A bucket has no folders to make: its objects' names imply them."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def staged(name: Name, within: epath.Path | None = None) -> Iterator[Path]:
    """Give a temporary local name for a file or a folder. Success moves it to `name`.

    Unless that is in a bucket, the temporary name is beside it, or `within` another folder.
    """
    path = locate(name)
    with writing(path):
        make_folder(path.parent)
        where = None if is_remote(path) else within or path.parent
        with tempfile.TemporaryDirectory(".tmp", f".{path.name}.", where) as holder:
            temporary = Path(holder, path.name)
            yield temporary
            (_upload if is_remote(path) else _rename)(temporary, path)


def _rename(temporary: Path, path: epath.Path) -> None:
    # Without fsync, a machine that loses power can keep the new name and lose the content.
    for file in filter(Path.is_file, [temporary, *temporary.rglob("*")]):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    temporary.replace(path)


def _upload(temporary: Path, path: epath.Path) -> None:
    store = filesystem(path)
    if temporary.is_file():  # an object appears whole
        store.put_file(str(temporary), str(path))
        return
    if (path / _UPLOADING).exists():
        path.rmtree()
    store.pipe_file(str(path / _UPLOADING), b"")
    for file in filter(Path.is_file, temporary.rglob("*")):
        store.put_file(str(file), str(path / file.relative_to(temporary)))
    (path / _UPLOADING).unlink()


def check_uploaded(folder: epath.Path) -> None:
    if is_remote(folder) and (folder / _UPLOADING).exists():
        raise InputError(
            f"{folder} was not written to the end. Run the command that made it again."
        )


def remove_staged(folder: epath.Path) -> None:
    """Clear away what killed processes were staging in a folder that we have claimed."""
    for leftover in () if is_remote(folder) else Path(folder).glob(".*.tmp"):
        shutil.rmtree(leftover, ignore_errors=True)


def check_unused(name: Name) -> None:
    path = locate(name)
    with writing(path):
        is_used = path.exists() and (not path.is_dir() or any(path.iterdir()))
        if is_used and not (path / _UPLOADING).exists():
            raise InputError(f"{name} already exists. Choose another name, or delete it first.")


@contextlib.contextmanager
def new_folder(name: Name) -> Iterator[Path]:
    """A local folder to fill, which becomes `name` once it is complete, and replaces nothing."""
    check_unused(name)
    with staged(name if is_remote(name) else Path(locate(name)).resolve()) as folder:
        folder.mkdir()
        yield folder


def write_files(folder: Name, files: Mapping[str, str]) -> None:
    """Each file appears whole, and in the order given."""
    for name, text in files.items():
        with staged(locate(folder) / name) as temporary:
            temporary.write_bytes(text.encode("utf-8", "backslashreplace"))
