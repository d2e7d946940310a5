"""Things that jaxemb stores: written whole or not at all, and marked with a format version."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from jaxemb.errors import InputError, first_line
from jaxemb.formats.decoding import read_json, read_text


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


@contextlib.contextmanager
def writing(path: epath.PathLike) -> Iterator[None]:
    """Report a failure to write as the user's to mend."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else first_line(error)
        raise InputError(f"Cannot write {path}: {reason}.") from None


@contextlib.contextmanager
def staged(path: Path, within: Path | None = None) -> Iterator[Path]:
    """Give a temporary name, beside `path` or `within` a folder. Success renames it to `path`."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".tmp", f".{path.name}.", within or path.parent) as holder:
            temporary = Path(holder, path.name)
            yield temporary
            _flush_to_disk(temporary)
            temporary.replace(path)


def _flush_to_disk(path: Path) -> None:
    """Without this, a machine that loses power can keep the new name and lose the content."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def remove_staged(folder: Path) -> None:
    """Clear away what killed processes were staging in a folder that we hold the lock on."""
    for leftover in folder.glob(".*.tmp"):
        shutil.rmtree(leftover, ignore_errors=True)


def check_unused(path: epath.PathLike) -> None:
    if is_remote(path):
        raise InputError(f"Cannot write {path}: write to a local folder, then copy it.")
    found = Path(path).expanduser()
    if found.exists() and (not found.is_dir() or any(found.iterdir())):
        raise InputError(f"{path} already exists. Choose another name, or delete it first.")


@contextlib.contextmanager
def new_folder(path: epath.PathLike) -> Iterator[Path]:
    """A folder that appears at `path` only once it is complete, and replaces nothing."""
    check_unused(path)
    with staged(Path(path).expanduser().resolve()) as folder:
        folder.mkdir()
        yield folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of a folder. The system frees the lock however we end."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{folder} is in use: another jaxemb is running in it.") from None
        except OSError:
            pass  # Some cluster file systems have no locks, and that must not stop a job.
        yield


def write_files(folder: epath.PathLike, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        data = text.encode("utf-8", "backslashreplace")
        if is_remote(folder):  # an object in a bucket appears whole
            epath.Path(folder, name).write_bytes(data)
        else:
            with staged(Path(folder, name)) as temporary:
                temporary.write_bytes(data)


def read_files(folder: epath.PathLike, names: Iterable[str]) -> dict[str, str]:
    """The contents of those of the named files that exist."""
    paths = {name: epath.Path(folder, name) for name in names}
    return {name: read_text(path) for name, path in paths.items() if path.exists()}


def manifest(version: int, **content: Any) -> str:
    return json.dumps({"format_version": version, **content}, indent=2) + "\n"


def read_manifest(path: epath.PathLike, version: int, *keys: str) -> dict[str, Any]:
    """Read what `manifest` wrote, which must hold `keys`, in a format that we know."""
    content = read_json(path)
    found = content.get("format_version")
    if isinstance(found, int) and found > version:
        raise InputError(
            f"{path} has format version {found}, and this jaxemb reads up to {version}."
            " Upgrade jaxemb."
        )
    if found != version or any(key not in content for key in keys):
        raise InputError(f"{path} is damaged, or was not written by jaxemb.")
    return content
