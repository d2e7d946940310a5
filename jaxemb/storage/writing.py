"""Atomic writes: a file or a folder appears under its name only once it is complete."""

import contextlib
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from etils import epath

from jaxemb.errors import InputError
from jaxemb.storage.locks import LOCK_FILE, FolderLock
from jaxemb.storage.paths import (
    Name,
    filesystem,
    folder_for_writing,
    is_remote,
    list_folder,
    locate,
    storage_errors,
)

_UPLOADING = "_uploading"  # marks a folder that is filled file by file, until it is whole
_STAGING_NAME = re.compile(r"\..*\.\w{8}\.tmp", re.DOTALL)
_TEMPORARY_NAME = re.compile(rf"{re.escape(LOCK_FILE)}(-next)*|{_STAGING_NAME.pattern}", re.DOTALL)
_own_staging: set[Path] = set()


def writing(path: Name) -> contextlib.AbstractContextManager[None]:
    """Turn a failure of the disk or the bucket into one line that names the path."""
    return storage_errors(f"Cannot write {path}")


def follow_links(name: Name) -> epath.Path:
    """An output that is a symbolic link is written where it points, and the link stays."""
    path = locate(name)
    return locate(Path(path).resolve()) if Path(path).is_symlink() else path


def check_writable(name: Name) -> None:
    """Refuse an output that cannot be written. Call it before the work."""
    path = follow_links(name)
    with writing(name):
        if is_remote(path):
            inside = "/.probe" if path.is_dir() else ""
            probe = locate(f"{path}{inside}.{uuid.uuid4().hex[:8]}.tmp")
            probe.write_bytes(b"")
            probe.unlink()
            return
        if _is_write_protected(Path(path)):
            raise InputError(f"{name} is write-protected. Allow writing, or choose another output.")
        # Only an attempt reveals read-only mounts, quotas and access lists.
        existing = next(folder for folder in Path(path).absolute().parents if folder.exists())
        with _staging_folder(Path(path) if path.is_dir() else existing, path.name):
            pass


def _is_write_protected(path: Path) -> bool:
    """The mode counts even for root, whom the system would let write."""
    return path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def check_unused(name: Name) -> None:
    """Refuse a new output whose name is taken, or that cannot be written."""
    with writing(name):
        _check_is_new(locate(name))
    check_writable(name)


def _check_is_new(path: epath.Path) -> None:
    if is_remote(path) and (path / _UPLOADING).exists():
        return
    if path.exists() and (not path.is_dir() or folder_contents(path)):
        raise _already_exists(path)


def _already_exists(path: Name) -> InputError:
    return InputError(f"{path} already exists. Choose another name, or delete it first.")


def folder_contents(folder: epath.Path) -> set[str]:
    """The names in a folder, without those that we keep there only while writing."""
    names = (Path(child).name for child in list_folder(folder))
    return {name for name in names if not _TEMPORARY_NAME.fullmatch(name)}


def check_uploaded(folder: epath.Path) -> None:
    if (folder / _UPLOADING).is_file():
        raise InputError(
            f"{folder} was not written to the end. Run the command that made it again."
        )


@contextlib.contextmanager
def new_file(name: Name) -> Iterator[Path]:
    """A local name to write, which becomes `name` once it is complete, and replaces nothing."""
    check_unused(name)
    with staged(follow_links(name), replace=False) as temporary:
        yield temporary


@contextlib.contextmanager
def new_folder(name: Name) -> Iterator[Path]:
    """As `new_file`, for a folder to fill. An empty folder that is there already is used."""
    with new_file(name) as folder:
        folder.mkdir()
        yield folder


def write_files(folder: Name, files: Mapping[str, str]) -> None:
    """Each file appears whole, and in the order given."""
    for name, text in files.items():
        with staged(locate(folder) / name) as temporary:
            temporary.write_bytes(text.encode("utf-8", "backslashreplace"))


@contextlib.contextmanager
def staged(name: Name, within: epath.Path | None = None, replace: bool = True) -> Iterator[Path]:
    """Give a temporary local name for a file or a folder. Success moves it to `name`.

    Unless that is in a bucket, the temporary name is beside it, or `within` another folder.
    """
    path = locate(name)
    publish = _upload if is_remote(path) else _move
    if is_remote(path):
        where = Path(tempfile.gettempdir())
    else:
        where = Path(within or (path if path.is_dir() else path.parent))
    with writing(path), folder_for_writing(path.parent), _staging_folder(where, path.name) as own:
        temporary = own / (path.name or "folder")
        yield temporary
        try:
            publish(temporary, path, replace)
        except FileExistsError:  # another job was quicker
            raise _already_exists(path) from None


@contextlib.contextmanager
def _staging_folder(parent: Path, name: str) -> Iterator[Path]:
    folder = parent.absolute() / f".{name}.{uuid.uuid4().hex[:8]}.tmp"
    _own_staging.add(folder)
    try:
        folder.mkdir(mode=0o700)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _own_staging.discard(folder)


def remove_own_staging() -> None:
    """For a process that is about to exit without running its `finally` blocks."""
    for folder in list(_own_staging):
        shutil.rmtree(folder, ignore_errors=True)


def remove_staged(folder: epath.Path) -> None:
    """Clear away what killed processes were staging in a folder that we have locked."""
    if is_remote(folder):
        return
    for path in Path(folder).iterdir():
        if _STAGING_NAME.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def _move(temporary: Path, path: epath.Path, replace: bool) -> None:
    # Without fsync, a machine that loses power can keep the new name and lose the content.
    for file in filter(Path.is_file, [temporary, *temporary.rglob("*")]):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    target = Path(path)
    if temporary.is_dir() and target.is_dir():
        _fill_folder(temporary, path)
        return
    if temporary.is_file() and not replace:
        target.touch(exist_ok=False)  # of several jobs, only one can create the name
    elif temporary.is_file() and target.is_file():
        _copy_permissions(target, temporary)
    temporary.replace(target)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    # Only root may give a file away, and some file systems have neither owners nor modes.
    with contextlib.suppress(PermissionError):
        new.chmod(stat.S_IMODE(status.st_mode))
    with contextlib.suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)


def _fill_folder(temporary: Path, folder: epath.Path) -> None:
    """A user's folder is not replaced: it may be private, a mount point or a shell's folder."""
    mark = Path(folder, _UPLOADING)
    mark.touch(exist_ok=False)
    if folder_contents(folder) != {_UPLOADING}:
        mark.unlink()
        raise _already_exists(folder)
    for child in list(temporary.iterdir()):
        child.replace(Path(folder, child.name))
    mark.unlink()


def _upload(temporary: Path, path: epath.Path, replace: bool) -> None:
    store = filesystem(path)
    if temporary.is_file():  # an object appears atomically
        store.put_file(str(temporary), str(path), mode="overwrite" if replace else "create")
        return
    with FolderLock(path) as lock:
        _check_is_new(path)
        (path / _UPLOADING).write_bytes(b"")
        for leftover in folder_contents(path) - {_UPLOADING}:  # of an upload that was cut short
            (path / leftover).rmtree()
        for file in filter(Path.is_file, temporary.rglob("*")):
            store.put_file(str(file), str(path / file.relative_to(temporary)))
        lock.check()
        (path / _UPLOADING).unlink()
