"""A batch that cannot fit is refused before it is made, and no other is."""

import pytest

import jaxemb
from jaxemb.devices import sharding
from jaxemb.devices.chips import device_memory
from jaxemb.planning.plan import planned_trainer
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.training import loop
from tests.tiny import ROOT, tiny_config, train

HUGE = {"train.batch_size": 1_000_000}


@pytest.fixture
def small_machine(runs, monkeypatch):
    runs("bert")  # which has to train first
    monkeypatch.setattr("jaxemb.training.trainer.memory_capacity", lambda _: 2 * 2**30)
    monkeypatch.setattr(loop.Loop, "run", lambda *_: pytest.fail("The run has started."))


@pytest.mark.parametrize(
    "settings",
    [HUGE, {"train.phases": [{"start": 0.9, "length": 32, "batch_size": 1_000_000}]}],
    ids=["at once", "in a later phase"],
)
def test_pretraining_refuses_a_huge_batch(small_machine, tmp_path, settings):
    (key,) = settings
    with pytest.raises(jaxemb.JaxembError, match=rf"GiB on each device.*{key}.*\.accumulation"):
        train("bert", tmp_path, settings)
    assert not (tmp_path / "corpus").exists()


def test_finetuning_refuses_a_huge_batch(small_machine, runs, tmp_path):
    settings = {"init_from": runs("bert"), "data.train": ROOT / "configs/sample-topics.csv"}
    with pytest.raises(jaxemb.JaxembError, match=r"GiB on each device.*train\.batch_size"):
        jaxemb.finetune("classification", tmp_path, settings | HUGE)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "accumulation"), [("bert", 4), ("word2vec", 1)])
def test_the_limit_is_what_the_compiled_step_needs(monkeypatch, name, accumulation):
    settings = {"train": {"batch_size": 4096, "accumulation": accumulation}}
    config = RunConfig.read(tiny_config(name), settings | {"vocabulary.size": 300})
    trainer, length = planned_trainer(config, sharding.make_mesh()), config.data.length
    batch = trainer.objective.blank_batch(4096, length)
    needed = device_memory(trainer.trace(batch).lower().compile())

    monkeypatch.setattr("jaxemb.training.trainer.memory_capacity", lambda _: needed)
    trainer.check_batch_fits(batch, length)
    monkeypatch.setattr("jaxemb.training.trainer.memory_capacity", lambda _: needed - 1)
    with pytest.raises(jaxemb.JaxembError, match="GiB on each device"):
        trainer.check_batch_fits(batch, length)
