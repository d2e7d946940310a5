import pytest

import jaxemb
from jaxemb.config import parse_assignments, preset_names
from jaxemb.errors import ConfigError
from jaxemb.models.registry import count_params, param_shapes
from jaxemb.pretraining.settings import RunConfig
from jaxemb.tasks.settings import FinetuneConfig
from tests.tiny import ROOT


@pytest.mark.parametrize("name", preset_names())
def test_presets_survive_being_stored(name):
    config = RunConfig.read(name)
    assert RunConfig.read(config.model_dump(mode="json")).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("name", "heads", "count"),
    [
        ("elmo-small", [], 13_593_296),
        ("elmo-medium", [], 28_027_728),
        ("elmo-original", [], 93_600_848),
        ("bert-base", ["pooler"], 109_482_240),
        ("bert-large", ["pooler"], 335_141_888),
    ],
)
def test_published_sizes(name, heads, count):
    config = (jaxemb.ElmoConfig if "elmo" in name else jaxemb.EncoderConfig).preset(name)
    assert count_params(param_shapes(config, heads)) == count


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.step=5", "unknown key 'train.step'. Did you mean 'train.steps'"),
        ("steps=5", "Did you mean 'train.steps'"),
        ("model.widht=5", "Did you mean 'model.width'"),
        ("model.cell_width=5", "does not apply"),
        ("train.steps=many", "train.steps is 'many'"),
        ("train.steps=0", "train.steps is 0"),
        ("model.num_heads=3", "3 heads do not divide"),
        ("model.num_layers=100000", "model.num_layers"),
        ("objective.name=bilm", "cannot train"),
        ("train.steps", "Expected key=value"),
    ],
)
def test_mistakes_name_the_key(assignment, message):
    with pytest.raises(ConfigError, match=message):
        RunConfig.read("bert-tiny", parse_assignments([assignment]))


def test_assignments_keep_paths_and_read_numbers():
    given = ["a=1e-4", "b=*.txt", "c=2024-01-01", "d=my file #2.txt", "e=[x, no]", "f=true"]
    expected = [1e-4, "*.txt", "2024-01-01", "my file #2.txt", ["x", "no"], True]
    assert list(parse_assignments(given).values()) == expected


def test_a_file_builds_on_a_preset(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("preset: bert-tiny\r\noptimizer:\r\n  learning_rate: 3e-4\r\n", "utf-16")
    config = RunConfig.read(path, {"train.steps": 7})
    assert (config.model.width, config.optimizer.learning_rate, config.train.steps) == (
        128,
        3e-4,
        7,
    )


def test_a_repeated_key_is_refused(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 1\nseed: 2\n")
    with pytest.raises(ConfigError, match=r"line 2.*'seed' is repeated"):
        RunConfig.read(tmp_path / "run.yaml")


@pytest.mark.parametrize("config", [RunConfig, FinetuneConfig])
def test_every_key_is_documented(config):
    from jaxemb.config import _keys

    page = (ROOT / "docs" / "configuration.md").read_text("utf-8")
    names = {key.rpartition(".")[2] for key in _keys(config)}
    assert sorted(name for name in names if f"`{name}`" not in page) == []
