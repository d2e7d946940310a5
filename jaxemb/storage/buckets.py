"""Paths in buckets, reached through clients of our own, so that no global setting is needed.

Left to itself, epath would go through TensorFlow wherever that is installed, remember listings
while other machines change the folders, and answer "not a folder" when a bucket is out of reach.
"""

import fnmatch
import functools
import glob
import posixpath
from collections.abc import Iterator, Mapping
from typing import IO, Any, Self

import fsspec
from etils.epath.gpath import PosixGPath


@functools.cache
def client(scheme: str) -> fsspec.AbstractFileSystem:
    # In a zonal bucket of Google's, an object stays open for appending unless it is finalized.
    options = {"finalize_on_close": True} if scheme == "gs" else {}
    return fsspec.filesystem(scheme, use_listings_cache=False, **options)


def _is_folder(info: Mapping[str, Any]) -> bool:
    """A cloud console makes a "folder" by storing an object whose name ends in a slash."""
    return info["type"] == "directory" or info["name"].endswith("/")


class BucketPath(PosixGPath):
    """Only "not found" means that something is missing. Any other failure is raised."""

    @property
    def client(self) -> fsspec.AbstractFileSystem:
        return client(str(self).partition("://")[0])

    def _info(self) -> dict[str, Any] | None:
        try:
            return self.client.info(str(self))
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._info() is not None

    def is_dir(self) -> bool:
        info = self._info()
        return info is not None and _is_folder(info)

    def children(self) -> dict[str, bool]:
        """What the folder holds, and whether each is a folder, from one listing."""
        own_key = str(self).partition("://")[2].rstrip("/")
        found = {}
        for info in self.client.ls(str(self), detail=True):
            key = info["name"].rstrip("/")
            if key != own_key:
                found[str(self / posixpath.basename(key))] = _is_folder(info)
        return found

    def iterdir(self) -> Iterator[Self]:
        return map(type(self), self.children())

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), self.matching(pattern.split("/")))

    def matching(self, pattern: list[str]) -> dict[str, bool]:
        """As `children`, for a glob below this folder, given as a name for each level.

        fsspec's own glob would pass over a folder that it fails to list, and so lose its files.
        """
        first, *rest = pattern
        if rest and not glob.has_magic(first):
            return (self / first).matching(rest)
        try:
            children = self.children()
        except FileNotFoundError:
            return {}
        found = self.matching(rest) if first == "**" and rest else {}
        for name, is_child_folder in children.items():
            child = type(self)(name)
            # As in a shell, a wildcard matches no leading dot.
            is_hidden = child.name.startswith(".") and not first.startswith(".")
            if is_hidden or not fnmatch.fnmatchcase(child.name, first):
                continue
            if not rest:
                found[name] = is_child_folder
            if is_child_folder and (rest or first == "**"):
                found |= child.matching(pattern if first == "**" else rest)
        return found

    def open(self, mode: str = "r", *, encoding: str | None = None, **options: Any) -> IO[Any]:
        if "b" not in mode:
            options["encoding"] = encoding or "utf-8"
        return self.client.open(str(self), mode, **options)

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self.client.rm_file(str(self))
        except FileNotFoundError:
            if not missing_ok:
                raise

    def rmtree(self, missing_ok: bool = False) -> None:
        try:
            self.client.rm(str(self), recursive=True)
        except FileNotFoundError:
            if not missing_ok:
                raise
