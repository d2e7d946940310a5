import importlib.util
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.fs
import pytest
from tensorboardX.record_writer import RecordWriter
from typer.testing import CliRunner

from jaxemb.cli.main import app
from jaxemb.errors import InputError
from jaxemb.formats.readers import tfds as reading
from jaxemb.formats.readers.tfds import divide, tfds_records
from jaxemb.formats.reading import ReadOptions, texts_in
from jaxemb.formats.sources import find_sources
from tests.tiny import SAMPLE

tfds = pytest.importorskip("tensorflow_datasets")

TRAIN, TEST = [f"é {n}" for n in range(10)], [f"t {n}" for n in range(4)]


class Harbour(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "text": tfds.features.Text(),
            "size": tfds.features.ClassLabel(names=["even", "odd"]),
            "parts": tfds.features.Sequence({"word": tfds.features.Text(), "length": np.int32}),
        }
        features = tfds.features.FeaturesDict(features)
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, _):
        return {"train": self._generate_examples(TRAIN), "test": self._generate_examples(TEST)}

    def _generate_examples(self, texts):
        for n, text in enumerate(texts):
            parts = [{"word": word, "length": len(word)} for word in text.split()]
            yield n, {"text": text, "size": n % 2, "parts": parts}


class Lighthouse(Harbour):
    def _split_generators(self, _):
        lines = Path(SAMPLE).read_text(encoding="utf-8").splitlines()
        return {"train": self._generate_examples(lines), "test": self._generate_examples(lines[:9])}


class Crane(Harbour):
    def _generate_examples(self, texts):
        beam = tfds.core.lazy_imports.apache_beam
        return beam.Create(texts)


class Hold(Harbour):
    def _split_generators(self, downloads):
        import a_module_that_nobody_has  # noqa: F401


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    """An empty data folder, no optional packages, and a folder in place of the public bucket."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    local = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    monkeypatch.setattr(pyarrow.fs, "GcsFileSystem", lambda **_: local)
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(
        tfds.download.DownloadManager, "_download_or_get_cache", lambda *_: pytest.fail("download")
    )
    absent = {"apache_beam", "tensorflow", "mwparserfromhell", "mwxml", "nltk"}
    absent |= {"gcld3", "langdetect", "tldextract"}
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name in absent else find(name, *a)
    )
    return tmp_path / "tfds-data/datasets"


def texts(*sources):
    return [text for source in sources for text in texts_in(source, ReadOptions())]


def build(data_dir, file_format="array_record"):
    """Harbour in three shards a split. Gives its folder."""
    builder = Harbour(data_dir=data_dir)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.file_adapters.TfRecordFileAdapter, "write_examples", write_tfrecord)
        builder.download_and_prepare(
            file_format=file_format, download_config=tfds.download.DownloadConfig(num_shards=3)
        )
    return Path(builder.data_dir)


def write_tfrecord(path, examples):
    """What TensorFlow writes, by tensorboardX's writer of the same records."""
    writer = RecordWriter(str(path))
    for _, example in examples:
        writer.write(example)
    writer.close()


def test_by_name_and_by_folder(tmp_path, capsys):
    assert texts("tfds:harbour") == TRAIN
    assert capsys.readouterr().out == ""
    (folder,) = find_sources([str(tmp_path / "data/harbour")])
    assert texts(folder) == TRAIN
    assert texts(f"tfds:{folder}@test") == TEST


def test_features_are_plain_and_can_be_chosen():
    (record,) = tfds_records("tfds:harbour@train[1:2]")
    parts = {"word": ["é", "1"], "length": [1, 1]}
    assert record.fields == {"text": "é 1", "size": "odd", "parts": parts}
    assert next(tfds_records("tfds:harbour", lambda _: ["text"])).fields == {"text": "é 0"}


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord", "parquet"])
def test_the_parts_are_the_whole(tmp_path, monkeypatch, file_format):
    monkeypatch.setattr(reading, "_SMALL_BYTES", 1)
    monkeypatch.setattr(reading, "_BATCH", 2)
    monkeypatch.chdir(tmp_path)
    folder = build("me@home", file_format)
    assert divide(f"tfds:{folder}@train[2:8]") == [
        f"tfds:{tmp_path / folder}@train[{part}]" for part in ("2:3", "3:7", "7:8")
    ]
    expected = {
        "": TRAIN,
        "@train[50%:]": TRAIN[5:],
        "@test[-1:]+train[:4]": TEST[-1:] + TRAIN[:4],
        "@all": TRAIN + TEST,
    }
    for split, whole in expected.items():
        parts = divide(f"tfds:{folder}{split}")
        assert texts(*parts) == texts(f"tfds:{folder}{split}") == whole
        assert all(map(texts, parts))
    assert texts(*divide(f"tfds:{folder}@train[3:3]")) == []


def test_a_small_data_set_stays_whole(tmp_path):
    folder = build(tmp_path / "data")
    assert divide("tfds:harbour") == divide(str(folder)) == [f"tfds:{folder}@train"]
    assert divide("tfds:harbour@test[1:]+train") == [f"tfds:{folder}@test[1:]+train"]


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord", "parquet"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 40)])
def test_a_damaged_shard_is_an_error(tmp_path, file_format, damage):
    (shard,) = build(tmp_path / "data", file_format).glob("*-train.*-00001-of-*")
    damage(shard)
    with pytest.raises(InputError, match=shard.name):
        texts("tfds:harbour")


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_one_changed_byte_is_an_error(tmp_path, file_format):
    (shard,) = build(tmp_path / "data", file_format).glob("*-train.*-00001-of-*")
    content = bytearray(shard.read_bytes())
    content[content.index("é ".encode()) + 3 if file_format == "tfrecord" else 120] ^= 1
    shard.write_bytes(content)
    with pytest.raises(InputError, match=shard.name):
        texts("tfds:harbour")


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("wikipedia/20230601.en", "'jaxemb[beam]' mwparserfromhell mwxml"),
        ("c4", "'jaxemb[beam,tensorflow]' gcld3 langdetect nltk tldextract"),
        ("wiki40b/en", "'jaxemb[beam,tensorflow]'"),
        ("crane", "'jaxemb[beam]'"),
        ("lm1b", "'jaxemb[tensorflow]'"),
        ("hold", "a_module_that_nobody_has"),
    ],
)
def test_what_to_install_is_said_before_any_download(name, hint):
    with pytest.raises(InputError) as error:
        divide(f"tfds:{name}")
    assert str(error.value).endswith(f"needs more packages: pip install {hint}")


def test_a_ready_made_copy_is_used(tmp_path, bucket):
    copy = bucket / "crane/1.0.0"
    shutil.copytree(build(tmp_path / "elsewhere", "tfrecord"), copy)
    for shard in copy.glob("harbour-*"):
        shard.rename(copy / shard.name.replace("harbour", "crane"))
    # As an old TFDS wrote it.
    info = json.loads((copy / "dataset_info.json").read_text()) | {"name": "crane"}
    del info["fileFormat"]
    (copy / "dataset_info.json").write_text(json.dumps(info))
    (copy / "features.json").unlink()

    assert divide("tfds:crane") == [f"tfds:{tmp_path}/data/crane/1.0.0@train"]
    shutil.rmtree(bucket)
    assert texts("tfds:crane@test", *divide("tfds:crane")) == TEST + TRAIN


def test_an_unreachable_bucket_is_mentioned(monkeypatch):
    def offline(**_):
        raise OSError("no network")

    monkeypatch.setattr(pyarrow.fs, "GcsFileSystem", offline)
    with pytest.raises(InputError, match=r"cannot be reached.*jaxemb\[beam"):
        divide("tfds:crane")


def test_a_remote_data_folder_gets_a_copy_of_a_local_build(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "is_remote", lambda path: path.startswith(f"{tmp_path}/data"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert texts("tfds:harbour") == TRAIN
    assert list(tmp_path.rglob(reading.INFO)) == [tmp_path / "data/harbour/1.0.0" / reading.INFO]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("tfds:harbor", "Did you mean 'harbour'"),
        ("tfds:harbour@dev", "Unknown split 'dev'.*'test'"),
        ("tfds:./nowhere", "no dataset_info.json"),
    ],
)
def test_mistakes(source, message):
    with pytest.raises(InputError, match=message):
        texts(source)


@pytest.mark.slow
def test_a_run_is_one_command(tmp_path):
    data = ["data.train=tfds:lighthouse", "data.eval=tfds:lighthouse@test"]
    small = ["train.steps=2", "train.batch_size=8", "data.length=32", "vocabulary.size=300"]
    command = ["pretrain", "bert-tiny", "--workdir", str(tmp_path / "r"), *data, *small]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    last = json.loads((tmp_path / "r/metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 2
    assert last["eval_masked_word_loss"] == pytest.approx(np.log(300), abs=0.5)  # still guessing
