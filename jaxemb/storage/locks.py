"""A lock that keeps a second job out of a folder, on this machine or on any other.

The owner is whoever creates the lock file, which only one job can do, and it rewrites that file
every few seconds as a heartbeat. Another job that sees the file change is refused, and one that
sees it expire takes over. Within one machine, the system's `flock` answers without that wait.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import filelock
from etils import epath

from jaxemb.errors import ConfigError, InputError
from jaxemb.progress import say
from jaxemb.storage.paths import (
    filesystem,
    folder_for_writing,
    is_remote,
    storage_errors,
    storage_failure,
)

LOCK_FILE = ".claim"
FLOCK_FILE = ".lock"
_HEARTBEATS = 12  # in the time that a lock takes to expire

Owner = dict[str, Any]
"""What a lock file says about the job that wrote it."""


def _expiry_seconds() -> int:
    given = os.environ.get("JAXEMB_CLAIM_SECONDS", "60")
    if not given.isdecimal() or not int(given):
        raise ConfigError(f"JAXEMB_CLAIM_SECONDS must be a whole number from 1, not '{given}'.")
    return int(given)


def _this_machine() -> str:
    """The host's name and its boot's id, since containers and cloned machines share names."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"


class FolderLock:
    """Locks a folder during a `with` block. A folder that it made goes again if it stays empty."""

    def __init__(self, folder: epath.Path, name: str = LOCK_FILE):
        self._folder = folder
        self._path = str(folder / name)
        self._store = filesystem(folder)
        self._expiry = _expiry_seconds()
        self._id = uuid.uuid4().hex
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._renew, name="lock", daemon=True)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack, storage_errors(f"Cannot write {self._folder}"):
            stack.enter_context(folder_for_writing(self._folder))
            has_flock = self._take_flock(stack)
            self._take(has_flock)
            if not is_remote(self._folder):
                stack.callback(Path(self._folder, FLOCK_FILE).unlink, missing_ok=True)
            stack.callback(self._give_up)
            self._heartbeat.start()
            self._release = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat.join()
        with _tolerating_outages():
            self._release.close()

    def check(self) -> None:
        """Call before changing the folder: a job that stalled for long may have lost it."""
        with storage_errors(f"Cannot read {self._folder}"):
            found = self._read()
        if found is None:
            raise InputError(f"{self._folder} was removed, or another jaxemb has run in it.")
        if not self._is_own(found):
            raise self._in_use(found)

    def is_held(self) -> bool:
        """Whether a live job has the folder. Unless `flock` tells, this waits for a heartbeat."""
        found = self._read()
        if found is None:
            return False
        with contextlib.ExitStack() as stack:
            try:
                if found.get("machine") == _this_machine() and self._take_flock(stack):
                    return False
            except InputError:
                return True
        return bool(self._wait_for_heartbeat(found, 3 * self._interval(found)))

    def _in_use(self, owner: Owner) -> InputError:
        where = f", as process {owner.get('process')} on {owner.get('host')}" if owner else ""
        return InputError(f"{self._folder} is in use: another jaxemb is running in it{where}.")

    def _read(self) -> Owner | None:
        try:
            return json.loads(self._store.cat_file(self._path))
        except FileNotFoundError:
            return None
        except ValueError:  # its owner is rewriting it
            return {}

    def _content(self) -> bytes:
        owner = {"host": socket.gethostname(), "process": os.getpid(), "machine": _this_machine()}
        content = {"id": self._id, **owner, "time": time.time(), "lapse": self._expiry}
        return json.dumps(content).encode()

    def _create(self) -> bool:
        """Write the lock file only if there is none, which the store decides atomically."""
        try:
            if is_remote(self._folder):
                self._store.pipe_file(self._path, self._content(), mode="create")
            else:
                with Path(self._path).open("xb") as file:
                    file.write(self._content())
        except FileExistsError:
            return False
        return True

    def _is_own(self, found: Owner | None) -> bool:
        """A lock file that cannot be parsed is being rewritten by its owner."""
        return found is not None and found.get("id", self._id) == self._id

    def _give_up(self) -> None:
        if self._is_own(self._read()):
            self._store.rm_file(self._path)

    def _take_flock(self, stack: contextlib.ExitStack) -> bool:
        """Take the lock that the system frees however we end. False if there is no such lock."""
        if is_remote(self._folder):
            return False
        lock = filelock.FileLock(
            self._folder / FLOCK_FILE,
            blocking=False,
            fallback_to_soft=False,
            preserve_lock_file=True,
        )
        try:
            stack.enter_context(lock)
        except filelock.Timeout:
            raise self._in_use(self._read() or {}) from None
        except (OSError, NotImplementedError):  # some cluster file systems have no locks
            return False
        return True

    def _interval(self, owner: Owner) -> float:
        """The seconds between that owner's heartbeats."""
        return owner.get("lapse", self._expiry) / _HEARTBEATS

    def _wait_for_expiry(self, found: Owner) -> None:
        """Return once another job's lock has expired or gone. Raise if it is renewed."""
        age = max(time.time() - found.get("time", time.time()), 0)
        # However old it looks, watch for a few heartbeats, since two machines' clocks may differ.
        seconds = max(found.get("lapse", self._expiry) - age, 3 * self._interval(found))
        say(f"{self._folder} is locked. Waiting up to {seconds:.0f} s to see if the lock expires.")
        if renewed := self._wait_for_heartbeat(found, seconds):
            raise self._in_use(renewed)

    def _wait_for_heartbeat(self, found: Owner, seconds: float) -> Owner | None:
        """The owner, if it renews its lock within so many seconds."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(min(self._interval(found), 1))
            now = self._read()
            if now is None:
                return None
            if now != found:
                return now or found
        return None

    def _take(self, has_flock: bool) -> None:
        while not self._create():
            found = self._read()
            if found is None:  # its owner has just finished
                continue
            if found.get("id") == self._id:  # the client repeated a request that had got through
                return
            is_known_dead = has_flock and found.get("machine") == _this_machine()
            if not is_known_dead:
                self._wait_for_expiry(found)
            if self._replace(found, has_flock):
                return

    def _replace(self, expired: Owner, has_flock: bool) -> bool:
        """Several jobs may have seen a lock expire, so a second lock makes them take turns."""
        turn = FolderLock(self._folder, f"{Path(self._path).name}-next")
        turn._take(has_flock)
        try:
            if self._read() != expired:
                return False
            self._store.pipe_file(self._path, self._content())
            return True
        finally:
            turn._give_up()

    def _renew(self) -> None:
        while not self._released.wait(self._expiry / _HEARTBEATS):
            with _tolerating_outages():
                if not self._is_own(self._read()):
                    return
                self._store.pipe_file(self._path, self._content())


@contextlib.contextmanager
def _tolerating_outages() -> Iterator[None]:
    """Ignore a failure of the disk or bucket. If it lasts, the job's own writes report it."""
    try:
        yield
    except Exception as error:
        if not storage_failure(error):
            raise
