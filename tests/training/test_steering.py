"""What a user can do to a long run, and what the run tells them."""

import json
import re
import shutil
import time
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxemb
from jaxemb.checkpoint import arrays
from jaxemb.checkpoint.model_files import read_model
from jaxemb.pretraining.objectives.masked_lm import MaskedLM
from jaxemb.pretraining.prepare import prepare
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.training.config_changes import config_at
from jaxemb.training.loop import Loop
from jaxemb.training.monitoring.divergence import LossWatch
from jaxemb.training.monitoring.metrics import read_metrics
from jaxemb.training.optimizers import OptimizerConfig, make_schedule
from jaxemb.training.run_folder import ask_for_profile
from tests.tiny import SAMPLE, assert_trees_close, losses, steps_kept, tiny_config, train

EVAL = {"data.eval": SAMPLE}


@pytest.fixture
def copy(runs, tmp_path):
    return Path(shutil.copytree(runs("bert"), tmp_path / "run"))


@pytest.fixture
def batches(monkeypatch):
    """The corpus's size and the rows, for each training batch that is made."""
    made, make = [], MaskedLM.batch

    def spy(self, corpus, rows, length):
        made.extend([(corpus.size, rows)] * rows.training)
        return make(self, corpus, rows, length)

    monkeypatch.setattr(MaskedLM, "batch", spy)
    return made


@pytest.mark.filterwarnings("ignore:The learning rate moves")
@pytest.mark.slow
def test_a_diverged_run_stops_and_goes_on_past_those_batches(runs, copy, batches):
    wild = {"train.steps": 40, "optimizer.learning_rate": 3}
    with pytest.raises(jaxemb.JaxembError, match=r"diverged.*kept: 4, 8, 12") as stopped:
        train("bert", copy, EVAL, wild)
    assert_trees_close(read_model(copy).params, read_model(runs("bert")).params, 0)
    assert "Error: The run has diverged" in (copy / "run.log").read_text()

    key, count = re.search(r"(train\.rewind\.12)=(\d+)", str(stopped.value)).groups()
    batches.clear()
    assert max(losses(train("bert", copy, EVAL, {"train.steps": 14, key: count}))) < 8
    assert sorted(rows.step for _, rows in batches) == [40, 41]


def test_the_suggested_skip_adds_to_an_earlier_one_and_stays_in_its_phase():
    given = {"train": {"steps": 100, "phases": [{"start": 50, "length": 48}], "rewind": {10: 7}}}
    config = RunConfig.read(tiny_config("bert"), given)
    assert config.rewind_settings(10, 20) == ["train.rewind.10=27"]
    assert config.rewind_settings(40, 30) == ["train.rewind.50=20"]


def test_the_settings_that_trained_a_step_are_found_in_the_history():
    latest = RunConfig.read(tiny_config("bert"), {"optimizer.learning_rate": 3})
    history = [
        {"step": 0, "changes": {}},
        {"step": 4, "changes": {"optimizer.learning_rate": [1, 2]}},
        {"step": 8, "changes": {"optimizer.learning_rate": [2, 3], "train.rewind.8": [None, 5]}},
    ]
    rates = [config_at(step, latest, history).optimizer.learning_rate for step in (4, 5, 8, 9)]
    assert rates == [1, 2, 2, 3]


def test_a_new_start_does_not_delete_its_own_input(copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(jaxemb.JaxembError, match=r"would delete .*corpus/train"):
        train("bert", copy, {"data.train": copy / "corpus/train"})
    assert (copy / "corpus/train/corpus.json").exists()


def test_a_rewind_happens_once_and_equals_a_run_that_skipped(runs, copy, tmp_path):
    rewound = losses(train("bert", copy, EVAL, {"train.rewind.6": 5}))
    before = losses(read_metrics(runs("bert")))
    assert rewound[:6] == before[:6] and rewound[6] != before[6]
    assert rewound == losses(train("bert", tmp_path / "new", {"train.rewind.6": 5}))
    for again in ({"train.rewind.6": 5}, {}):
        assert losses(train("bert", copy, EVAL, again)) == rewound
    aside = sorted(path.name.split("-")[1] for path in copy.glob("checkpoints/abandoned-*"))
    assert aside == ["12", "8"]
    with pytest.raises(jaxemb.JaxembError, match=r"as early as step 2\. The run has 4, 8, 12"):
        train("bert", copy, EVAL, {"train.rewind.2": 0})


@pytest.mark.parametrize(
    ("later", "is_high"),
    [
        ([7.0] * 30, True),
        ([30.0] + [2.0] * 29, False),
        (np.random.default_rng(0).uniform(0, 4.5, 5000), False),
    ],
)
def test_a_collapse_is_high_and_a_spike_or_noise_is_not(later, is_high):
    watch = LossWatch(1.5, [2.0])
    for loss in later:
        watch.add(loss)
    assert bool(watch.high_steps) == is_high


def test_schedules_are_those_of_optax():
    steps, common = np.arange(100), {"learning_rate": 2.0, "warmup": 10, "final_share": 0.1}
    rise = optax.linear_schedule(0, 2, 10)
    expected = {
        "cosine": optax.warmup_cosine_decay_schedule(0, 2, 10, 100, 0.2),
        "linear": optax.join_schedules([rise, optax.linear_schedule(2, 0.2, 90)], [10]),
        "wsd": optax.join_schedules([rise, optax.linear_schedule(2, 0.2, 10)], [90]),
    }
    for name, theirs in expected.items():
        ours = make_schedule(OptimizerConfig(schedule=name, **common), 100)
        np.testing.assert_allclose(ours(steps), theirs(steps), atol=1e-6)


@pytest.mark.slow
def test_a_stable_rate_is_extended_exactly_and_every_nth_is_kept(tmp_path):
    settings = {
        "optimizer": {"schedule": "wsd", "warmup": 2, "decay": 5},
        "train": {"keep_checkpoints": 1, "keep_every": 5},
    }
    train("bert", tmp_path / "a", settings)
    assert steps_kept(tmp_path / "a") == [5, 7, 10, 12]
    longer = {"train.steps": 16}
    extended = train("bert", tmp_path / "a", settings, longer, {"train.rewind.7": 0})
    assert losses(extended) == losses(train("bert", tmp_path / "b", settings, longer))


@pytest.mark.slow
def test_phases_are_scored_at_their_length_and_a_longer_run_says_what_moves(tmp_path, monkeypatch):
    lengths, make = [], MaskedLM.batch

    def spy(self, corpus, rows, length):
        lengths.extend([length] * (not rows.training))
        return make(self, corpus, rows, length)

    monkeypatch.setattr(MaskedLM, "batch", spy)
    settings = {"train": {"phases": [{"start": 0.75, "length": 48}], "eval_batches": 1}}
    rows = train("bert", tmp_path, EVAL, settings)
    jaxemb.evaluate(SAMPLE, tmp_path, {"train.eval_batches": 1})
    assert lengths == [32, 32, 48, 48]
    assert rows[-2]["tokens"] == 8 * (9 * 32 + 3 * 48) and rows[-2]["length"] == 48

    with pytest.warns(jaxemb.JaxembWarning, match=r"rate moves from .* length moves from 48 to 32"):
        train("bert", tmp_path, EVAL, settings, {"train.steps": 20})
    history = list(map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines()))
    changes = [(row["step"], row["changes"]) for row in history]
    assert changes == [(0, {}), (12, {"train.steps": [12, 20]})]
    assert history[0]["versions"]["jaxemb"] == jaxemb.__version__


def test_rows_say_where_the_run_is(runs):
    rows = [row for row in read_metrics(runs("bert")) if "loss" in row]
    size = json.loads((runs("bert") / "corpus/train/corpus.json").read_text())["tokens"]
    last = rows[-1]
    assert last["epoch"] == pytest.approx(12 * 8 * 30 / size, rel=0.03)
    norm = float(optax.tree.norm(read_model(runs("bert")).params))
    assert last["parameter_norm"] == pytest.approx(norm, rel=1e-5)
    assert rows[0]["time"] < last["time"] < time.time() and last["device_memory_bytes"] > 1e6
    assert [row["step"] for row in rows if row["save_seconds"]] == [5, 9]


def test_a_finished_run_says_that_a_change_trained_nothing(copy):
    with pytest.warns(jaxemb.JaxembWarning, match=r"nothing was trained.*rate from 0\.001 to 0\.5"):
        train("bert", copy, EVAL, {"optimizer.learning_rate": 0.5})
    assert "0.5" not in (copy / "history.jsonl").read_text().partition("versions")[0]


@pytest.mark.slow
def test_a_live_run_is_asked_for_a_profile(tmp_path, monkeypatch):
    read = Loop._read

    def ask_then_read(self, step, *rest):
        if step == 2:
            ask_for_profile(tmp_path)
            assert self._run.profile_wanted.wait(60)
        return read(self, step, *rest)

    monkeypatch.setattr(Loop, "_read", ask_then_read)
    train("bert", tmp_path)
    assert list(tmp_path.rglob("*.xplane.pb"))
    assert "Traced steps 4 to 8" in (tmp_path / "run.log").read_text()
    with pytest.raises(jaxemb.JaxembError, match="No run is live"):
        ask_for_profile(tmp_path)


@pytest.mark.parametrize("failure", [OSError(5, "I/O error"), ValueError("UNAVAILABLE: reset")])
def test_a_failed_read_is_retried_and_proves_no_damage(copy, monkeypatch, failure):
    monkeypatch.setattr(arrays, "_RETRY_SECONDS", (0, 0))
    failures, read = [failure] * 4, arrays._read_trees

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return read(*arguments)

    monkeypatch.setattr(arrays, "_read_trees", flaky)
    with pytest.raises(jaxemb.JaxembError, match=r"Cannot read .*12.*Nothing was changed"):
        train("bert", copy, EVAL)
    train("bert", copy, EVAL)
    assert not failures and sorted(p.name for p in copy.glob("checkpoints/*")) == ["12", "4", "8"]


def test_raw_and_prepared_corpora_mix_and_held_out_sets_have_names(runs, tmp_path, batches):
    (other := tmp_path / "other.txt").write_text("The bank said no. We sat down.\n\n" * 9)
    given = {"vocabulary.path": runs("bert")}
    small = prepare(tiny_config("bert"), tmp_path / "other", {"data.train": other, **given})
    data = {"train": [SAMPLE, small.folder], "weights": [2, 1], "eval": {"a": SAMPLE, "b": other}}
    last = train("bert", tmp_path / "run", {"data": data})[-1]
    assert sum(len(rows) for size, rows in batches if size == small.size) == 12 * 8 // 3
    assert last["eval_a_loss"] != last["eval_b_loss"]
    assert last["eval_loss"] == pytest.approx((last["eval_a_loss"] + last["eval_b_loss"]) / 2)

    small.folder.rmtree()
    prepare(tiny_config("bert"), small.folder, {"data.train": SAMPLE, **given})
    with pytest.raises(jaxemb.JaxembError, match=f"had {small.size} prepared tokens"):
        train("bert", tmp_path / "run", {"data": data})


@pytest.mark.slow
def test_a_mixed_run_resumes_as_it_would_have_gone(kind, tmp_path):
    (other := tmp_path / "other.txt").write_text("The bank said no. We sat down.\n\n" * 9)
    mix = {"data": {"train": [SAMPLE, other], "weights": [2, 1]}}
    whole = losses(train(kind, tmp_path / "run", mix))
    shutil.rmtree(tmp_path / "run/checkpoints/12")
    assert losses(train(kind, tmp_path / "run", mix)) == whole


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer.warmup": 1e10}, r"optimizer\.warmup is 10000000000"),
        ({"model": {"width": 65536, "mlp_width": 65536, "num_layers": 99}}, "takes at least"),
        ({"data.weights": [1, 2]}, "2 weights for the 1 in"),
    ],
)
def test_impossible_settings_take_one_line(tmp_path, overrides, message):
    with pytest.raises(jaxemb.JaxembError, match=message):
        train("bert", tmp_path, overrides)
