import pytest
import yaml

import jaxemb
from jaxemb.config import parse_assignments, preset_names, read_preset
from jaxemb.errors import ConfigError
from jaxemb.models.registry import count_params, param_shapes
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.tasks.finetune_config import FinetuneConfig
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
        ("model.num_heads=0", "model.attention.num_heads is 0"),
        ("model.attention.num_head=4", "Did you mean 'model.attention.num_heads'"),
        ("width=5", "Did you mean 'model.width'"),
        ("model.num_layers=100000", "model.num_layers"),
        ("objective.name=bilm", "cannot train"),
        ("train.steps", "Expected key=value"),
    ],
)
def test_mistakes_name_the_key(assignment, message):
    with pytest.raises(ConfigError, match=message):
        RunConfig.read("bert-tiny", parse_assignments([assignment]))


TEXTS = ["2024_01", "007", "2024-31-12", "2024-01-01", "1.10", "1e5", "0x10", "1:30", "True", "no"]


@pytest.mark.parametrize("text", [*TEXTS, "*.txt", "[ab]*.txt", "12 #2.txt", "#1", "- a", "&x"])
def test_a_key_that_takes_text_gets_it_as_typed(text):
    given = [f"{key}={text}" for key in ("data.train", "data.column", "data.eval.a", "init_from")]
    config = RunConfig.read("bert-tiny", parse_assignments(given))
    assert [config.data.train, config.data.column, config.data.eval["a"], config.init_from] == [
        text
    ] * 4


@pytest.mark.parametrize("text", TEXTS)
def test_text_is_kept_in_files_and_lists_and_when_stored(text, tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(f"preset: bert-tiny\ndata:\n  column: {text}\n  train: [a, {text}]\n")
    config = RunConfig.read(path, parse_assignments([f"vocabulary.add=[{text}]"]))
    assert (config.data.column, config.data.train) == (text, ("a", text))
    assert config.vocabulary.add == (text,)
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    assert RunConfig.read(path).model_dump() == config.model_dump()


def test_other_keys_get_numbers_and_switches():
    given = "seed=010 train.steps=1e4 optimizer.epsilon=1e-4 data.length=1_024 train.remat=true"
    more = "optimizer.clip_norm=null model.windows=[null,8] train.phases=[{start: .5, length: 16}]"
    config = RunConfig.read("bert-tiny", parse_assignments(given.split() + more.split(maxsplit=2)))
    assert (config.seed, config.train.steps, config.data.length) == (10, 10_000, 1024)
    assert (config.optimizer.epsilon, config.optimizer.clip_norm) == (1e-4, None)
    assert config.train.remat is True and config.model.windows == (None, 8)
    assert config.train.phases[0].start == 0.5


def laughs(reference):
    levels = [f"k{n}: &k{n} {reference(', '.join([f'*k{n - 1}'] * 9))}" for n in range(1, 10)]
    return "\n".join(["k0: &k0 {a: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (laughs("[{}]".format), "aliases stand for more than"),
        (laughs("{{<<: [{}]}}".format), "aliases stand for more than"),
        (f"a: &a {'x' * 50_000}\nb: [*a, *a, *a, *a, *a, *a]", "aliases stand for more than"),
        ("data: &a {train: *a}", "line 1.*alias to itself"),
        ("a: " + "[" * 5000, "levels deep"),
        ("? " + "a." * 5000 + "a\n: 1", "levels deep"),
        ("# x\n" * 60_000, "limit of 200,000 characters"),
        ("seed: " + "9" * 5000, "seed is"),
        ("seed: !!int x", "seed is 'x'"),
        ("[a]: 1", "a key must be a name"),
        ("data:\n  train:\xa0a\n  length: 8", "no-break spaces"),
    ],
    ids=range(11),
)
def test_configs_past_the_limits_are_refused(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        RunConfig.read(tmp_path / "run.yaml")


def test_modest_aliases_are_read(tmp_path):
    text = "data: {train: &files [a, b], eval: *files}\ntrain: {<<: {steps: 5}, batch_size: 2}"
    (tmp_path / "run.yaml").write_text(text)
    config = RunConfig.read(tmp_path / "run.yaml")
    assert (config.data.eval, config.train.steps) == (("a", "b"), 5)


def test_a_file_builds_on_a_preset(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("preset: bert-tiny\r\noptimizer:\r\n  learning_rate: 3e-4\r\n", "utf-16")
    config = RunConfig.read(path, {"train.steps": 7})
    assert (config.model.width, config.optimizer.learning_rate, config.train.steps) == (
        128,
        3e-4,
        7,
    )


FORMS = ["model.num_heads", "model.attention.num_heads"]


@pytest.mark.parametrize("in_file", FORMS)
@pytest.mark.parametrize("in_overrides", FORMS)
def test_the_later_setting_wins_in_either_form(in_file, in_overrides):
    file = {"preset": "bert-mini", in_file: 8}
    assert RunConfig.read(file).model.attention.num_heads == 8
    config = RunConfig.read(file, {in_overrides: 16})
    assert (config.model.attention.num_heads, config.model.attention.dropout) == (16, 0)
    assert "num_heads" in config.given("model")


def test_two_forms_of_one_key_must_agree():
    with pytest.raises(ConfigError, match=r"short for model\.attention\.num_heads"):
        RunConfig.read("bert-tiny", dict(zip(FORMS, [4, 8], strict=True)))


def test_another_architecture_has_no_groups():
    assert RunConfig.read("xlnet-tiny", {"model.num_heads": 4}).model.num_heads == 4
    with pytest.raises(ConfigError, match="does not apply"):
        RunConfig.read("xlnet-tiny", {"model.attention.num_heads": 4})


def test_presets_use_no_short_keys():
    """A short key in a preset would win over a user's nested one."""
    models = [read_preset(name)["model"] for name in preset_names()]
    encoders = [model for model in models if model["kind"] == "encoder"]
    assert not set().union(*encoders) & set(jaxemb.EncoderConfig.SHORT_KEYS)


def test_short_keys_in_python():
    config = jaxemb.EncoderConfig(num_heads=4, attention={"causal": True})
    assert config == jaxemb.EncoderConfig(causal=True).replace(attention={"num_heads": 4})
    assert (config.num_heads, config.replace(num_heads=2).causal) == (4, True)
    assert config.model_copy(update={"num_heads": 1}).attention.num_heads == 1


def test_a_repeated_key_is_refused(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 1\nseed: 2\n")
    with pytest.raises(ConfigError, match=r"line 2.*'seed' is repeated"):
        RunConfig.read(tmp_path / "run.yaml")


@pytest.mark.parametrize("config", [RunConfig, FinetuneConfig])
def test_every_key_is_documented(config):
    from jaxemb.config import _keys

    page = (ROOT / "docs" / "reference" / "configuration.md").read_text("utf-8")
    names = {key.rpartition(".")[2] for key in _keys(config)}
    assert sorted(name for name in names if f"`{name}`" not in page) == []


def test_a_preset_of_the_other_job_is_told_so():
    with pytest.raises(ConfigError, match="but for `finetune`"):
        RunConfig.read("ulmfit")
