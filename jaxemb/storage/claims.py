"""Keeping a second job out of a folder, on this machine or on any other.

The owner rewrites a small file every few seconds. A newcomer that sees it change is refused,
and one that sees it stand still takes over. Within one machine a lock answers at once.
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
from jaxemb.storage.paths import filesystem, is_remote, storage_failure
from jaxemb.storage.writing import make_folder, writing

LOCK, CLAIM = ".lock", ".claim"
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


class Claim:
    """Holds a folder for the length of a `with` block."""

    def __init__(self, folder: epath.Path):
        self._folder, self._path = folder, str(folder / CLAIM)
        self._store, self._lapse = filesystem(folder), _lapse_seconds()
        self._id = uuid.uuid4().hex
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="claim", daemon=True)
        self._taken_by: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack, writing(self._folder):
            make_folder(self._folder)
            self._take(self._lock(stack))
            self._unlock = stack.pop_all()
        self._renewing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewing.join()
        with self._unlock, _tolerating_outages():
            if not self._rival():
                self._store.rm_file(self._path)

    def check(self) -> None:
        """Call before changing the folder: a job that stood still for long may have lost it."""
        if self._taken_by:
            raise self._in_use(self._taken_by)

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

    def _write(self) -> None:
        owner = {"host": socket.gethostname(), "process": os.getpid(), "machine": _this_machine()}
        claim = {"id": self._id, **owner, "time": time.time(), "lapse": self._lapse}
        self._store.pipe_file(self._path, json.dumps(claim).encode())

    def _rival(self) -> dict[str, Any] | None:
        found = self._read()
        return found if found and found.get("id") != self._id else None

    def _lock(self, stack: contextlib.ExitStack) -> bool:
        """Take the file lock, which the system frees however we end. False if there is none."""
        if is_remote(self._folder):
            return False
        lock = filelock.FileLock(
            self._folder / LOCK, blocking=False, fallback_to_soft=False, preserve_lock_file=True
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
        found = self._read()
        if found is not None and not (is_locked and found.get("machine") == _this_machine()):
            self._outwait(found)
        self._write()
        if not is_locked:  # of two that start together, the later writer stays
            time.sleep(min(self._lapse / _RENEWALS, 1))
            if rival := self._rival():
                raise self._in_use(rival)

    def _renew(self) -> None:
        while not self._taken_by and not self._released.wait(self._lapse / _RENEWALS):
            with _tolerating_outages():
                self._taken_by = self._rival()
                if not self._taken_by:
                    self._write()


@contextlib.contextmanager
def _tolerating_outages() -> Iterator[None]:
    """Ignore a failure of the disk or bucket. If it lasts, the job's own writes report it."""
    try:
        yield
    except Exception as error:
        if not storage_failure(error):
            raise
