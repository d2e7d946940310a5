"""The AWD-LSTM and its loss against fastai's, and what each of its dropouts drops."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxemb.models.awd_lstm import AwdLstm, AwdLstmConfig
from jaxemb.models.registry import init_model, param_shapes
from jaxemb.pretraining.objectives.lstm_lm import NextWord, NextWordConfig
from jaxemb.pretraining.objectives.objective import Setup
from jaxemb.training import layer_stacks
from jaxemb.training.loss import Keys
from tests.tiny import assert_trees_close
from tests.torch_lstm import lstm_params

SIZES = AwdLstmConfig(vocab_size=20, width=6, hidden_width=10)
PLAIN = SIZES.replace(**dict.fromkeys(SIZES.dropouts(), 0))
IDS = np.random.default_rng(0).integers(2, 20, (3, 11))


def objective_for(config):
    return NextWord(NextWordConfig(name="next_word"), Setup(AwdLstm(config), 20, 5))


def window(start):
    ids = IDS[:, start : start + 6]
    return {"word_ids": ids[:, :-1], "targets": ids[:, 1:], "weights": np.ones((3, 5), "f4")}


@pytest.fixture
def fastai(need, torch):
    """Its encoder and its decoder, and their weights in our layout."""
    models = need("fastai.text.models.core")
    torch.manual_seed(0)
    encoder = need("fastai.text.models.awdlstm").AWD_LSTM(20, 6, 10, 3).eval()
    decoder = models.LinearDecoder(20, 6, tie_encoder=encoder.encoder).eval()
    for weight in (*encoder.parameters(), decoder.decoder.bias):
        torch.nn.init.normal_(weight, std=0.5)
    model = {"words": {"embedding": encoder.encoder.weight.detach().numpy()}}
    for number, rnn in enumerate(encoder.rnns):
        tensors = rnn.module.state_dict() | {"weight_hh_l0": rnn.weight_hh_l0_raw}
        model[f"lstm_{number}"] = lstm_params(tensors)
    head = {"bias": decoder.decoder.bias.detach().numpy()}
    return encoder, decoder, {"model": model, "heads": {"next_word": head}}


def test_every_layer_is_fastais_and_state_goes_on(fastai, torch):
    encoder, _, params = fastai
    seen = []
    for module in (encoder.encoder_dp, *encoder.rnns):
        module.register_forward_hook(lambda _, __, output: seen.append(output))
    encoder(torch.tensor(np.pad(IDS, ((0, 0), (1, 0)))))  # after our opening marker
    expected = [x.detach().numpy()[:, 1:] for x in (seen[0], *(x for x, _ in seen[1:]))]

    @jax.jit
    def in_two_windows(variables):
        first = AwdLstm(SIZES).apply(variables, IDS[:, :4])
        return first, AwdLstm(SIZES).apply(variables, IDS[:, 4:], first.state)

    first, second = in_two_windows({"params": params["model"]})
    layers = np.concatenate([first.layers, second.layers], axis=2)
    for found, wanted in zip(layers, expected, strict=True):
        np.testing.assert_allclose(found[..., : wanted.shape[-1]], wanted, atol=1e-5)
        assert not found[..., wanted.shape[-1] :].any()
    np.testing.assert_allclose(second.last, expected[-1][:, 4:], atol=1e-5)


def test_the_loss_and_its_penalties_are_fastais(fastai, torch, need):
    encoder, decoder, params = fastai
    objective = objective_for(SIZES)
    carry, call = objective.init_carry(3), jax.jit(objective)
    for batch in map(window, (0, 5)):
        logits, raw, dropped = decoder(encoder(torch.tensor(batch["word_ids"])))
        targets = torch.tensor(batch["targets"]).flatten()
        penalties = need("fastai.callback.rnn").RNNRegularizer(alpha=2, beta=1)
        learner = type("Learner", (), {"training": True})()
        learner.rnn = type("Outputs", (), {"out": dropped, "raw_out": raw})
        learner.loss_grad = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets)
        penalties.learn = learner
        penalties.after_loss()

        losses, _, carry = call(params, carry, batch, None)
        weights = objective.loss_weights
        found = sum(weights[name] * total / count for name, (total, count) in losses.items())
        assert found == pytest.approx(learner.loss_grad.item(), abs=1e-5)


@pytest.fixture(scope="module")
def variables():
    return {"params": jax.jit(init_model, static_argnums=0)(SIZES, jax.random.key(0))}


def test_each_dropout_has_its_place_and_its_shape(variables):
    """With all five on, each is seen as the ratio of what a layer is given to what was made."""
    rates = {"word": 0.2, "input": 0.3, "hidden": 0.4, "output": 0.6, "weight": 0.5}
    module = AwdLstm(SIZES.replace(**{f"{name}_dropout": x for name, x in rates.items()}))
    ids = np.random.default_rng(1).integers(0, 20, (8, 30))

    def read(model):
        return model.read(model.embed(ids, False), None, None, False)

    def run(variables):
        given = []

        def note_input(call, arguments, keywords, context):
            if context.method_name == "__call__" and context.module.name.startswith("lstm"):
                given.append(arguments[0])
            return call(*arguments, **keywords)

        with nn.intercept_methods(note_input):
            found = module.apply(variables, method=read, rngs={"dropout": jax.random.key(2)})
        return found.output.sum(), (found.layers, [*given, found.output])

    gradients, (made, given) = jax.device_get(jax.jit(jax.grad(run, has_aux=True))(variables))

    def assert_mask(mask, rate):
        np.testing.assert_allclose(np.unique(mask.round(4)), [0, 1 / (1 - rate)], atol=1e-3)

    by_word = made[0] / variables["params"]["words"]["embedding"][ids]
    assert_mask(by_word, rates["word"])
    assert all(np.ptp(by_word[ids == word]) < 1e-4 for word in range(20))
    places = ("input", "hidden", "hidden", "output")
    for before, after, name in zip(made, given, places, strict=True):
        mask = np.abs(after).sum(axis=1) / np.abs(before).sum(axis=1)
        assert_mask(mask, rates[name])
        np.testing.assert_allclose(after, before * mask[:, None], atol=1e-6)
        assert np.ptp(mask, axis=0).any()  # each row has its own
    assert 0.4 < (gradients["params"]["lstm_2"]["recurrent"] == 0).mean() < 0.65


def test_only_the_penalty_on_size_sees_the_outputs_dropout(variables):
    params = {"model": variables["params"], "heads": {"next_word": {"bias": np.zeros(20, "f4")}}}
    objective, key = objective_for(PLAIN.replace(output_dropout=0.5)), jax.random.key(0)

    @jax.jit
    def both():
        carry = objective.init_carry(3)
        return [objective(params, carry, window(0), keys).losses for keys in (None, Keys(key, key))]

    plain, dropped = both()
    assert_trees_close(dropped["temporal_loss"], plain["temporal_loss"], 1e-9)
    assert dropped["activation_loss"].total > 1.1 * plain["activation_loss"].total


def test_its_lstms_are_layers_for_the_optimizer():
    numbers = layer_stacks.layer_numbers(param_shapes(SIZES, ["next_word"]))
    found = {name: {int(n) for n in jax.tree.leaves(x)} for name, x in numbers["model"].items()}
    assert found == {"words": {0}, "lstm_0": {1}, "lstm_1": {2}, "lstm_2": {3}}
