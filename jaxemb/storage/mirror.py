"""Files that grow, such as logs, for a folder in a bucket, where nothing can be appended to."""

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from jaxemb.storage.paths import filesystem, is_remote, storage_errors
from jaxemb.storage.writing import writing


class Mirror:
    """Write under `local`, and `publish` copies what changed. On a disk the two are one folder."""

    def __init__(self, folder: epath.Path, local: Path, names: list[str]):
        self._folder = folder
        self.local = local
        self._names = names
        self._published: dict[Path, tuple[int, int]] = {}
        self._publishing = threading.Lock()

    def publish(self) -> None:
        if not is_remote(self._folder):
            return
        with self._publishing, writing(self._folder):
            for top in (self.local / name for name in self._names):
                for file in filter(Path.is_file, [top, *top.rglob("*")]):
                    status = file.stat()
                    version = (status.st_size, status.st_mtime_ns)
                    if self._published.get(file) != version:
                        target = self._folder / file.relative_to(self.local)
                        filesystem(target).pipe_file(str(target), file.read_bytes())
                        self._published[file] = version


@contextlib.contextmanager
def mirrored(folder: epath.Path, names: list[str]) -> Iterator[Mirror]:
    """Mirror the `names` in a folder. Those that are files are fetched first, to be appended to.

    Those that are folders are not fetched, since they only ever gain new files.
    """
    if not is_remote(folder):
        yield Mirror(folder, Path(folder), names)
        return
    with tempfile.TemporaryDirectory(prefix="jaxemb-") as local:
        for name in names:
            with storage_errors(f"Cannot read {folder / name}"):
                if (folder / name).is_file():
                    Path(local, name).write_bytes((folder / name).read_bytes())
        yield Mirror(folder, Path(local), names)
