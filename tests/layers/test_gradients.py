"""Derivatives that are written by hand, and the one approximation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from jax.test_util import check_grads

import jaxemb
from jaxemb.layers import char_cnn
from jaxemb.layers.basic import gelu
from jaxemb.layers.lstm import LSTMState, ProjectedLSTM, Restarts
from tests.tiny import assert_trees_close


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def test_the_lstm_against_finite_differences():
    lstm, state = ProjectedLSTM(6, 3.0, 3.0), LSTMState(normal(2, 6), normal(2, 3))
    x, mask = normal(2, 5, 3), np.arange(5) < np.array([[5], [3]])
    params = jax.jit(lstm.init)(jax.random.key(0), x, state, True)

    @jax.jit
    def run(params, x, state):
        restarts = Restarts(np.tile(np.arange(5) == 2, (2, 1)), state)
        return lstm.apply(params, x, state, True, mask, restarts)

    check_grads(run, (params, x, state), order=1, eps=2e-3, atol=2e-3, rtol=2e-3)


def test_the_filters_maximum_against_jaxs(monkeypatch):
    cnn = char_cnn.CharCNN(9, 4, ((1, 3), (3, 5)), "tanh", 0, 8)
    ids = np.array([[1, 5, 2, 9, 9, 9, 9]])  # where the padding makes places tie
    params = jax.jit(cnn.init)(jax.random.key(0), ids)

    def gradient():
        return jax.jit(jax.grad(lambda params: (cnn.apply(params, ids) * normal(8)).sum()))(params)

    found = gradient()
    monkeypatch.setattr(char_cnn, "_maximum", lambda scores: scores.max(axis=0))
    assert_trees_close(found, gradient(), 1e-6)


def test_elmo_has_second_derivatives_and_takes_an_empty_batch():
    elmo = jaxemb.Elmo(jaxemb.ElmoConfig(width=4, cell_width=4, filters=((2, 3),)))
    ids = jaxemb.batch_to_ids([["We", "sat"]])
    params = jax.eval_shape(elmo.init, jax.random.key(0), ids)
    gradient = jax.grad(lambda params: elmo.apply(params, ids).layers.sum())
    curvature = jax.eval_shape(jax.grad(lambda params: optax.tree.norm(gradient(params))), params)
    assert jax.tree.structure(curvature) == jax.tree.structure(params)
    assert jax.eval_shape(elmo.apply, params, ids[:0]).layers.shape == (3, 0, 2, 8)


def test_gelu_in_bfloat16_is_the_exact_one_rounded():
    x = jnp.linspace(-20, 20, 8001).astype(jnp.bfloat16)
    wide = np.asarray(x, np.float64)
    found = np.asarray(gelu(x), np.float64)
    np.testing.assert_allclose(found, wide * scipy.special.ndtr(wide), atol=3e-5, rtol=2**-8)
