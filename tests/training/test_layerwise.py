"""Rates by layer, gradual unfreezing and the slanted triangle, for any model."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import jaxemb
from jaxemb.checkpoint.model_files import read_model
from jaxemb.models.char2vec import Char2VecConfig
from jaxemb.models.registry import param_shapes
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.training import layer_stacks
from jaxemb.training.optimizers import OptimizerConfig, make_optimizer, make_schedule
from tests.tiny import ROOT, assert_trees_close

RANDOM = np.random.default_rng(0)
SETTINGS = OptimizerConfig(
    learning_rate=0.1, schedule="constant", warmup=0, weight_decay=0.1, layer_decay=0.5
).replace(unfreezing=6)


def tree(table, first, second, head):
    model = {"embeddings": {"embedding": table}, "layers": {"kernel": np.stack([first, second])}}
    return {"model": model, "heads": {"task": {"kernel": head}}}


def stepper(config):
    optimizer = make_optimizer(config, 10)

    @jax.jit
    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return optimizer.init, step


def test_the_slanted_triangle_is_the_papers():
    steps, cut, ratio = np.arange(200), 20, 32
    share = np.where(steps < cut, steps / cut, 1 - (steps - cut) / (cut * (1 / 0.1 - 1)))
    config = FinetuneConfig.read("ulmfit", {"optimizer.learning_rate": 0.01})  # the paper's peak
    rate = make_schedule(config.optimizer, 200)
    np.testing.assert_allclose(rate(steps), 0.01 * (1 + share * (ratio - 1)) / ratio)


@pytest.mark.parametrize(
    "arrange", [lambda tree: tree, layer_stacks.unstack], ids=["stacked", "apart"]
)
def test_it_is_pytorchs_adamw_with_groups_that_thaw(torch, arrange):
    start, *gradients = RANDOM.normal(size=(10, 4, 2, 3)).astype(np.float32)
    theirs = [torch.tensor(layer) for layer in start]
    groups = [{"params": [layer], "lr": 0.1 * 0.5 ** (3 - n)} for n, layer in enumerate(theirs)]
    oracle = torch.optim.AdamW(groups, eps=1e-6, weight_decay=0.1)
    init, step = stepper(SETTINGS)
    params = arrange(tree(*start))
    state = init(params)
    for number, gradient in enumerate(gradients):
        for layer, own, first_step in zip(theirs, gradient, (6, 4, 2, 0), strict=True):
            layer.grad = torch.tensor(own) if number >= first_step else None
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        oracle.step()
        params, state = step(params, state, arrange(tree(*gradient)))
        assert_trees_close(layer_stacks.stack(params), tree(*(x.numpy() for x in theirs)), 1e-5)


@pytest.mark.parametrize("name", ["adamw", "lamb", "adagrad", "sgd"])
def test_a_frozen_layer_is_untouched_and_the_state_has_its_usual_form(name):
    start, gradient = RANDOM.normal(size=(2, 4, 2, 3)).astype(np.float32)
    init, step = stepper(SETTINGS.replace(name=name))
    params, state = tree(*start), init(tree(*start))
    for _ in range(3):
        params, state = step(params, state, tree(*gradient))
    first, second = params["model"]["layers"]["kernel"]
    assert (params["model"]["embeddings"]["embedding"] == start[0]).all()
    assert (first == start[1]).all() and (second != start[2]).all()
    usual = make_optimizer(OptimizerConfig(name=name), 10).init(params)
    assert jax.tree.structure(state) == jax.tree.structure(usual)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            jaxemb.EncoderConfig(num_layers=2, norm_first=True),
            {"embeddings": {0}, "layers": {1, 2}, "final_norm": {2}},
        ),
        (jaxemb.ElmoConfig(), {"tokens": {0}, "forward": {1, 2}, "backward": {1, 2}}),
        (Char2VecConfig(), {"letters": {0}, "forward": {0}, "score": {0}}),
    ],
)
def test_each_parameter_is_given_its_layer(config, expected):
    numbers = layer_stacks.layer_numbers(param_shapes(config) | {"heads": {"task": jnp.zeros(1)}})
    for name, layers in expected.items():
        assert {n for x in jax.tree.leaves(numbers["model"][name]) for n in x.flat} == layers
    assert numbers["heads"]["task"] == config.traits().depth + 1


@pytest.mark.slow
def test_bert_and_elmo_thaw_from_the_top(runs, kind, tmp_path):
    """Of their two layers, the upper thaws at step 2 and the lower would at step 4."""
    settings = {"init_from": runs(kind), "data.train": ROOT / "configs" / "sample-topics.csv"}
    jaxemb.finetune("ulmfit", tmp_path, settings | {"train.steps": 4, "optimizer.unfreezing": 6})
    before, after = (flatten_dict(read_model(x).params["model"]) for x in (runs(kind), tmp_path))
    for path, old in before.items():
        if path[0] in ("layers", "forward", "backward"):
            assert (after[path][0] == old[0]).all()
            assert path[-1] == "bias" or (after[path][1] != old[1]).any()
        else:
            assert (after[path] == old).all()


@pytest.mark.slow
def test_a_released_run_can_take_them_up(tmp_path, monkeypatch):
    name = "elmo-run"
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "stored"))
    before = read_model(name).params
    changes = {"train.steps": 4, "optimizer": {"unfreezing": 1000, "layer_decay": 0.9}}
    jaxemb.pretrain(f"{name}/config.yaml", name, changes)
    after = read_model(name).params
    assert_trees_close(after["model"], before["model"], 0)
    assert not jax.tree.all(jax.tree.map(np.array_equal, after["heads"], before["heads"]))
