"""What differs between a bucket and a disk: outages, races and folders that are objects."""

import json

import fsspec
import pytest

from jaxemb.errors import InputError
from jaxemb.formats.sources import find_sources
from jaxemb.storage.locks import LOCK_FILE
from jaxemb.storage.mirror import mirrored
from jaxemb.storage.paths import filesystem, on_this_machine
from jaxemb.storage.writing import check_unused, new_file, new_folder
from tests.storage.racing import count_winners

pytestmark = [pytest.mark.slow, pytest.mark.bucket]


@pytest.fixture(params=["bucket", "s3"])
def folder(request):
    return request.getfixturevalue(request.param)


def make_as_a_console_does(folder):
    store, (bucket, _, key) = filesystem(folder), str(folder)[5:].partition("/")
    if str(folder).startswith("s3://"):
        store.call_s3("put_object", Bucket=bucket, Key=f"{key}/", Body=b"")
    else:
        store.pipe_file(f"{folder}/", b"")
    assert f"{bucket}/{key}/" in store.find(str(folder.parent))


def test_the_client_is_gcsfs_default_and_remembers_no_listing(bucket):
    assert type(filesystem(bucket)).__name__ == "ExtendedGcsFileSystem"
    (bucket / "ours").write_text("a")
    assert len(list(bucket.iterdir())) == 1
    fsspec.filesystem("gs", skip_instance_cache=True).pipe_file(f"{bucket}/theirs", b"b")
    assert (bucket / "theirs").exists() and len(list(bucket.iterdir())) == 2


def test_a_consoles_folder_is_no_file(folder):
    for name in ("texts", "texts/empty", "output"):
        make_as_a_console_does(folder / name)
    (folder / "texts/a.txt").write_text("We sat.")
    for given in ("texts", "texts/", "texts/*", "texts/**", "t*"):
        assert find_sources([f"{folder}/{given}"]) == [f"{folder}/texts/a.txt"]
    with on_this_machine(folder / "texts") as copy:
        assert [path.name for path in copy.iterdir()] == ["a.txt"]
    with new_folder(folder / "output") as local:
        (local / "vocab.txt").write_text("a")
    assert [path.name for path in (folder / "output").iterdir()] == ["vocab.txt"]


def test_an_outage_is_an_error_and_the_logs_stay(folder, monkeypatch):
    (folder / "run.log").write_text("Step 1")

    async def out_of_reach(*_, **__):
        raise ConnectionError("out of reach")

    with monkeypatch.context() as patch:
        request = "_call_s3" if str(folder).startswith("s3://") else "_call"
        patch.setattr(filesystem(folder), request, out_of_reach)
        for question in (folder.exists, folder.is_dir, (folder / "run.log").is_file):
            with pytest.raises(ConnectionError):
                question()
        with pytest.raises(InputError, match="out of reach"), mirrored(folder, ["run.log"]):
            pass
        with pytest.raises(InputError, match="out of reach"):
            check_unused(folder / "run.log")
    with mirrored(folder, ["run.log"]) as mirror:
        assert (mirror.local / "run.log").read_text() == "Step 1"


@pytest.mark.parametrize("has_expired_lock", [False, True])
def test_of_jobs_that_start_together_one_wins(folder, has_expired_lock, monkeypatch):
    monkeypatch.setenv("JAXEMB_CLAIM_SECONDS", "6")
    if has_expired_lock:
        (folder / LOCK_FILE).write_text(json.dumps({"id": "theirs", "time": 0, "lapse": 1}))
    assert count_winners(folder) == 1


@pytest.mark.parametrize("new", [new_file, new_folder])
def test_of_two_jobs_on_one_output_the_first_to_finish_stays(folder, new):
    def file_in(path):
        return path / "a" if new is new_folder else path

    with pytest.raises(InputError, match="already exists"), new(folder / "out") as slower:
        file_in(slower).write_text("slower")
        with new(folder / "out") as quicker:
            file_in(quicker).write_text("quicker")
    assert file_in(folder / "out").read_text() == "quicker"


def test_a_glob_does_not_pass_over_a_folder_that_is_out_of_reach(folder, monkeypatch):
    for name in ("a/1.txt", "b/1.txt"):
        (folder / name).write_text("We sat.")
    assert len(find_sources([f"{folder}/*/1.txt"])) == 2
    store = filesystem(folder)
    list_folder = store.ls

    def failing_for_b(name, **options):
        if name.endswith("/b"):
            raise ConnectionError("out of reach")
        return list_folder(name, **options)

    monkeypatch.setattr(store, "ls", failing_for_b)
    with pytest.raises((InputError, ConnectionError), match="out of reach"):
        find_sources([f"{folder}/*/1.txt"])
