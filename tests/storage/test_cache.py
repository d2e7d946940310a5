import os
import subprocess
import sys

import pytest

from jaxemb.errors import ConfigError
from jaxemb.storage import cache

COMPILED, FEATURES = f"compiled/jit_step-{'a' * 64}-cache", f"features/{'b' * 32}.npy"
OLDEST = f"features/{'c' * 32}.npy"


@pytest.fixture
def left(tmp_path, monkeypatch):
    """Fills a cache with three entries of 1,000 bytes, the oldest first, and says which remain."""
    monkeypatch.setenv("JAXEMB_CACHE", str(tmp_path))
    monkeypatch.setenv("JAXEMB_CACHE_GB", "0.000003")
    names = [OLDEST, COMPILED, FEATURES]
    for age, path in enumerate(tmp_path / name for name in names):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(1000))
        os.utime(path, (age, age))
    return lambda: [name for name in names if (tmp_path / name).exists()]


def test_the_least_recently_used_make_room(left):
    cache.trim()
    assert left() == [OLDEST, COMPILED, FEATURES]
    cache.use_entry("features", f"{'d' * 32}.npy", size=1500)
    assert left() == [FEATURES]


def test_what_a_live_process_uses_stays_until_it_dies(left, monkeypatch):
    entry = OLDEST.split("/")
    program = f"from jaxemb.storage.cache import *; use_entry(*{entry}); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", program], **pipes) as user:
        user.stdout.readline()
        cache.trim(room=1000)
        assert left() == [OLDEST, FEATURES]
        cache.trim(room=10_000)
        assert left() == [OLDEST]
        user.kill()
    monkeypatch.setenv("JAXEMB_CACHE_GB", "0")
    cache.trim()
    assert left() == []


def test_leftovers_go_and_other_peoples_files_stay(left, tmp_path, monkeypatch):
    writing = cache.use_entry("features", f"{'d' * 32}.npy")
    live, dead = (writing.with_name(f".{letter * 32}.npy.x1_y.tmp") for letter in "de")
    for folder in (live, dead):
        folder.mkdir()
    (theirs := tmp_path / "features" / "results.csv").write_text("mine")
    cache.trim()
    assert live.exists() and not dead.exists() and len(left()) == 3
    monkeypatch.setenv("JAXEMB_CACHE_GB", "0")
    cache.trim()
    assert theirs.exists() and not left()


def test_a_bad_cap_is_refused(monkeypatch):
    monkeypatch.setenv("JAXEMB_CACHE_GB", "5GB")
    with pytest.raises(ConfigError, match="JAXEMB_CACHE_GB must be a number"):
        cache.trim()
