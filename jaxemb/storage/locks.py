"""Keeping a second job out of a folder, on this machine or on any other.

The owner is whoever creates a small file, which only one can do, and rewrites it every few
seconds. A newcomer that sees it change is refused, and one that sees it stand still takes over.
Within one machine a lock answers at once.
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

FLOCK_FILE, LOCK_FILE = ".lock", ".claim"
_RENEWALS = 12  # in the time that a claim takes to lapse


def _lapse_seconds() -> float:
    given = os.environ.get("JAXEMB_CLAIM_SECONDS", "60")
    if not given.isdecimal() or not int(given):
        raise ConfigError(f"JAXEMB_CLAIM_SECONDS must be a whole number from 1, not '{given}'.")
    return int(given)


def _this_machine() -> str:
    """The host's name and its boot's id, since containers and cloned machines share names."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"


class FolderLock:
    """Holds a folder for the length of a `with` block. If it made the folder in vain, that goes."""

    def __init__(self, folder: epath.Path, name: str = LOCK_FILE):
        self._folder, self._name, self._path = folder, name, str(folder / name)
        self._store, self._lapse = filesystem(folder), _lapse_seconds()
        self._id = uuid.uuid4().hex
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="claim", daemon=True)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack, storage_errors(f"Cannot write {self._folder}"):
            stack.enter_context(folder_for_writing(self._folder))
            is_locked = self._lock(stack)
            self._take(is_locked)
            if not is_remote(self._folder):
                stack.callback(Path(self._folder, FLOCK_FILE).unlink, missing_ok=True)
            stack.callback(self._give_up)
            self._renewing.start()
            self._release = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewing.join()
        with _tolerating_outages():
            self._release.close()

    def check(self) -> None:
        """Call before changing the folder: a job that stood still for long may have lost it."""
        with storage_errors(f"Cannot read {self._folder}"):
            found = self._read()
        if found is None:
            raise InputError(f"{self._folder} was removed, or another jaxemb has run in it.")
        if not self._is_own(found):
            raise self._in_use(found)

    def is_held(self) -> bool:
        """Whether a live job has the folder. Unless a lock tells, this waits for a renewal."""
        if (found := self._read()) is None:
            return False
        with contextlib.ExitStack() as stack:
            try:
                if found.get("machine") == _this_machine() and self._lock(stack):
                    return False
            except InputError:
                return True
        return bool(self._renewal(found, 3 * found.get("lapse", self._lapse) / _RENEWALS))

    def _in_use(self, owner: dict[str, Any]) -> InputError:
        where = f", as process {owner.get('process')} on {owner.get('host')}" if owner else ""
        return InputError(f"{self._folder} is in use: another jaxemb is running in it{where}.")

    def _read(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._store.cat_file(self._path))
        except FileNotFoundError:
            return None
        except ValueError:  # caught in the middle of a renewal
            return {}

    def _content(self) -> bytes:
        owner = {"host": socket.gethostname(), "process": os.getpid(), "machine": _this_machine()}
        claim = {"id": self._id, **owner, "time": time.time(), "lapse": self._lapse}
        return json.dumps(claim).encode()

    def _write(self) -> None:
        self._store.pipe_file(self._path, self._content())

    def _create(self) -> bool:
        """Write the claim only if there is none, which the store decides in one step."""
        try:
            if is_remote(self._folder):
                self._store.pipe_file(self._path, self._content(), mode="create")
            else:
                with Path(self._path).open("xb") as file:
                    file.write(self._content())
        except FileExistsError:
            return False
        return True

    def _is_own(self, found: dict[str, Any] | None) -> bool:
        """A claim that cannot be parsed is in the middle of a renewal by its owner."""
        return found is not None and found.get("id", self._id) == self._id

    def _give_up(self) -> None:
        if self._is_own(self._read()):
            self._store.rm_file(self._path)

    def _lock(self, stack: contextlib.ExitStack) -> bool:
        """Take the file lock, which the system frees however we end. False if there is none."""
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

    def _outwait(self, found: dict[str, Any]) -> None:
        """Return once another job's claim has lapsed or gone. Raise if it is renewed."""
        lapse = found.get("lapse", self._lapse)
        beat, left = lapse / _RENEWALS, lapse - max(time.time() - found.get("time", time.time()), 0)
        # However old it looks, watch for a few renewals, since two machines' clocks may differ.
        seconds = max(left, 3 * beat)
        say(f"{self._folder} is claimed. Waiting up to {seconds:.0f} s to see if the claim lapses.")
        if renewed := self._renewal(found, seconds):
            raise self._in_use(renewed)

    def _renewal(self, found: dict[str, Any], seconds: float) -> dict[str, Any] | None:
        """The claim, if its owner renews it within so many seconds."""
        beat, deadline = found.get("lapse", self._lapse) / _RENEWALS, time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(min(beat, 1))
            if (now := self._read()) is None:
                return None
            if now != found:
                return now or found
        return None

    def _take(self, is_locked: bool) -> None:
        while not self._create():
            found = self._read()
            if found is None:  # its owner has just finished
                continue
            if found.get("id") == self._id:  # the client repeated a request that had got through
                return
            is_known_dead = is_locked and found.get("machine") == _this_machine()
            if not is_known_dead:
                self._outwait(found)
            if self._replace(found, is_locked):
                return

    def _replace(self, lapsed: dict[str, Any], is_locked: bool) -> bool:
        """Several jobs may have seen a claim lapse, so a second claim gives them turns."""
        turn = FolderLock(self._folder, f"{self._name}-next")
        turn._take(is_locked)
        try:
            if self._read() != lapsed:
                return False
            self._write()
            return True
        finally:
            turn._give_up()

    def _renew(self) -> None:
        while not self._released.wait(self._lapse / _RENEWALS):
            with _tolerating_outages():
                if not self._is_own(self._read()):
                    return
                self._write()


@contextlib.contextmanager
def _tolerating_outages() -> Iterator[None]:
    """Ignore a failure of the disk or bucket. If it lasts, the job's own writes report it."""
    try:
        yield
    except Exception as error:
        if not storage_failure(error):
            raise
