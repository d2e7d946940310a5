import jax
import numpy as np
import optax
import pytest

import jaxemb
from jaxemb.checkpoint.migrations import Legacy
from jaxemb.config import preset_names
from jaxemb.models.registry import param_shapes
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.training import layer_stacks
from jaxemb.training.optimizers import (
    OptimizerConfig,
    allows_sparse_updates,
    in_steps,
    make_optimizer,
    make_schedule,
)
from tests.tiny import assert_trees_close, tiny_config, train

RANDOM = np.random.default_rng(0)
LAMB = OptimizerConfig(name="lamb", learning_rate=0.1, warmup=0, clip_norm=1e9)


def update(optimizer, params, gradients):
    return optimizer.update(gradients, optimizer.init(params), params)[0]


def test_the_schedule_rises_and_falls():
    rate = make_schedule(OptimizerConfig(learning_rate=2.0, warmup=0.1), 100)
    assert [rate(step) for step in (0, 5, 10, 55, 100)] == pytest.approx([0, 1, 2, 1, 0])


@pytest.mark.parametrize("unrolled", [False, True])
@pytest.mark.parametrize("name", ["char2vec", "elmo", "bert"])
def test_lambs_trust_ratio_is_for_each_matrix(name, unrolled):
    """The oracle is given each layer's matrix as a parameter of its own."""
    shapes = param_shapes(RunConfig.read(tiny_config(name)).model)["model"]
    part = "layers" if name == "bert" else "forward"
    layer = shapes[part]["mlp_in" if name == "bert" else "input"]
    kernel, gradient = RANDOM.normal(size=(2, *layer["kernel"].shape)).astype("f4")
    kernel[0] *= 50
    params, gradients = ({part: {"kernel": array}} for array in (kernel, gradient))
    if unrolled:
        params, gradients = layer_stacks.unstack((params, gradients))

    found = layer_stacks.stack(update(make_optimizer(LAMB, 10), params, gradients))[part]["kernel"]

    matrices, their_gradients = (list(x.reshape(-1, *x.shape[-2:])) for x in (kernel, gradient))
    expected = update(optax.lamb(0.1, weight_decay=0.01), matrices, their_gradients)
    assert_trees_close(found, np.reshape(expected, kernel.shape), 1e-4)


def test_lamb_sees_a_whole_table_and_not_only_the_rows_used():
    assert not allows_sparse_updates(LAMB.replace(weight_decay=0))


def test_a_released_run_keeps_its_trust_ratio_for_each_row():
    kernel, gradient = RANDOM.normal(size=(2, 3, 4)).astype("f4")
    params, gradients = ({"forward": {"kernel": array}} for array in (kernel, gradient))
    found = update(make_optimizer(LAMB, 10, Legacy(2)), params, gradients)
    expected = update(optax.lamb(0.1, weight_decay=0.01), list(kernel), list(gradient))
    assert_trees_close(found["forward"]["kernel"], np.stack(expected), 1e-4)


@pytest.mark.parametrize("job", [RunConfig, FinetuneConfig])
@pytest.mark.parametrize("steps", [2, 200])
def test_every_presets_warmup_fits_the_run(job, steps):
    for preset in preset_names(job.PRESETS):
        config = job.read(preset, {"train.steps": steps})
        config.check_warmup()
        schedule = make_schedule(config.optimizer, steps)
        rates = [float(schedule(step)) for step in range(steps)]
        assert max(rates) == pytest.approx(config.optimizer.learning_rate), preset
        assert np.argmax(rates) <= steps / 5, preset


@pytest.mark.parametrize(
    ("preset", "warmup"), [("gpt1", 2000), ("modernbert-base", 2000), ("spanbert-base", 10_000)]
)
def test_a_whole_run_has_its_recipes_warmup(preset, warmup):
    config = RunConfig.read(preset)
    assert in_steps(config.optimizer.warmup, config.train.steps) == warmup


def test_a_warmup_past_the_end_is_refused_but_for_a_released_run(tmp_path):
    too_long = {"optimizer.warmup": 13}
    with pytest.raises(jaxemb.JaxembError, match="is 13 steps, and the run has only 12"):
        train("bert", tmp_path, too_long)
    RunConfig.read(tiny_config("bert"), too_long).with_legacy(Legacy(2)).check_warmup()


def test_elmos_recipe_scales_clips_and_accumulates_from_one():
    params, gradients = {"kernel": np.ones(2, "f4")}, {"kernel": np.array([3, 4], "f4")}
    found = update(make_optimizer(RunConfig.read("elmo-original").optimizer, 10), params, gradients)
    clipped = np.array([6, 8])  # times 20, then cut to a norm of 10
    assert_trees_close(jax.tree.leaves(found), [-0.2 * clipped / np.sqrt(1 + clipped**2)], 1e-6)
