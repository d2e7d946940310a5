"""Where jaxemb keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(*parts: str) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "jaxemb", *parts)
