import jax
import numpy as np
import pytest

import jaxemb


def test_packed_padded_and_mapped_rows_agree(models):
    model = models("bert")
    apply = jax.jit(lambda *inputs: model.module.apply({"params": model.params}, *inputs).layers)
    ids = np.arange(5, 17).reshape(2, 6)
    alone = apply(ids)
    assert alone.shape == (3, 2, 6, 32)
    packed = apply(np.append(ids, [0, 0])[None], np.repeat([1, 2, 0], [6, 6, 2])[None])
    np.testing.assert_allclose(packed[:, 0, :12], alone.reshape(3, 12, 32), atol=1e-5)
    np.testing.assert_allclose(jax.vmap(apply, out_axes=1)(ids[:, None])[:, :, 0], alone, atol=1e-5)


def test_params_first_read_under_jit_stay_usable(runs):
    model, ids = jaxemb.load(runs("bert")), np.arange(5, 11)[None]

    def apply(ids):
        return model.module.apply({"params": model.params}, ids).last

    np.testing.assert_allclose(jax.jit(apply)(ids), apply(ids), atol=1e-5)


def test_layers_run_under_one_scan():
    encoder, ids = jaxemb.Encoder(jaxemb.EncoderConfig.preset("bert-large")), np.ones((1, 8), int)
    params = jax.eval_shape(encoder.init, jax.random.key(0), ids)
    equations = jax.make_jaxpr(encoder.apply)(params, ids).eqns
    assert [eq.params["length"] for eq in equations if eq.primitive.name == "scan"] == [24]


def test_too_long_an_input_is_refused(models):
    model, ids = models("bert"), np.ones((2, 50), int)

    def last(*inputs):
        return model.module.apply({"params": model.params}, *inputs).last

    masks = np.array([[1] * 50, [1] * 48 + [0] * 2])
    for inputs in ([ids], [ids, masks]):
        with pytest.raises(jaxemb.JaxembError, match="at most 48"):
            last(*inputs)
    too_long, fitting = jax.jit(last)(ids, masks)
    assert np.isnan(too_long).all() and np.isfinite(fitting).all()


def test_memory_grows_linearly_with_a_long_row():
    """For ModernBERT's pattern of layers, forward and backward, by the compiler's own figure."""
    sizes = {"width": 32, "num_heads": 4, "mlp_width": 32, "num_layers": 3, "vocab_size": 64}
    encoder = jaxemb.Encoder(jaxemb.EncoderConfig.preset("modernbert-base").replace(**sizes))
    params = jax.eval_shape(encoder.init, jax.random.key(0), np.ones((1, 8), int))
    gradient = jax.jit(jax.grad(lambda *inputs: encoder.apply(*inputs).last.sum()))
    short, long = (
        gradient.lower(params, np.ones((1, length), int)).compile().memory_analysis()
        for length in (2048, 8192)
    )
    assert long.temp_size_in_bytes < 4.5 * short.temp_size_in_bytes
