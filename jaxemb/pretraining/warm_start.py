"""Starting from a trained model (`init_from`), perhaps with new words and more positions."""

import functools

import jax
import numpy as np

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.devices import sharding
from jaxemb.errors import ConfigError, warn
from jaxemb.models.architecture import Params
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.registry import architecture_of, kind_of
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.text.vocabularies.vocabulary import Vocabulary


def grown(architecture: ModelConfig, config: RunConfig) -> ModelConfig:
    """With a longer table of positions, if the user asks for one. A preset's does not count."""
    asked = config.model.by_short_key().get("num_positions", 0)
    is_longer = asked > architecture.by_short_key().get("num_positions", asked)
    if is_longer and "num_positions" in config.given("model"):
        return architecture.replace(num_positions=asked)
    return architecture


def with_architecture(config: RunConfig, architecture: ModelConfig) -> RunConfig:
    """The config for continuing a model: its architecture, with the config's own dropout."""
    if kind_of(architecture) != kind_of(config.model):
        raise ConfigError(
            f"init_from names a model of the kind {kind_of(architecture)}, and the config is for"
            f" {kind_of(config.model)}. Start from a preset of the same kind."
        )
    return config.replace(model=architecture.replace(**config.model.dropouts()))


def warn_of_ignored_keys(asked: RunConfig, model: ModelConfig) -> None:
    wanted = asked.model.by_short_key()
    actual = model.by_short_key()
    keys = sorted(asked.given("model") & wanted.keys())
    if ignored := [key for key in keys if wanted[key] != actual[key]]:
        kept = ", ".join(f"model.{key} stays {actual[key]}" for key in ignored)
        warn(f"The architecture comes from init_from, so {kept}.")


def continue_from(
    fresh: Params, start: StoredModel, model: ModelConfig, vocabulary: Vocabulary
) -> tuple[Params, list[str]]:
    """Fresh parameters with those of `start` in their place, and the heads that stay fresh."""
    heads = {name: head for name, head in start.params["heads"].items() if name in fresh["heads"]}
    old = {"model": start.params["model"], "heads": heads}
    old = architecture_of(model).adapt(old, model, start.vocabulary, vocabulary)
    # A head made for other settings, such as a generator of another size, starts afresh.
    shapes = functools.partial(jax.tree.map, np.shape)
    kept = {
        name: sharding.place_like(head, fresh["heads"][name])
        for name, head in old["heads"].items()
        if shapes(head) == shapes(fresh["heads"][name])
    }
    placed = sharding.place_like(old["model"], fresh["model"])
    fresh_heads = sorted(fresh["heads"].keys() - kept.keys())
    return {"model": placed, "heads": fresh["heads"] | kept}, fresh_heads
