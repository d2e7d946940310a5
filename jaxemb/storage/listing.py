"""What a folder holds, and what a glob matches, in order of name.

Each answer says which names are folders, since asking a bucket about each name would be slow.
"""

import glob
from pathlib import Path
from typing import NamedTuple

from jaxemb.storage.buckets import BucketPath
from jaxemb.storage.paths import is_remote, locate


class Entry(NamedTuple):
    name: str
    is_folder: bool


def matching(pattern: str) -> list[Entry]:
    """A name that exists is taken as it is, even if it has a glob's special characters."""
    if pattern and (path := locate(pattern)).exists():
        return [Entry(pattern, path.is_dir())]
    if not is_remote(pattern):
        # On a disk, fsspec's glob would pass over linked folders, and so lose their files.
        names = glob.glob(pattern, recursive=True)  # noqa: PTH207  (patterns may be absolute)
        return sorted(Entry(name, Path(name).is_dir()) for name in names)
    scheme, _, key = pattern.partition("://")
    bucket, _, below = key.rstrip("/").partition("/")
    found = BucketPath(f"{scheme}://{bucket}").matching(below.split("/"))
    entries = (Entry(str(path), is_folder) for path, is_folder in found.items())
    return sorted(entry for entry in entries if entry.is_folder or not pattern.endswith("/"))


def list_folder(name: str) -> list[Entry]:
    folder = locate(name)
    if not is_remote(name):
        return sorted(Entry(str(child), child.is_dir()) for child in Path(folder).iterdir())
    children = BucketPath(folder).children()
    return sorted(Entry(str(child), is_folder) for child, is_folder in children.items())
