"""The `probes` of a run, which show at each evaluation what its model has learnt."""

import functools
import operator
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.devices import sharding
from jaxemb.errors import ConfigError, JaxembError, first_line, warn
from jaxemb.evaluation.lexical import word_test_scores
from jaxemb.evaluation.linear_probe import Tagged, tagging_scores
from jaxemb.formats.decoding import display_name
from jaxemb.formats.inputs import find_inputs
from jaxemb.formats.readers.word_benchmarks import read_word_test
from jaxemb.formats.reading import RecordOptions
from jaxemb.inference.model import Model
from jaxemb.models.architecture import Params
from jaxemb.models.model_config import ModelConfig
from jaxemb.pretraining.run_config import ProbesConfig
from jaxemb.tasks.data.tag_reader import read_tagged
from jaxemb.text.vocabularies.vocabulary import Vocabulary

Probe = Callable[[Model], dict[str, float]]


def read_probes(settings: ProbesConfig) -> dict[str, Probe]:
    """Their files are read now, so that a bad one is found before any training."""
    probes: dict[str, Probe] = {}
    if settings.pos:
        train = read_tagged(settings.pos.train, settings.pos)[: settings.pos.limit]
        held_out = read_tagged(settings.pos.eval, settings.pos)
        probes["pos"] = functools.partial(_best_layer, train, held_out)
    if settings.similarity:
        source, *others = find_inputs(settings.similarity, "files")
        if others:
            raise ConfigError(f"probes.similarity takes one file, not {1 + len(others):,}.")
        pairs = read_word_test(source, RecordOptions(), "word-similarity")
        probes["similarity"] = functools.partial(word_test_scores, pairs, name=display_name(source))
    return probes


def _best_layer(train: Tagged, held_out: Tagged, model: Model) -> dict[str, float]:
    return max(tagging_scores(train, held_out, model), key=operator.itemgetter("accuracy"))


def run_probes(
    probes: dict[str, Probe],
    config: ModelConfig,
    vocabulary: Vocabulary,
    mesh: Mesh,
    params: Params,
) -> dict[str, dict[str, float]]:
    """Each host gathers the parameters, and scores them on its own devices.

    A probe that fails must not end the run, whose checkpoint is yet to be saved.
    """
    whole = sharding.gather_to_host(mesh, params)
    model = Model(StoredModel(config, whole, vocabulary))
    scores = {}
    for name, probe in probes.items():
        try:
            scores[name] = probe(model)
        except (JaxembError, jax.errors.JaxRuntimeError) as error:
            warn(f"probes.{name} has no score: {first_line(error)}")
    return scores
