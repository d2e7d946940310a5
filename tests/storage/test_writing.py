import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from jaxemb.errors import InputError
from jaxemb.storage.paths import locate
from jaxemb.storage.resumable import ShardFolder
from jaxemb.storage.writing import check_unused, new_file, new_folder, remove_staged


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("output", ["mine/", "mine/new/deeper/", "./"])
def test_a_failed_job_removes_only_what_it_made(tmp_path, monkeypatch, output):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path / "mine" if output == "./" else tmp_path)
    for job in (ShardFolder(output).opened({"model": "a"}), new_folder(output)):
        with pytest.raises(ZeroDivisionError), job:
            raise ZeroDivisionError
        assert names(tmp_path) == ["mine"]


def test_a_users_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    (mine := tmp_path / "mine").mkdir(mode=0o700)
    monkeypatch.chdir(mine)
    with new_folder(".") as folder:
        (folder / "vocab.txt").write_text("a")
    assert names(Path()) == ["vocab.txt"]
    assert stat.S_IMODE(mine.stat().st_mode) == 0o700


@pytest.mark.parametrize("name", ["notes.txt~", ".hidden", "_uploading"])
def test_a_folder_with_any_file_is_in_use(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        check_unused(tmp_path)


def test_a_write_protected_folder_is_refused(tmp_path):
    (tmp_path / "mine").mkdir(mode=0o555)
    with pytest.raises(InputError, match="write-protected"):
        check_unused(tmp_path / "mine")


def test_only_our_own_staging_is_cleared(tmp_path):
    for name in (".notes.tmp", ".model.a1b2c3d4.tmp"):
        (tmp_path / name).mkdir()
    remove_staged(locate(tmp_path))
    assert names(tmp_path) == [".notes.tmp"]


def test_of_two_jobs_on_one_file_the_first_to_finish_stays(tmp_path):
    output = tmp_path / "labels.csv"
    with pytest.raises(InputError, match="already exists"), new_file(output) as slower:
        slower.write_text("slower")
        with new_file(output) as quicker:
            quicker.write_text("quicker")
    assert names(tmp_path) == ["labels.csv"] and output.read_text() == "quicker"


@pytest.mark.parametrize("output", ["", "new"])
def test_two_jobs_do_not_mix_their_files_in_a_folder(tmp_path, output):
    with pytest.raises(InputError, match="already exists"), new_folder(tmp_path / output) as slower:
        (slower / "slower").touch()
        with new_folder(tmp_path / output) as quicker:
            (quicker / "quicker").touch()
    assert names(tmp_path / output) == ["quicker"]


def test_a_job_that_waited_for_a_folder_leaves_the_finished_shards(tmp_path, monkeypatch):
    (tmp_path / "part-0000-000000.parquet").write_text("theirs")
    monkeypatch.setattr(ShardFolder, "check_is_free", lambda _: None)  # it was, a moment ago
    with pytest.raises(InputError, match="already exists"), ShardFolder(tmp_path).opened({"a": 1}):
        pass
    assert names(tmp_path) == ["part-0000-000000.parquet"]


@pytest.mark.slow
def test_a_library_leaves_the_settings_of_its_process_alone(tmp_path):
    script = """
import copy, os, fsspec, jax  # JAX itself sets a variable
before = dict(os.environ), copy.deepcopy(fsspec.config.conf)
import jaxemb
for name in jaxemb.__all__:
    getattr(jaxemb, name)
jaxemb.train_vocabulary("in.txt", "words", algorithm="words")
assert (dict(os.environ), fsspec.config.conf) == before
"""
    (tmp_path / "in.txt").write_text("We sat on the bank.\n" * 5)
    env = {key: value for key, value in os.environ.items() if key != "EPATH_USE_TF"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
