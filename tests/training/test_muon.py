import shutil

import jax
import numpy as np
import optax
import pytest

from jaxemb.checkpoint.model_files import read_model
from jaxemb.devices import sharding
from jaxemb.errors import ConfigError
from jaxemb.models.registry import param_shapes
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.training import layer_stacks
from jaxemb.training.optimizers import OptimizerConfig, make_optimizer
from tests.tiny import assert_trees_close, losses, tiny_config, train

MUON = OptimizerConfig(
    name="muon", learning_rate=0.1, schedule="constant", warmup=0, weight_decay=0.2, clip_norm=None
)
GATED = {"model.gated_mlp": True, "model.mlp_width": 24, "model.width": 16}
PARTS = {"qkv": 3, "output": 1, "mlp_in": 2, "mlp_out": 1}


def random_trees(count, name="bert", settings=GATED):
    shapes = param_shapes(RunConfig.read(tiny_config(name), settings).model)
    random = np.random.default_rng(0)
    draw = lambda leaf: random.standard_normal(leaf.shape, "f4")  # noqa: E731
    return [jax.tree.map(draw, shapes) for _ in range(count)]


def descend(optimizer, params, gradients, unrolled=False):
    @jax.jit
    def step(params, state, gradient):
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    if unrolled:
        params, state, gradients = layer_stacks.unstack((params, state, gradients))
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return layer_stacks.stack(params)


def matrices(tree):
    """Each layer's seven, as arrays of their own."""
    layers = tree["model"]["layers"]
    denses = layers | layers["attention"]
    return [
        matrix
        for name, parts in PARTS.items()
        for kernel in np.asarray(denses[name]["kernel"])
        for matrix in np.split(kernel, parts, axis=1)
    ]


def test_grouped_keys_and_values_are_matrices_of_their_own():
    grouped = {"model.attention": {"num_heads": 4, "num_kv_heads": 1, "head_dim": 6}}
    params, gradient = random_trees(2, settings=GATED | grouped | {"model.num_heads": 4})

    def qkv(tree):
        kernel = tree["model"]["layers"]["attention"]["qkv"]["kernel"][1]
        return np.split(kernel, [24, 30], axis=1)

    found = descend(make_optimizer(MUON, 10), params, [gradient])
    muon = optax.contrib.muon(0.1, weight_decay=0.2, consistent_rms=0.2)
    assert_trees_close(qkv(found), descend(muon, qkv(params), [qkv(gradient)]), 1e-5)


@pytest.mark.parametrize("unrolled", [False, True])
def test_an_update_is_optaxs_for_each_matrix_and_adams_for_the_rest(unrolled):
    params, gradient = random_trees(2)
    found = descend(make_optimizer(MUON, 10), params, [gradient], unrolled)

    muon = optax.contrib.muon(0.1, weight_decay=0.2, consistent_rms=0.2)
    assert_trees_close(matrices(found), descend(muon, matrices(params), [matrices(gradient)]), 1e-5)
    adam = descend(make_optimizer(MUON.replace(name="adamw"), 10), params, [gradient])
    for tree in (found, adam):
        layers = tree["model"]["layers"]
        for name in PARTS:
            del (layers | layers["attention"])[name]["kernel"]
    assert_trees_close(found, adam, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_several_steps_match_pytorchs_muon(torch, dtype):
    """PyTorch iterates in bfloat16. A momentum of 0.9 would be 0.007 away."""
    params, *gradients = random_trees(5)
    found = descend(make_optimizer(MUON, 10, dtype=dtype), params, gradients)

    theirs = [torch.tensor(matrix, requires_grad=True) for matrix in matrices(params)]
    muon = torch.optim.Muon(theirs, lr=0.1, weight_decay=0.2, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        for matrix, its_gradient in zip(theirs, matrices(gradient), strict=True):
            matrix.grad = torch.tensor(its_gradient)
        muon.step()
    errors = [a - b.detach().numpy() for a, b in zip(matrices(found), theirs, strict=True)]
    assert np.mean([np.std(error) for error in errors]) < 0.002


def test_four_devices_with_fsdp_give_one_devices_update(use_devices, monkeypatch):
    use_devices(4)
    monkeypatch.setattr(sharding, "_MIN_SHARDED_SIZE", 1)
    mesh = sharding.make_mesh()
    trees = random_trees(3)
    shard = lambda x: jax.device_put(x, sharding.fully_sharded(mesh, x.shape))  # noqa: E731
    params, *gradients = jax.tree.map(shard, trees)
    assert not params["model"]["layers"]["mlp_in"]["kernel"].is_fully_replicated
    optimizer = make_optimizer(MUON, 10)
    assert_trees_close(
        descend(optimizer, params, gradients), descend(optimizer, trees[0], trees[1:]), 1e-5
    )


@pytest.mark.parametrize(("name", "count"), [("xlnet", 8), ("bert", 4)])
def test_muon_takes_all_the_kernels_of_the_layers(name, count):
    (params,) = random_trees(1, name, {})
    state = jax.eval_shape(make_optimizer(MUON, 10).init, params)
    assert len(jax.tree.leaves(optax.tree.get(state, "trace"))) == count


def test_a_model_with_no_transformer_is_refused():
    (params,) = random_trees(1, "elmo", {})
    with pytest.raises(ConfigError, match=r"Transformer.*adamw"):
        make_optimizer(MUON, 10).init(params)


@pytest.mark.slow
def test_a_run_is_the_same_with_fsdp_and_accumulation_and_resumes_exactly(tmp_path, use_devices):
    settings = {
        "model": {"dropout": 0, "attention_dropout": 0},
        "optimizer": {"name": "muon", "epsilon": 1e-3},
        "train.steps": 6,
    }
    expected = train("bert", tmp_path / "one", settings)
    use_devices(4)
    settings |= {"train.sharding": "fsdp", "train.accumulation": 2}
    found = train("bert", tmp_path / "four", settings)
    assert losses(found) == pytest.approx(losses(expected), abs=1e-4)

    params = read_model(tmp_path / "four").params
    shutil.rmtree(tmp_path / "four" / "checkpoints" / "6")
    assert losses(train("bert", tmp_path / "four", settings)) == losses(found)
    assert_trees_close(read_model(tmp_path / "four").params, params, 0)
