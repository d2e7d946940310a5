import pytest

from jaxemb.errors import InputError
from jaxemb.storage.resumable import ShardFolder


@pytest.mark.parametrize("content", [b"", b'{"model": ', b"[1]", b"null", b"\xff"])
def test_a_damaged_record_gives_a_message_and_the_shards_stay(tmp_path, content):
    folder = ShardFolder(tmp_path)
    folder.scratch.mkdir()
    (folder.scratch / "job.json").write_bytes(content)
    (shard := tmp_path / "part-0").write_text("done")
    with pytest.raises(InputError, match=r"job\.json is damaged"), folder.opened({"model": "a"}):
        pass
    assert shard.exists() and (folder.scratch / "job.json").exists()

    shard.unlink()  # with no work to lose, the job starts again
    with folder.opened({"model": "a"}):
        pass
    assert not list(tmp_path.iterdir())
