"""A folder that many workers fill with parts, and that a rerun completes.

Until its manifest is written, `_unfinished/` in it holds what the job is, the claim, and a small
receipt for each piece of work that is done.

A cluster's workers finish their tasks even when the command that gave them has ended. So each
start of a job leaves a mark there for as long as it lasts, and its workers write only while they
see that mark.
"""

import contextlib
import json
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxemb.errors import InputError
from jaxemb.storage.locks import FolderLock
from jaxemb.storage.paths import Name, absolute, read_ranges, remove_if_empty
from jaxemb.storage.writing import (
    check_unused,
    check_writable,
    clear_locked,
    folder_contents,
    staged,
    write_files,
    writing,
)

UNFINISHED = "_unfinished"
PREFIX = "part-"
_JOB, _RECEIPT, _LIVE = "job.json", ".receipt", ".live"


def check_finished(folder: Name) -> None:
    if (absolute(folder) / UNFINISHED).exists():
        raise InputError(f"{folder} is not finished. Run the command that makes it again.")


class ShardFolder:
    """Small enough to be sent to every worker."""

    def __init__(self, name: Name):
        self.path = absolute(name)
        self.scratch = self.path / UNFINISHED
        self._mark = self.scratch / f"{uuid.uuid4().hex}{_LIVE}"

    def check_is_free(self) -> None:
        with writing(self.path):
            is_begun = self.scratch.exists()
        if is_begun:
            check_writable(self.path)
        else:
            check_unused(self.path)

    @contextlib.contextmanager
    def opened(
        self, job: Mapping[str, Any], released: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        """Hold the folder for a new job, or the same one again. It is finished when this ends.

        `released` has the values that an earlier release would have recorded for this job.
        """
        self.check_is_free()
        try:
            with FolderLock(self.scratch) as claim:
                self._describe(job, released or {})
                try:
                    with self._marked():
                        yield
                except BaseException:
                    if not self.contents():  # a job that made nothing leaves nothing
                        self._clear_scratch(claim)
                    raise
                self._clear_scratch(claim)
        finally:
            remove_if_empty(self.scratch)

    def contents(self) -> set[str]:
        with writing(self.path):
            return folder_contents(self.path) - {UNFINISHED}

    def _clear_scratch(self, claim: FolderLock) -> None:
        claim.check()
        clear_locked(self.scratch, last=_JOB)

    @contextlib.contextmanager
    def _marked(self) -> Iterator[None]:
        with writing(self.scratch):
            for path in list(self.scratch.iterdir()):
                if path.suffix == _LIVE:  # of a start that was killed
                    path.unlink()
        write_files(self.scratch, {self._mark.name: ""})
        try:
            yield
        finally:
            with writing(self.scratch):
                self._mark.unlink(missing_ok=True)

    def _check_is_live(self) -> None:
        with writing(self.scratch):
            if not self._mark.exists():
                raise InputError(f"The job in {self.path} has ended, or another has taken it over.")

    def _describe(self, job: Mapping[str, Any], released: Mapping[str, Any]) -> None:
        text, stored = json.dumps(job), self.scratch / _JOB
        before = json.loads(stored.read_bytes()) if stored.exists() else {}
        if not before and self.contents():
            raise InputError(f"{self.path} already exists: another job has just written it.")
        changed = [
            key
            for key, value in json.loads(text).items()
            if before.get(key) not in (value, released.get(key, value))
        ]
        if changed:
            if self.receipts():
                raise InputError(
                    f"{self.path} holds an unfinished job that differs from this one in its"
                    f" {changed[0]}. Repeat its command, or delete the folder to start again."
                )
            for path in list(self.scratch.iterdir()):
                if not path.name.startswith(".") and path.name != _JOB:
                    path.unlink()
            write_files(self.scratch, {_JOB: text})

    @contextlib.contextmanager
    def staged(self, part: str) -> Iterator[Path]:
        """What a killed worker was writing is left in the scratch folder, and goes with it."""
        self._check_is_live()
        with staged(self.path / part, within=self.scratch) as temporary:
            yield temporary
            self._check_is_live()

    def receipts(self) -> set[str]:
        with writing(self.scratch):
            return {path.stem for path in self.scratch.iterdir() if path.suffix == _RECEIPT}

    def has_receipt(self, name: str) -> bool:
        with writing(self.scratch):
            return (self.scratch / f"{name}{_RECEIPT}").exists()

    def write_receipt(self, name: str, content: Mapping[str, Any]) -> None:
        self._check_is_live()
        write_files(self.scratch, {f"{name}{_RECEIPT}": json.dumps(content)})

    def read_receipts(self, names: Sequence[str]) -> list[dict[str, Any]]:
        paths = [str(self.scratch / f"{name}{_RECEIPT}") for name in names]
        with writing(self.scratch):
            return [json.loads(content) for content in read_ranges([(p, 0, None) for p in paths])]

    def forget(self, receipts: Collection[str]) -> None:
        with writing(self.scratch):
            for name in receipts:
                (self.scratch / f"{name}{_RECEIPT}").unlink()

    def keep_only(self, parts: Collection[str]) -> None:
        """Remove the parts of inputs that have since shrunk or gone."""
        with writing(self.path):
            for path in list(self.path.iterdir()):
                if path.name.startswith(PREFIX) and path.name not in parts:
                    path.unlink()
