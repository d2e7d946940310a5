import gzip
import json
import shutil
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint.model_files import read_model
from jaxemb.devices import sharding
from jaxemb.pretraining.objectives.masked_lm import MaskedLM
from jaxemb.pretraining.prepare import prepare
from jaxemb.storage.locks import FolderLock
from jaxemb.storage.paths import locate
from jaxemb.training.loop import Loop
from jaxemb.training.monitoring.metrics import read_metrics
from jaxemb.training.step import State
from tests.tiny import (
    NO_DROPOUT,
    SAMPLE,
    assert_trees_close,
    losses,
    steps_kept,
    tiny_config,
    train,
)

EVAL = {"data.eval": SAMPLE}


@pytest.fixture
def copy(runs, tmp_path):
    return lambda kind: Path(shutil.copytree(runs(kind), tmp_path / "run"))


def test_a_run_learns_and_records(runs, kind):
    rows = read_metrics(runs(kind))
    assert [row["step"] for row in rows if "loss" in row] == [*range(1, 13)]
    held_out = [row["eval_loss"] for row in rows if "eval_loss" in row]
    assert len(held_out) == 3 and held_out == sorted(held_out, reverse=True)
    assert list((runs(kind) / "tensorboard").glob("events.*"))


@pytest.mark.parametrize("layout", ["replicated", "fsdp"])
@pytest.mark.slow
def test_four_devices_give_the_same_losses(runs, kind, tmp_path, use_devices, layout, monkeypatch):
    expected = losses(read_metrics(runs(kind)))
    use_devices(4)
    monkeypatch.setattr("jaxemb.devices.sharding._MIN_SHARDED_SIZE", 1)
    assert losses(train(kind, tmp_path, {"train.sharding": layout})) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.slow
def test_accumulation_and_remat_change_nothing(kind, tmp_path, use_devices):
    whole = train(kind, tmp_path / "a", NO_DROPOUT[kind])
    use_devices(2)
    parts = train(
        kind, tmp_path / "b", NO_DROPOUT[kind], {"train.accumulation": 2, "train.remat": True}
    )
    assert losses(parts) == pytest.approx(losses(whole), abs=1e-4)


@pytest.mark.slow
def test_bfloat16_follows_float32(runs, kind, tmp_path):
    rough, exact = (
        losses(train(kind, tmp_path, {"train.dtype": "bfloat16"})),
        losses(read_metrics(runs(kind))),
    )
    assert rough != exact and rough == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_the_rerun_is_identical(
    runs, kind, tmp_path, monkeypatch, number, raised
):
    expected, read = runs(kind), Loop._read

    def read_then_signal(self, step, *rest):
        if step == 3:
            signal.raise_signal(number)
        return read(self, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(Loop, "_read", read_then_signal)
        train(kind, tmp_path)
    assert steps_kept(tmp_path) == [4, 6]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "loss": 1.0}\n{"step": 8, "lo')
    assert losses(train(kind, tmp_path)) == losses(read_metrics(expected))
    assert len(list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))) == 12
    assert_trees_close(read_model(tmp_path).params, read_model(expected).params, 0)


@pytest.mark.slow
def test_resuming_on_other_devices(runs, kind, copy, use_devices):
    folder = copy(kind)
    shutil.rmtree(folder / "checkpoints" / "12")
    use_devices(4)
    resumed = train(kind, folder, EVAL, {"train.sharding": "fsdp"})
    assert losses(resumed) == pytest.approx(losses(read_metrics(runs(kind))), abs=1e-4)


def flip_a_byte(checkpoint):
    largest = max(
        filter(Path.is_file, (checkpoint / "params").rglob("*")), key=lambda f: f.stat().st_size
    )
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 0x10
    largest.write_bytes(content)


def empty_every_file(checkpoint):
    for file in filter(Path.is_file, checkpoint.rglob("*")):
        file.write_bytes(b"")


@pytest.mark.parametrize("damage", [flip_a_byte, empty_every_file])
def test_a_damaged_checkpoint_falls_back(runs, copy, damage):
    folder = copy("bert")
    damage(folder / "checkpoints" / "12")
    with pytest.warns(jaxemb.JaxembWarning, match="12 is damaged.*step 8"):
        assert_trees_close(
            jaxemb.load(folder).params, jaxemb.load(folder / "checkpoints" / "8").params, 0
        )
    with pytest.warns(jaxemb.JaxembWarning, match="12 is damaged.*step 8"):
        assert losses(train("bert", folder, EVAL)) == losses(read_metrics(runs("bert")))
    assert steps_kept(folder) == [4, 8, 12]


def test_damage_is_reported_by_its_first_cause(copy):
    checkpoint = copy("bert") / "checkpoints/12"
    index = checkpoint / "params/manifest.ocdbt"
    index.write_bytes(index.read_bytes()[:-1])
    with pytest.raises(jaxemb.JaxembError, match="12 is damaged: DATA_LOSS"):
        jaxemb.load(checkpoint)


@pytest.mark.slow
def test_the_best_checkpoint_is_kept(tmp_path, monkeypatch):
    scores = iter([3.0, 1.0, 2.0, 4.0, 5.0, 6.0])
    monkeypatch.setattr(
        "jaxemb.pretraining.lm_evaluation.Evaluator.__call__",
        lambda *_, **__: {"loss": next(scores)},
    )
    train("bert", tmp_path, EVAL, {"train.checkpoint_every": 2, "train.keep_checkpoints": 2})
    assert steps_kept(tmp_path) == [4, 10, 12]


@pytest.mark.parametrize("key", ["seed", "model.mlp_width", "data.length", "train.batch_size"])
def test_a_changed_config_is_refused(runs, key):
    with pytest.raises(
        jaxemb.JaxembError, match=f"has {key.replace('mlp_', 'mlp.')}=.*cannot resume with 16"
    ):
        train("bert", runs("bert"), EVAL, {key: 16})


@pytest.mark.slow
def test_a_run_goes_on_from_its_own_config(copy):
    folder = copy("bert")
    assert len(losses(jaxemb.pretrain(folder / "config.yaml", folder, {"train.steps": 14}))) == 14


def test_folders_in_use_are_refused(tmp_path):
    with (
        FolderLock(locate(tmp_path)),
        pytest.raises(jaxemb.JaxembError, match="another jaxemb is running"),
    ):
        train("bert", tmp_path)
    (tmp_path / "vocab.txt").write_text("mine")
    with pytest.raises(jaxemb.JaxembError, match=r"would overwrite its vocab\.txt"):
        train("bert", tmp_path)


@pytest.mark.parametrize("bad", [range(5, 6), range(5, 99)])
def test_updates_that_are_not_finite_are_skipped(tmp_path, monkeypatch, bad):
    make = MaskedLM.batch

    def poisoned(self, corpus, rows, length):
        batch = make(self, corpus, rows, length)
        return batch | {"weights": batch["weights"] + np.float32(np.inf if rows.step in bad else 0)}

    monkeypatch.setattr(MaskedLM, "batch", poisoned)
    with pytest.warns(jaxemb.JaxembWarning, match="Step 6.*skipped"):
        if len(bad) == 1:
            assert np.isfinite(losses(train("bert", tmp_path))[6:]).all()
        else:
            with pytest.raises(jaxemb.JaxembError, match="not finite for 10 steps"):
                train("bert", tmp_path, {"train.steps": 30})
            assert steps_kept(tmp_path) == [4]
    assert jnp.isfinite(jaxemb.load(tmp_path).embed("bank").vectors).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train": None}, "Set data.train"),
        ({"data.train": "{}/*.txt"}, r"empty\.txt has no text"),
        ({"vocabulary.path": "{}/vocab", "model.vocab_size": 1000}, "1,205 entries.*1,000"),
        ({"data.length": 64}, "longer than the 48"),
        ({"train.accumulation": 3}, "multiple of 3"),
        ({"train.attention": "fused"}, "no dropout"),
    ],
)
def test_mistakes_are_refused_before_step_one(tmp_path, overrides, message):
    shutil.copy(SAMPLE, tmp_path)
    (tmp_path / "empty.txt").write_text("\n \n")
    (tmp_path / "vocab").write_text("".join(f"w{n}\n" for n in range(1200)))
    overrides = {
        key: value.format(tmp_path) if isinstance(value, str) else value
        for key, value in overrides.items()
    }
    with pytest.raises(jaxemb.JaxembError, match=message):
        train("bert", tmp_path / "run", overrides)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_prepared_corpus_trains_the_same(runs, kind, tmp_path):
    packed = tmp_path / "text.gz"
    packed.write_bytes(
        gzip.compress(Path(SAMPLE).read_text().replace("\n", "\r\n").encode("utf-16"))
    )
    prepare(tiny_config(kind), tmp_path / "corpus", {"data.train": packed})
    rows = train(kind, tmp_path / "run", {"data.train": tmp_path / "corpus"})
    assert losses(rows) == losses(read_metrics(runs(kind)))


def test_changed_text_is_noticed(tmp_path):
    text = Path(shutil.copy(SAMPLE, tmp_path))
    train("bert", tmp_path / "run", {"data.train": text})
    text.write_text("Something else.")
    with pytest.raises(jaxemb.JaxembError, match=r"files of data\.train have changed"):
        train("bert", tmp_path / "run", {"data.train": text, "train.steps": 20})


def test_a_run_with_no_checkpoint_keeps_the_corpus_that_still_holds(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxemb.pretraining.pretrain._initial_state", lambda *_: State({}, (), {}))
    monkeypatch.setattr("jaxemb.training.loop.Loop.run", lambda *_: None)
    held_out = Path(shutil.copy(SAMPLE, tmp_path))

    def kept(changes):
        marks = [tmp_path / "run" / "corpus" / place / "mark" for place in ("train", "eval")]
        train("bert", tmp_path / "run", {"data.eval": held_out}, changes)
        found = [mark.exists() for mark in marks]
        for mark in marks:
            mark.touch()
        return found

    kept({})
    assert kept({"optimizer.learning_rate": 0.1}) == [True, True]
    held_out.write_text(held_out.read_text().replace("the", "eht"))
    assert kept({}) == [True, False]
    assert kept({"vocabulary.size": 290}) == [False, False]
    assert kept({"vocabulary.size": 290, "data.split_sentences": False}) == [False, False]


@pytest.mark.slow
def test_held_out_text_may_change_when_a_run_goes_on(copy, tmp_path, monkeypatch):
    folder, other = copy("bert"), tmp_path / "other.txt"
    other.write_text("The river runs.\n" * 9)
    scores, sentences = iter([50.0, 60.0, 70.0]), []

    def score(_self, _params, corpus, *_, **__):
        sentences.append(len(corpus.sentences))
        return {"loss": next(scores)}

    monkeypatch.setattr("jaxemb.pretraining.lm_evaluation.Evaluator.__call__", score)
    train("bert", folder, {"data.eval": other, "train.steps": 24, "train.keep_checkpoints": 1})
    assert sentences == [9, 9, 9]
    assert steps_kept(folder) == [16, 24]  # the old set's lower losses do not count


@pytest.mark.slow
def test_phases_packing_whole_words_lamb_and_the_profiler(tmp_path, monkeypatch):
    shapes, make = {}, MaskedLM.batch

    def spy(self, corpus, rows, length):
        shapes[rows.seed[1], rows.step] = len(rows), length
        return make(self, corpus, rows, length)

    monkeypatch.setattr(MaskedLM, "batch", spy)
    settings = {
        "train": {"phases": [{"start": 0.75, "length": 48, "batch_size": 4}], "profile": True},
        "objective": {"pairs": "none", "mask_unit": "word"},
        "optimizer": {"name": "lamb", "learning_rate": 0.05},
    }
    found = losses(train("bert", tmp_path, settings))
    assert [shapes[key] for key in sorted(shapes)] == [(8, 32)] * 9 + [(4, 48)] * 3
    assert found[-1] < found[0]
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_evaluate_gives_the_runs_own_figure(runs, kind):
    scores = jaxemb.evaluate(
        [SAMPLE], str(runs(kind)), {"train.batch_size": 8 if kind == "elmo" else 5}
    )
    last = read_metrics(runs(kind))[-1]
    assert scores == pytest.approx({name: last[f"eval_{name}"] for name in scores}, rel=1e-4)


FROZEN = {"train.steps": 1, "optimizer.warmup": 1}  # the first step of a warm-up has rate 0


@pytest.mark.slow
def test_continuing_an_encoder(runs, tmp_path):
    jaxemb.pretrain(
        "bert-tiny",
        tmp_path,
        {"init_from": runs("bert"), "data.train": SAMPLE, "data.length": 32, **FROZEN},
    )
    assert_trees_close(read_model(tmp_path).params, read_model(runs("bert")).params, 0)


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.slow
def test_adapting_elmo_to_new_words(runs, models, tmp_path, published):
    (tmp_path / "new.txt").write_text("quark quark quark bank bank the\n")
    models("elmo").save(tmp_path / "start", "bilm" if published else "jaxemb")
    train(
        "elmo",
        tmp_path / "run",
        FROZEN,
        {"init_from": tmp_path / "start", "data.train": tmp_path / "new.txt"},
    )
    old, new = read_model(runs("elmo")), read_model(tmp_path / "run")
    assert new.vocabulary.words[3:6] == ["quark", "bank", "the"]
    assert_trees_close(new.params["model"], old.params["model"], 0)
    rows = [
        model.params["heads"]["softmax"]["embedding"][model.vocabulary.ids["bank"]]
        for model in (old, new)
    ]
    assert np.array_equal(*rows) != published


@pytest.mark.slow
def test_two_slices_share_rows_and_each_holds_all_parameters(
    runs, tmp_path, use_devices, monkeypatch
):
    expected = losses(read_metrics(runs("bert")))
    use_devices(4)
    monkeypatch.setattr(sharding, "slice_of", lambda device: device.id % 2)
    mesh = sharding.make_mesh()
    assert mesh.device_ids.tolist() == [[0, 2], [1, 3]]
    assert sharding.by_rows(mesh).shard_shape((8, 3)) == (2, 3)
    assert sharding.fully_sharded(mesh, (64, 128)).shard_shape((64, 128)) == (64, 64)
    found = losses(train("bert", tmp_path, {"train.sharding": "fsdp"}))
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_folders_name_is_never_taken_as_a_pattern(tmp_path):
    folder = tmp_path / "sweep [1,2] **?"
    train("bert", folder / "run", {"train.steps": 4})
    assert train("bert", folder / "run")[-1]["step"] == 12
    model = jaxemb.load(folder / "run")
    model.save(folder / "model")
    assert_trees_close(jaxemb.load(folder / "model").params, model.params, 0)
