"""The small files that describe what jaxemb stores, each marked with a format version."""

import json
from collections.abc import Iterable
from typing import Any

from jaxemb.errors import InputError
from jaxemb.formats.decoding import read_json, read_text
from jaxemb.storage.paths import Name, locate


def read_files(folder: Name, names: Iterable[str]) -> dict[str, str]:
    """The contents of those of the named files that exist."""
    paths = {name: locate(folder) / name for name in names}
    return {name: read_text(path) for name, path in paths.items() if path.exists()}


def manifest(version: int, **content: object) -> str:
    return json.dumps({"format_version": version, **content}, indent=2) + "\n"


def read_manifest(path: Name, version: int, *keys: str) -> dict[str, Any]:
    """Read what `manifest` wrote. It must hold `keys`, and be of `version` or an earlier one."""
    content = read_json(path)
    found = content.get("format_version")
    if isinstance(found, int) and found > version:
        raise InputError(
            f"{path} has format version {found}, and this jaxemb reads up to {version}."
            " Upgrade jaxemb."
        )
    if found not in range(1, version + 1) or any(key not in content for key in keys):
        raise InputError(f"{path} is damaged, or was not written by jaxemb.")
    return content
