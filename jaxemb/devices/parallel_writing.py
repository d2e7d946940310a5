"""Turning many sources into a folder of shards, with any number of workers.

The shards depend only on the sources: a few sources make a group, and a group's texts are cut into
batches, one for each shard. If there are too few groups to keep the workers busy, several workers
read the same group, and each writes every n-th batch.
"""

import contextlib
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from jaxemb.devices.threads import repeating
from jaxemb.devices.workers import Workers
from jaxemb.errors import JaxembError
from jaxemb.progress import Progress, say
from jaxemb.storage.resumable import ShardFolder

_SHARD_PREFIX = "part-"
_MAX_GROUPS = 4096
# Each reader of a group reads all of it, and reading is about a tenth of the work.
_MAX_READERS = 16
_SECONDS_BETWEEN_COUNTS = 5

Receipt = dict[str, Any]


class Group(NamedTuple):
    sources: list[str]
    size: int
    """In any unit. Larger groups get more workers."""
    identity: Any
    """Everything that decides the group's shards, in JSON's types."""


class ShardMaker(Protocol):
    suffix: ClassVar[str]

    def batches(self, group: Group) -> Iterator[Any]:
        """What goes into each of the group's shards. The same sources give the same batches."""

    def write(self, batch: Any, path: Path) -> Receipt:
        """Write one shard, and return what the folder's manifest must know about it."""


def in_groups(sources: Sequence[str]) -> list[list[str]]:
    """Each source is a group, unless there are so many that neighbours must share one."""
    each = math.ceil(len(sources) / _MAX_GROUPS)
    return [list(sources[start : start + each]) for start in range(0, len(sources), each)]


class _Task(NamedTuple):
    """The batches of a group whose index is `reader`, modulo `num_readers`. By default, all."""

    group_number: int
    group: Group
    reader: int = 0
    num_readers: int = 1

    @property
    def key(self) -> str:
        """The start of the group's receipts' names. It changes if the group's files do."""
        digest = hashlib.sha256(json.dumps(self.group.identity).encode()).hexdigest()
        return f"{self.group_number}-{digest[:16]}"

    def receipt(self, batch: int | str) -> str:
        """Each batch has a receipt. The one called "end" says how many batches the group has."""
        return f"{self.key}.{batch}"


def make_shards(
    maker: ShardMaker, groups: Sequence[Group], folder: ShardFolder, workers: Workers, label: str
) -> list[Receipt]:
    """Make the shards that an opened folder lacks. Returns the receipts of all, in order."""
    tasks = [_Task(number, group) for number, group in enumerate(groups)]
    kept = _drop_stale_receipts(folder, tasks)
    if done := len(_of_shards(kept)):
        say(f"{done:,} shard(s) in {folder.path} are done already.")

    ended = [task for task in tasks if task.receipt("end") in kept]
    needed = _needed_receipts(folder, ended)
    finished = {number for number, names in needed.items() if kept.issuperset(names)}
    unfinished = [task for task in tasks if task.group_number not in finished]
    run_task = functools.partial(_run_task, maker, folder)
    with _showing_progress(folder, label, done):
        list(workers.map(run_task, _split_tasks(unfinished, workers.count)))

    needed = _needed_receipts(folder, tasks)
    receipts = folder.read_receipts([name for names in needed.values() for name in names])
    wanted = {receipt["file"] for receipt in receipts}
    found = folder.shards()
    if missing := wanted - found:
        raise JaxembError(f"{folder.path / min(missing)} has gone. Run the same command again.")
    # Any other shards are those of inputs that have since shrunk or gone.
    folder.remove(folder.path / name for name in found - wanted if name.startswith(_SHARD_PREFIX))
    return receipts


def _run_task(maker: ShardMaker, folder: ShardFolder, task: _Task) -> None:
    num_batches = 0
    for index, batch in enumerate(maker.batches(task.group)):
        num_batches += 1
        if index % task.num_readers == task.reader and not folder.has_receipt(task.receipt(index)):
            name = f"{_SHARD_PREFIX}{task.group_number:04}-{index:06}{maker.suffix}"
            with folder.staged(name) as temporary:
                receipt = maker.write(batch, temporary)
            folder.write_receipt(task.receipt(index), {"file": name, **receipt})
    if task.reader == 0:
        folder.write_receipt(task.receipt("end"), {"batches": num_batches})


def _drop_stale_receipts(folder: ShardFolder, tasks: Sequence[_Task]) -> set[str]:
    """Forget the receipts of changed sources and of deleted shards. Returns the others."""
    keys = {task.key for task in tasks}
    found = folder.receipts()
    kept = {name for name in found if name.partition(".")[0] in keys}
    names = _of_shards(kept)
    shards = folder.shards()
    for name, receipt in zip(names, folder.read_receipts(names), strict=True):
        if receipt["file"] not in shards:
            kept.remove(name)
    folder.forget(found - kept)
    return kept


def _needed_receipts(folder: ShardFolder, tasks: Sequence[_Task]) -> dict[int, list[str]]:
    """The receipts of each group's shards, by its number. The groups must have their "end"."""
    ends = folder.read_receipts([task.receipt("end") for task in tasks])
    return {
        task.group_number: [task.receipt(index) for index in range(end["batches"])]
        for task, end in zip(tasks, ends, strict=True)
    }


def _of_shards(receipts: set[str]) -> list[str]:
    return [name for name in receipts if not name.endswith(".end")]


def _split_tasks(tasks: list[_Task], num_workers: int) -> Iterator[_Task]:
    """Give each group readers in proportion to its size, and at least one."""
    total = sum(task.group.size for task in tasks) or 1
    for task in tasks:
        num_readers = min(math.ceil(num_workers * task.group.size / total) or 1, _MAX_READERS)
        for reader in range(num_readers):
            yield task._replace(reader=reader, num_readers=num_readers)


@contextlib.contextmanager
def _showing_progress(folder: ShardFolder, label: str, done: int) -> Iterator[None]:
    """Count the receipts in the folder, and not the tasks, since one task may take hours."""

    def count() -> None:
        with contextlib.suppress(JaxembError):
            progress.advance(len(_of_shards(folder.receipts())) - progress.done, "shards")

    with Progress(label, None, done=done) as progress, repeating(count, _SECONDS_BETWEEN_COUNTS):
        yield
