"""The one way to resume an output: a locked folder of finished shards, which a rerun completes.

Until the job is done, a scratch folder holds its lock and a record of which job it is. When workers
write the shards, it also holds a small receipt for each piece of work that is done.

A cluster's workers finish their tasks even after the command that started them has ended. So the
command keeps a `.live` file in the scratch folder, and its workers write only while that exists.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from jaxemb.errors import InputError
from jaxemb.storage.locks import FLOCK_FILE, LOCK_FILE, FolderLock
from jaxemb.storage.paths import (
    Name,
    absolute,
    filesystem,
    is_remote,
    locate,
    read_ranges,
    remove_if_empty,
)
from jaxemb.storage.writing import (
    check_unused,
    check_writable,
    folder_contents,
    remove_staged,
    staged,
    write_files,
    writing,
)

UNFINISHED = "_unfinished"
JOB_FILE = "job.json"
_RECEIPT = ".receipt"
_LIVE = ".live"
_TEMPORARY_SHARD = re.compile(r"\d{12}\.npz")


def check_finished(folder: Name) -> None:
    if (absolute(folder) / UNFINISHED).exists():
        raise InputError(f"{folder} is not finished. Run the command that makes it again.")


class ShardFolder:
    """A job's finished shards. The object holds only paths, so it can be sent to every worker.

    Usually the shards are the output, and the scratch folder is `_unfinished/` among them. A job
    that merges its shards into one file uses a temporary folder, which is its own scratch folder.
    That one lies among the user's files, so only what has one of our names is removed from it.
    """

    def __init__(self, name: Name, is_temporary: bool = False):
        self._is_temporary = is_temporary
        self.path = locate(name) if is_temporary else absolute(name)
        self.scratch = self.path if is_temporary else self.path / UNFINISHED
        self._live_file = self.scratch / f"{uuid.uuid4().hex}{_LIVE}"

    def check_is_free(self) -> None:
        """Refuse a folder that holds anything but an unfinished job."""
        with writing(self.path):
            is_begun = self.scratch.exists()
        if self._is_temporary:
            own_files = [self.path / name for name in (FLOCK_FILE, LOCK_FILE, JOB_FILE)]
            if is_begun and not any(path.exists() for path in own_files):
                raise InputError(f"{self.path} is in the way. Move it, or choose another output.")
        elif is_begun:
            check_writable(self.path)
        else:
            check_unused(self.path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[FolderLock]:
        """Lock the folder for a job. The scratch folder goes, unless there is work to resume."""
        self.check_is_free()
        try:
            with FolderLock(self.scratch) as lock:
                is_done = False
                try:
                    yield lock
                    is_done = True
                finally:
                    if is_done or not self.shards():
                        lock.check()
                        self._clear_scratch()
                        self.remove([self.scratch / JOB_FILE])
        finally:
            remove_if_empty(self.scratch)

    def _clear_scratch(self) -> None:
        """The lock and the job's record stay, since they mark the folder as ours."""
        with writing(self.scratch):
            remove_staged(self.scratch)
            ours = self.shards() if self._is_temporary else folder_contents(self.scratch)
            paths = [self.scratch / name for name in ours - {FLOCK_FILE, JOB_FILE}]
            if is_remote(self.scratch) and paths:  # a bucket removes many objects in one request
                filesystem(self.scratch).rm([str(path) for path in paths])
            else:
                for path in paths:
                    path.unlink()

    def record_job(
        self, job: Mapping[str, Any], released: Mapping[str, Any], is_resuming: bool
    ) -> None:
        """Record what decides the job's results. A job that resumes must match the record.

        `released` has the values that an earlier release would have recorded for this job.
        """
        recorded = self._recorded_job()
        text = json.dumps(job)
        changed = [
            key
            for key, value in json.loads(text).items()
            if recorded.get(key) not in (value, released.get(key, value))
        ]
        if not changed:
            return
        if is_resuming:
            raise InputError(
                f"{self.path} holds an unfinished job that differs from this one in its"
                f" {changed[0]}. Repeat its command, or delete the folder to start again."
            )
        self._clear_scratch()
        write_files(self.scratch, {JOB_FILE: text})

    def _recorded_job(self) -> dict[str, Any]:
        path = self.scratch / JOB_FILE
        if not path.exists():
            return {}
        with contextlib.suppress(ValueError):
            recorded = json.loads(path.read_bytes())
            if isinstance(recorded, dict):
                return recorded
        if self.shards():
            raise InputError(f"{path} is damaged. Delete {self.path} to start again.")
        return {}

    def shards(self) -> set[str]:
        with writing(self.path):
            names = folder_contents(self.path) - {UNFINISHED}
        return set(filter(_TEMPORARY_SHARD.fullmatch, names)) if self._is_temporary else names

    @contextlib.contextmanager
    def opened(
        self, job: Mapping[str, Any], released: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        """Lock the folder, start or resume the job, and let its workers write until this ends."""
        with self.locked():
            if not self._recorded_job() and self.shards():
                raise InputError(f"{self.path} already exists: another job has just written it.")
            self.record_job(job, released or {}, is_resuming=bool(self.receipts()))
            self.remove(self._scratch_files(_LIVE))  # left by commands that were killed
            write_files(self.scratch, {self._live_file.name: ""})
            try:
                yield
            finally:
                self.remove([self._live_file])

    def _check_is_live(self) -> None:
        with writing(self.scratch):
            if not self._live_file.exists():
                raise InputError(f"The job in {self.path} has ended, or another has taken it over.")

    @contextlib.contextmanager
    def staged(self, shard: str) -> Iterator[Path]:
        """Write a shard through the scratch folder, so that a killed worker leaves no litter."""
        self._check_is_live()
        with staged(self.path / shard, within=self.scratch) as temporary:
            yield temporary
            self._check_is_live()

    def _scratch_files(self, suffix: str) -> list[epath.Path]:
        with writing(self.scratch):
            return [path for path in self.scratch.iterdir() if path.suffix == suffix]

    def receipts(self) -> set[str]:
        return {path.stem for path in self._scratch_files(_RECEIPT)}

    def has_receipt(self, name: str) -> bool:
        with writing(self.scratch):
            return (self.scratch / f"{name}{_RECEIPT}").exists()

    def write_receipt(self, name: str, content: Mapping[str, Any]) -> None:
        self._check_is_live()
        write_files(self.scratch, {f"{name}{_RECEIPT}": json.dumps(content)})

    def read_receipts(self, names: Sequence[str]) -> list[dict[str, Any]]:
        whole_files = [(str(self.scratch / f"{name}{_RECEIPT}"), 0, None) for name in names]
        with writing(self.scratch):
            return [json.loads(content) for content in read_ranges(whole_files)]

    def forget(self, receipts: Iterable[str]) -> None:
        self.remove(self.scratch / f"{name}{_RECEIPT}" for name in receipts)

    def remove(self, files: Iterable[epath.Path]) -> None:
        with writing(self.path):
            for file in files:
                file.unlink(missing_ok=True)
