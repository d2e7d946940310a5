"""Turning many sources into a folder of parts, with any number of workers.

The parts depend only on the sources: a few make a group, and a group's texts are cut into
batches, one for each part. Only who makes a part depends on the workers. Where groups are too
few to keep them busy, several read the same group, and each takes every n-th batch.
"""

import contextlib
import functools
import hashlib
import json
import math
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from jaxemb.devices.workers import Workers
from jaxemb.errors import JaxembError
from jaxemb.progress import Progress, say
from jaxemb.storage.resumable import PREFIX, ShardFolder

_MAX_GROUPS = 4096
# Each reader of a group reads all of it, and reading is about a tenth of the work.
_MAX_READERS = 16
_SECONDS_BETWEEN_COUNTS = 5

Receipt = dict[str, Any]


class Group(NamedTuple):
    sources: list[str]
    size: int
    """In any unit, for sharing out the work."""
    identity: Any
    """Whatever, if it changed, would change the group's parts."""


class ShardMaker(Protocol):
    suffix: ClassVar[str]

    def batches(self, group: Group) -> Iterator[Any]:
        """What goes into each of the group's parts. The same sources give the same batches."""

    def write(self, batch: Any, path: Path) -> Receipt:
        """Write one part, and say what the folder's manifest must know of it."""


def in_groups(sources: Sequence[str]) -> list[list[str]]:
    """Each source is a group, unless there are so many that neighbours must share one."""
    each = math.ceil(len(sources) / _MAX_GROUPS)
    return [list(sources[start : start + each]) for start in range(0, len(sources), each)]


class _Share(NamedTuple):
    """One reader's batches of a group: those whose number is `turn`, modulo `readers`."""

    number: int
    group: Group
    turn: int = 0
    readers: int = 1

    @property
    def stamp(self) -> str:
        """Begins the names of the group's receipts, so that those of changed files do not count."""
        digest = hashlib.sha256(json.dumps(self.group.identity).encode()).hexdigest()
        return f"{self.number}-{digest[:16]}"

    def receipt(self, batch: int | str) -> str:
        return f"{self.stamp}.{batch}"


def _make_share(maker: ShardMaker, folder: ShardFolder, share: _Share) -> None:
    count = 0
    for count, batch in enumerate(maker.batches(share.group), 1):
        index = count - 1
        if index % share.readers == share.turn and not folder.has_receipt(share.receipt(index)):
            name = f"{PREFIX}{share.number:04}-{index:06}{maker.suffix}"
            with folder.staged(name) as temporary:
                receipt = maker.write(batch, temporary)
            folder.write_receipt(share.receipt(index), {"file": name, **receipt})
    if not share.turn:
        folder.write_receipt(share.receipt("end"), {"batches": count})


def _receipts_of(folder: ShardFolder, groups: Sequence[_Share]) -> list[list[str]]:
    """For each group that has been read to its end, the receipts that its parts should have."""
    ends = folder.read_receipts([group.receipt("end") for group in groups])
    return [
        [group.receipt(index) for index in range(end["batches"])]
        for group, end in zip(groups, ends, strict=True)
    ]


def make_shards(
    maker: ShardMaker, groups: Sequence[Group], folder: ShardFolder, workers: Workers, label: str
) -> list[Receipt]:
    """Make the parts that an opened folder lacks. Returns the receipts of all, in order."""
    wholes = [_Share(number, group) for number, group in enumerate(groups)]
    stamps, found = {whole.stamp for whole in wholes}, folder.receipts()
    kept = {name for name in found if name.partition(".")[0] in stamps}
    kept -= _of_missing_parts(folder, kept)
    folder.forget(found - kept)  # first, since their parts are about to be replaced

    ended = [whole for whole in wholes if whole.receipt("end") in kept]
    needs = zip(ended, _receipts_of(folder, ended), strict=True)
    finished = {whole.number for whole, needed in needs if kept.issuperset(needed)}
    if done := _count_parts(kept):
        say(f"{done:,} part(s) in {folder.path} are done already.")
    shares = _share_out([w for w in wholes if w.number not in finished], workers.count)
    with _showing_progress(folder, label, done):
        list(workers.map(functools.partial(_make_share, maker, folder), shares))

    names = [name for needed in _receipts_of(folder, wholes) for name in needed]
    receipts = folder.read_receipts(names)
    files = {receipt["file"] for receipt in receipts}
    if missing := files - folder.contents():
        raise JaxembError(f"{folder.path / min(missing)} has gone. Run the same command again.")
    folder.keep_only(files)
    return receipts


def _of_missing_parts(folder: ShardFolder, receipts: set[str]) -> set[str]:
    """The receipts whose parts have since been deleted, and must be made again."""
    names = [name for name in receipts if not name.endswith(".end")]
    files, contents = folder.contents(), folder.read_receipts(names)
    return {name for name, read in zip(names, contents, strict=True) if read["file"] not in files}


def _share_out(wholes: list[_Share], workers: int) -> list[_Share]:
    """Give each group readers in proportion to its size, and at least one."""
    total = sum(whole.group.size for whole in wholes) or 1
    return [
        whole._replace(turn=turn, readers=readers)
        for whole in wholes
        for readers in [min(math.ceil(workers * whole.group.size / total) or 1, _MAX_READERS)]
        for turn in range(readers)
    ]


def _count_parts(receipts: set[str]) -> int:
    return sum(not name.endswith(".end") for name in receipts)


@contextlib.contextmanager
def _showing_progress(folder: ShardFolder, label: str, done: int) -> Iterator[None]:
    """Count the receipts in the folder, and not the tasks, since one task may take hours."""
    ended = threading.Event()

    def show(shown: int) -> None:
        with Progress(label, None, done=shown) as progress, contextlib.suppress(JaxembError):
            while not ended.wait(_SECONDS_BETWEEN_COUNTS):
                count = _count_parts(folder.receipts())
                progress.advance(count - shown, "parts")
                shown = count

    showing = threading.Thread(target=show, args=(done,), daemon=True)
    showing.start()
    try:
        yield
    finally:
        ended.set()
        showing.join()
