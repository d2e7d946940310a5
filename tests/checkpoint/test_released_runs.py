"""Every kind of run that a release began opens, resumes and exports. See fixtures/runs/make.py."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxemb
from jaxemb.checkpoint.migrations import Legacy
from jaxemb.checkpoint.model_files import read_model
from jaxemb.cli.main import app
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.training.config_changes import find_changes
from jaxemb.training.run_folder import RunFolder, read_run_config
from tests.released import first_command, stored, unpack
from tests.tiny import assert_trees_close

TEXT = "The old miller saw a boat."
FORMATS = {"52fcb53": 1, "592403b": 2}
SETTINGS = {"pretrain": RunConfig, "finetune": FinetuneConfig}
COMPARED = ("step", "loss", "learning_rate", "gradient_norm")

pytestmark = pytest.mark.filterwarnings("ignore::jaxemb.JaxembWarning")


def runs_where(is_wanted=lambda name, record: True):
    cases = [
        pytest.param(release, name, marks=pytest.mark.slow)
        for release in FORMATS
        for name, record in stored(release).items()
        if name != "seeds" and is_wanted(name, record)
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return functools.cache(lambda release: unpack(release, tmp_path_factory.mktemp(release)))


@pytest.fixture
def copy_of(unpacked, release, monkeypatch, tmp_path):
    """Goes to the release's folder. Gives copies of its runs, which a test may change."""
    monkeypatch.chdir(unpacked(release))
    return lambda name: shutil.copytree(name, tmp_path / name)


def assert_ends_as(run, expected_rows):
    def last_steps(rows):
        rows = [row for row in rows if "loss" in row and row["step"] > 2]
        assert len(rows) == 2
        return [[row[key] for key in COMPARED] for row in rows]

    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    np.testing.assert_allclose(last_steps(rows), last_steps(expected_rows), rtol=1e-4)


@runs_where()
def test_it_resumes_by_the_command_that_began_it(release, name, copy_of):
    record, run = stored(release)[name], copy_of(name)
    first_command(record, run)
    assert_ends_as(run, record["rows"])
    assert json.loads((run / "run.json").read_text())["format_version"] == FORMATS[release]


@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("52fcb53", "classification"),
        pytest.param("592403b", "modernbert", marks=pytest.mark.slow),
        pytest.param("592403b", "text-in-memory", marks=pytest.mark.slow),
        pytest.param("592403b", "labels-in-memory", marks=pytest.mark.slow),
    ],
)
def test_it_resumes_from_its_own_config(release, name, copy_of):
    record, run = stored(release)[name], copy_of(name)
    getattr(jaxemb, record["job"])(run / "config.yaml", run)
    assert_ends_as(run, record["rows"])


@pytest.mark.parametrize("release", FORMATS)
def test_every_config_is_read_as_it_was_written(release, unpacked):
    for name, record in stored(release).items():
        folder = unpacked(release) / ("seeds/seed-0" if name == "seeds" else name)
        kind, run = SETTINGS[record["job"]], RunFolder(folder, record["job"])
        settings = run.with_kept_defaults(kind.read(folder / "config.yaml"))
        assert settings.legacy == Legacy(FORMATS[release])
        assert not find_changes(read_run_config(run.root, kind), settings), name


@pytest.mark.slow
@pytest.mark.parametrize("release", ["592403b"])
def test_a_set_of_seeds_resumes(release, copy_of):
    record, run = stored(release)["seeds"], copy_of("seeds")
    first_command(record, run)
    assert_ends_as(run / "seed-0", record["rows"])
    assert_ends_as(run / "seed-1", record["second_seed"])


@runs_where(lambda name, _: name in ("bert", "elmo", "xlnet", "cove", "awd-lstm", "multi-sense"))
def test_its_model_embeds_as_it_did(release, name, copy_of):
    vectors = jaxemb.load(name).embed(TEXT).vectors
    np.testing.assert_allclose(vectors, stored(release)[name]["vectors"], atol=1e-4)


@runs_where(lambda name, _: name in ("regression", "answers", "baseline", "char-tagger"))
def test_its_task_model_scores_as_it_did(release, name, copy_of):
    record = stored(release)[name]
    scores = jaxemb.evaluate(record["overrides"]["data.train"], name)
    found, expected = flatten_dict(scores), flatten_dict(record["scores"])
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)


@runs_where(lambda name, record: record["overrides"].get("init_from", "no need") is not None)
def test_it_exports_whole(release, name, copy_of, tmp_path):
    loaded = jaxemb.load(name)
    model = loaded.stored
    is_transformer = dict(model.config)["kind"] in ("encoder", "xlnet")
    has_hub_head = not model.task or (model.task.hub_class and not model.task.bilstm)
    # transformers has no CRF, and no GPT-1 with an MLP as narrow as this one.
    fits = is_transformer and has_hub_head and name not in ("roles-crf", "gpt1", "generative")
    loaded.save(tmp_path / "exported", "huggingface" if fits else "jaxemb")
    exported = read_model(tmp_path / "exported")
    assert exported.vocabulary.entries == model.vocabulary.entries
    if name == "modernbert":  # whose first layer has a norm that is neither used nor exported
        for params in (exported.params, model.params):
            del params["model"]["layers"]["attention_norm"]
    assert_trees_close(exported.params["model"], model.params["model"], atol=0)
    assert bool(exported.task) == bool(model.task)
    if not fits:
        assert exported.task == model.task
        assert_trees_close(exported.params["heads"], model.params["heads"], atol=0)


@pytest.mark.parametrize("release", FORMATS)
def test_every_preset_that_has_changed_has_its_migration(release):
    kept, forgotten = Legacy(FORMATS[release]).kept_keys, set()
    for job, presets in stored(release, "presets.json").items():
        kind = SETTINGS[job]
        for name, released in presets.items():
            today = kind.read(name, {"init_from": "backbone"} if job == "finetune" else {})
            changes = find_changes(kind.parse(released, name), today)
            forgotten |= {(name, key) for key in changes if key not in kept}
    assert not forgotten


@pytest.mark.parametrize("release", ["592403b"])
@pytest.mark.parametrize(
    "output", [["vectors.jsonl", "--resume"], pytest.param(["vectors/"], marks=pytest.mark.slow)]
)
def test_an_embedding_job_resumes(release, output, copy_of):
    assert Path("vectors.jsonl.partial" if len(output) > 1 else "vectors/_unfinished").exists()
    os.utime("more.txt", (1_700_000_000, 1_700_000_000))  # as the job remembers it
    app(["embed", "more.txt", "-m", "backbone", "-o", *output], standalone_mode=False)
    expected = jaxemb.load("backbone").embed(Path("more.txt").read_text().splitlines())
    for found, fresh in zip(jaxemb.read_embeddings(output[0]), expected, strict=True):
        np.testing.assert_allclose(found.vectors, fresh.vectors, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["52fcb53"])
def test_a_key_for_reading_may_be_added_if_the_examples_stay(release, copy_of):
    run = copy_of("baseline")
    with pytest.raises(jaxemb.JaxembError, match="examples have changed"):
        jaxemb.finetune(
            run / "config.yaml",
            run,
            {
                "data.column": "label",
                "data.label_column": "text",
            },
        )
    jaxemb.finetune(run / "config.yaml", run, {"data.format": "csv", "data.column": "text"})
    assert_ends_as(run, stored(release)["baseline"]["rows"])
