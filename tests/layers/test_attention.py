import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxemb.devices import sharding
from jaxemb.errors import ConfigError
from jaxemb.layers import attention
from jaxemb.layers.attention import SelfAttention
from jaxemb.layers.fused_attention import cudnn_attention, fused_kernel, splash_attention
from tests.tiny import assert_trees_close

SEGMENTS = np.stack([np.repeat([1, 2, 0], [100, 120, 36]), np.repeat([1, 2], [7, 249])])


def output_and_gradients(causal, kernel, dtype=jnp.float32, window=None, segments=SEGMENTS):
    x = jax.random.normal(jax.random.key(0), (2, 256, 128)) * 4
    layer = SelfAttention(128, 2, causal=causal, dtype=dtype, windows=(window,))
    params = sharding.jit(layer.init, static_argnums=3)(jax.random.key(1), x, SEGMENTS, True)

    def apply(params):
        output = layer.clone(kernel=kernel).apply(params, x, segments, True).astype(jnp.float32)
        output *= (segments > 0)[..., None]  # what padding gets is of no account
        return (output**2).mean(), output

    return sharding.jit(jax.grad(apply, has_aux=True))(params)


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (False, 20)])
def test_splash_matches_the_reference_in_interpret_mode(causal, window):
    kernel = functools.partial(splash_attention, causal=causal, interpret=True)
    found, expected = (output_and_gradients(causal, k, window=window) for k in (kernel, None))
    assert_trees_close(found, expected, 1e-5)


@pytest.mark.parametrize(("causal", "window"), [(True, None), (False, 20)])
def test_a_long_row_in_chunks_equals_the_whole(monkeypatch, causal, window):
    whole = output_and_gradients(causal, None, window=window)
    monkeypatch.setattr(attention, "_MAX_UNCHUNKED_LENGTH", 128)
    monkeypatch.setattr(attention, "_CHUNK_LENGTH", 72)  # which does not divide the row
    assert_trees_close(output_and_gradients(causal, None, window=window), whole, 1e-5)


@pytest.mark.parametrize(
    ("causal", "segments"),
    [(False, SEGMENTS), (True, (SEGMENTS == 1) * 3)],
    ids=["packed", "padded"],
)
def test_what_cudnn_is_given_means_the_same(causal, segments):
    """By JAX's own implementation of that interface."""
    kernel = functools.partial(cudnn_attention, causal=causal, library="xla")
    found, expected = (output_and_gradients(causal, k, segments=segments) for k in (kernel, None))
    assert_trees_close(found, expected, 1e-5)


@pytest.mark.accelerator
@pytest.mark.parametrize("causal", [False, True])
def test_the_fused_kernel_matches_the_reference(causal):
    kernel = fused_kernel(jax.default_backend(), "bfloat16", 64, causal)
    found = output_and_gradients(causal, kernel, jnp.bfloat16)
    assert_trees_close(found, output_and_gradients(causal, None), 2e-2)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("cpu", "bfloat16", 64), "is a CPU"),
        (("tpu", "float32", 64), "bfloat16"),
        (("gpu", "bfloat16", 20), "multiple of 8"),
    ],
)
def test_refusals(arguments, reason):
    with pytest.raises(ConfigError, match=reason):
        fused_kernel(*arguments, causal=False)
