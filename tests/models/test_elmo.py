import json
import subprocess
import sys

import flax.linen as nn
import h5py
import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.models.registry import layers_at
from jaxemb.text.characters import spell_boundaries


@pytest.mark.parametrize(
    ("folder", "sentences"),
    [("elmo_allennlp", "sentences.json"), ("elmo_bilm_tf/model", "lm_embeddings_sentences.json")],
)
def test_upstream_fixtures_with_state_carried(test_data, folder, sentences):
    folder = test_data / "data" / folder
    model = jaxemb.load(folder)
    rows = json.loads((folder / sentences).read_text("utf-8"))
    apply, state = jax.jit(model.module.apply), None
    for step, batch in enumerate(zip(*rows, strict=True)):
        words = [sentence.split() for sentence in batch]
        ids = jaxemb.batch_to_ids([*words, ["pad"] * 64])[:3]  # one shape, one compilation
        output = apply({"params": model.params}, ids, state)
        state = output.state
        for row in range(3):
            with h5py.File(folder / f"lm_embeddings_{row}.hdf5") as file:
                expected = np.concatenate(file[str(step)][...], axis=-1)
            np.testing.assert_allclose(
                output.layers[2, row, : len(words[row])], expected, atol=1e-5, rtol=0
            )


@pytest.mark.filterwarnings("ignore:.*48 bytes")
@pytest.mark.parametrize("size", ["small", "original"])
def test_allennlps_outputs_at_published_sizes(test_data, tmp_path, size):
    subprocess.run(
        [sys.executable, test_data / "tools/make_elmo_weights.py", size, tmp_path], check=True
    )
    lines = (test_data / "reference/elmo_sentences.txt").read_text("utf-8").splitlines()
    sentences = [line.split() for line in lines]
    expected = np.load(test_data / f"reference/elmo_{size}.npz")
    model = jaxemb.load(tmp_path)
    padded = jax.jit(model.module.apply)(
        {"params": model.params}, jaxemb.batch_to_ids(sentences)
    ).layers
    for index, result in enumerate(model.embed(sentences, layers="all")):
        for vectors in (result.vectors, padded[:, index, : len(result.words)]):
            np.testing.assert_allclose(vectors, expected[str(index)], atol=1e-4, rtol=0)


class Tagger(nn.Module):
    config: jaxemb.ElmoConfig
    frozen: bool

    @nn.compact
    def __call__(self, ids):
        below, above = jaxemb.Elmo(self.config, num_mixes=2, frozen=self.frozen, name="elmo")(
            ids
        ).mixes
        return nn.Dense(3)(below) + nn.Dense(3)(above)


@pytest.mark.parametrize("frozen", [False, True])
def test_inside_a_users_model(models, frozen):
    model, ids = models("elmo"), jaxemb.batch_to_ids([["The", "bank"], ["No"]])
    tagger = Tagger(model.config, frozen)
    params = jax.jit(tagger.init)(jax.random.key(0), ids)["params"]
    params["elmo"] |= model.params
    loss = lambda params: (tagger.apply({"params": params}, ids) ** 2).sum()  # noqa: E731
    gradients = jax.jit(jax.grad(loss))(params)["elmo"]
    moved = {
        name for name, tree in gradients.items() if all(g.any() for g in jax.tree.leaves(tree))
    }
    assert moved == {"mix_0", "mix_1"} | (set() if frozen else set(model.params))


def test_under_vmap(models):
    model, ids = models("elmo"), jaxemb.batch_to_ids([["The", "bank"], ["No"]])
    apply = lambda ids: model.module.apply({"params": model.params}, ids).layers  # noqa: E731
    mapped = jax.jit(jax.vmap(apply, out_axes=1))(ids[:, None])[:, :, 0]
    np.testing.assert_allclose(mapped, jax.jit(apply)(ids), atol=1e-5)
    assert not mapped[:, 1, 1].any()


@pytest.mark.parametrize("normalize", [False, True])
def test_scalar_mix(normalize):
    layers = np.random.default_rng(0).normal(2, 3, (2, 4, 8)).astype(np.float32)
    params = {"weights": np.log([1.0, 3.0]), "gamma": np.array(2.0)}
    mixed = jaxemb.ScalarMix(normalize).apply({"params": params}, layers)
    if normalize:
        layers = (layers - layers.mean(-1, keepdims=True)) / layers.std(-1, keepdims=True)
    np.testing.assert_allclose(mixed, 0.5 * layers[0] + 1.5 * layers[1], atol=1e-5)


def test_packed_rows_give_the_same_layers(models):
    model, sentences = models("elmo"), [["The", "bank", "said", "no"], ["Yes"]]
    begin, end = spell_boundaries()
    ids = np.vstack([[begin, *jaxemb.batch_to_ids([words])[0], end] for words in sentences])
    segments = np.array([[1] * 6 + [2] * 3])
    layers = layers_at(model.module, model.params, range(3), ids[None], segments)
    alone = np.hstack([result.vectors for result in model.embed(sentences, layers="all")])
    np.testing.assert_allclose(layers[:, 0, [1, 2, 3, 4, 7]], alone, atol=1e-5)
