import jax
import numpy as np
import optax
import pytest

from jaxemb.pretraining.settings import RunConfig
from jaxemb.training.optimizers import make_optimizer, make_schedule
from jaxemb.training.settings import OptimizerConfig
from tests.tiny import assert_trees_close

RANDOM = np.random.default_rng(0)


def update(optimizer, params, gradients):
    return optimizer.update(gradients, optimizer.init(params), params)[0]


def test_the_schedule_rises_and_falls():
    rate = make_schedule(OptimizerConfig(learning_rate=2.0, warmup=0.1), 100)
    assert [rate(step) for step in (0, 5, 10, 55, 100)] == pytest.approx([0, 1, 2, 1, 0])


def test_lamb_treats_stacked_layers_as_separate():
    stack, gradient = RANDOM.normal(size=(2, 2, 3, 4)).astype("f4") * np.float32([[[1]], [[50]]])
    config = OptimizerConfig(name="lamb", learning_rate=0.1, warmup=0, clip_norm=1e9)
    found = update(
        make_optimizer(config, 10), {"layers": {"kernel": stack}}, {"layers": {"kernel": gradient}}
    )
    expected = update(optax.lamb(0.1, weight_decay=0.01), list(stack), list(gradient))
    assert_trees_close(found["layers"]["kernel"], np.stack(expected), 1e-4)


def test_elmos_recipe_scales_clips_and_accumulates_from_one():
    params, gradients = {"kernel": np.ones(2, "f4")}, {"kernel": np.array([3, 4], "f4")}
    found = update(make_optimizer(RunConfig.read("elmo-original").optimizer, 10), params, gradients)
    clipped = np.array([6, 8])  # times 20, then cut to a norm of 10
    assert_trees_close(jax.tree.leaves(found), [-0.2 * clipped / np.sqrt(1 + clipped**2)], 1e-6)
