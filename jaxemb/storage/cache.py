"""Where jaxemb keeps what it can make again, and the cap on that folder's size.

An entry is a file or a folder right under one of the `_KINDS`. Each process lists the entries
that it uses in a file under `in-use/`, and holds a lock on that file, which the system frees
however the process ends. So a list that can be locked is that of a dead process.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from jaxemb.errors import ConfigError

_DEFAULT_GIGABYTES = 20
# The names that we give entries. Nothing else is removed, whatever folder JAXEMB_CACHE names.
_KINDS = {
    "compiled": re.compile(r".+-[0-9a-f]{64}-(cache|atime)"),
    "features": re.compile(r"[0-9a-f]{32}\.npy"),
    "tables": re.compile(r"[0-9a-f]{32}"),  # which only release 592403b wrote
}
_STAGED = re.compile(r"\.([0-9a-f]{32}\.npy)\.\w+\.tmp")  # the entry named, while it is written
_IN_USE = "in-use"


class _Entry(NamedTuple):
    """Sorts in the order of removal."""

    is_whole: bool
    last_used: float
    size: int
    name: str
    """Its name in the lists of what is in use."""
    path: Path


def hash_json(content: object) -> str:
    """A name for some content, by which what was stored from it is recognized later."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def cache_folder(*parts: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxemb")
    return Path(os.environ.get("JAXEMB_CACHE") or default, *parts).expanduser().absolute()


def _max_bytes() -> float:
    given = os.environ.get("JAXEMB_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    if not re.fullmatch(r"[0-9]*\.?[0-9]+|inf", given):
        raise ConfigError(f"JAXEMB_CACHE_GB must be a number, as in 20, or inf, not '{given}'.")
    return float(given) * 1e9


def use_entry(kind: str, name: str, size: int = 0) -> Path:
    """The path of an entry, which will not be removed while this process lives.

    If the entry is not there yet, room is made for `size` bytes, and the caller writes it.
    """
    path = cache_folder(kind, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _guarded():
        lock = _lock_of_process(cache_folder(_IN_USE), os.getpid())
        with Path(lock.lock_file).with_suffix(".txt").open("a") as file:
            file.write(f"{name}\n")
    if path.exists():
        with contextlib.suppress(PermissionError):  # another user's, in a shared cache
            os.utime(path)
    else:
        trim(room=size)
    return path


def trim(room: int = 0) -> None:
    """Remove the entries that were used longest ago, until `room` more bytes fit under the cap."""
    limit = _max_bytes()
    if not cache_folder().is_dir():
        return
    with _guarded():
        entries = sorted(_entries())
        in_use = set(_names_in_use())
        excess = sum(entry.size for entry in entries) + room - limit
        # What a killed process left half written is removed even if there is room.
        for entry in entries:
            if entry.name not in in_use and (excess > 0 or not entry.is_whole):
                with contextlib.suppress(OSError):
                    remove = shutil.rmtree if entry.path.is_dir() else Path.unlink
                    remove(entry.path)
                    excess -= entry.size


def enable_compilation_cache() -> None:
    """Have JAX keep compiled programs for the next start. A user's own settings win."""
    folder = cache_folder("compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        trim()
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _guarded() -> filelock.BaseFileLock:
    """Keeps one process from removing an entry just as another begins to use it."""
    return filelock.FileLock(cache_folder(_IN_USE, "guard"))


@functools.cache
def _lock_of_process(folder: Path, process: int) -> filelock.BaseFileLock:
    lock = filelock.FileLock(folder / f"{process}-{uuid.uuid4().hex}.lock", thread_local=False)
    lock.acquire()
    return lock


def _names_in_use() -> Iterator[str]:
    """Also clears away the lists of processes that have ended."""
    for listing in list(cache_folder(_IN_USE).glob("*-*.txt")):
        lock = listing.with_suffix(".lock")
        try:
            with filelock.FileLock(lock, blocking=False):
                listing.unlink()
            lock.unlink(missing_ok=True)
        except OSError:  # the lock is held, or is another user's
            yield from listing.read_text().split()


def _entries() -> Iterator[_Entry]:
    for kind, ours in _KINDS.items():
        for path in cache_folder(kind).glob("*"):
            staged = _STAGED.fullmatch(path.name)
            if not staged and not ours.fullmatch(path.name):
                continue
            with contextlib.suppress(FileNotFoundError):  # renamed since it was listed
                files = [file.stat() for file in (path, *path.rglob("*")) if file.is_file()]
                # JAX only reads a compiled program again, so its time of access counts too.
                last_used = max([path.stat().st_mtime, *(file.st_atime for file in files)])
                size = sum(file.st_size for file in files)
                name = staged[1] if staged else path.name
                yield _Entry(not staged, last_used, size, name, path)
