"""Where jaxemb keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(*parts: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxemb")
    return Path(os.environ.get("JAXEMB_CACHE") or usual, *parts)
