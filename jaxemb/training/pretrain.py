"""The jobs that users start: pre-train, prepare a corpus, evaluate a language model."""

import tempfile
from pathlib import Path
from typing import Any

import jax
from etils import epath

from jaxemb import sharding
from jaxemb.checkpoint import native
from jaxemb.checkpoint.sources import read_model
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.config import override
from jaxemb.data.corpus import Corpus
from jaxemb.errors import ConfigError, ModelError
from jaxemb.formats.results import Table
from jaxemb.formats.storage import check_unused
from jaxemb.models.elmo import ElmoConfig
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.training import inputs, run_folder
from jaxemb.training.evaluation import Evaluator
from jaxemb.training.loop import Loop
from jaxemb.training.metrics import read_metrics
from jaxemb.training.objectives import make_objective
from jaxemb.training.pretrainer import Pretrainer
from jaxemb.training.run_folder import RunFolder
from jaxemb.training.settings import ConfigSource, Overrides, RunConfig


def pretrain(config: ConfigSource, workdir: str | Path, overrides: Overrides = None) -> Table:
    """Train a language model in `workdir`, or go on with the run that is there.

    `config` is a preset's name, a YAML file or a mapping, and `overrides` has dotted keys, as in
    `{"data.train": "corpus.txt", "train.steps": 100}`. Returns the rows of metrics.jsonl.
    """
    settings = RunConfig.read(config, overrides)
    splits = {"train": inputs.Split(settings, "train")}
    if settings.data.eval:
        splits["eval"] = inputs.Split(settings, "eval")
    sharding.join_hosts()
    run, mesh = RunFolder(workdir), sharding.make_mesh()
    with sharding.hosts_in_step():
        for split in () if run.has_checkpoint else splits.values():
            split.check()
    with run.claimed():
        resumes = run.has_checkpoint
        start = read_model(settings.init_from) if settings.init_from and not resumes else None
        if resumes:
            settings, vocabulary = _resume(settings, run)
        else:
            settings, vocabulary = _begin(settings, run, splits["train"], start)
        trainer = Pretrainer(settings, len(vocabulary), mesh)
        corpora = _corpora(splits, vocabulary, run)
        if resumes:
            step, state = run.restore(trainer.abstract_state)
        else:
            step, state = 0, trainer.init()
            start = start or trainer.objective.head_start(vocabulary)
            if start:
                state = state._replace(params=inputs.continue_from(state.params, start, vocabulary))
        Loop(trainer, trainer.feed(**corpora), run).run(state, step)
    return read_metrics(run.local)


def _begin(
    settings: RunConfig, run: RunFolder, train: inputs.Split, start: StoredModel | None
) -> tuple[RunConfig, Vocabulary]:
    if start:
        settings = inputs.with_architecture(settings, start.config)
    with sharding.hosts_in_step():
        if run.owns_local:
            vocabulary = inputs.choose_vocabulary(settings, train, start)
            model = inputs.with_vocab_size(settings, len(vocabulary)).model
            run.begin()
            if sharding.is_leader():
                native.write_description(run.root, model, vocabulary)
    return _described(settings, run)


def _resume(settings: RunConfig, run: RunFolder) -> tuple[RunConfig, Vocabulary]:
    settings, vocabulary = _described(settings, run)
    with sharding.hosts_in_step():
        run.check_unchanged(settings)
    return settings, vocabulary


def _described(settings: RunConfig, run: RunFolder) -> tuple[RunConfig, Vocabulary]:
    """The config, completed with what the run's folder says of the model."""
    architecture, vocabulary = native.read_description(run.root)
    if vocabulary is None:
        raise ModelError(f"{run.root} has lost its vocab.txt.")
    if settings.init_from:
        settings = inputs.with_architecture(settings, architecture)
    return inputs.with_vocab_size(settings, len(vocabulary)), vocabulary


def _corpora(
    splits: dict[str, inputs.Split], vocabulary: Vocabulary, run: RunFolder
) -> dict[str, Corpus]:
    folder = run.local / run_folder.CORPUS
    with sharding.hosts_in_step():
        for name, split in splits.items() if run.owns_local else ():
            split.prepare(vocabulary, folder / name)
    with sharding.hosts_in_step():
        return {name: split.open(vocabulary, folder / name) for name, split in splits.items()}


def prepare(config: ConfigSource, output: str | Path, overrides: Overrides = None) -> Corpus:
    """Tokenize `data.train` into a folder that `data.train` or `data.eval` can then name."""
    settings = RunConfig.read(config, overrides)
    split = inputs.Split(settings, "train")
    if split.prepared:
        raise ConfigError(f"{split.prepared.folder} is prepared already.")
    check_unused(output)
    split.check()
    start = read_model(settings.init_from) if settings.init_from else None
    vocabulary = inputs.choose_vocabulary(settings, split, start)
    split.prepare(vocabulary, Path(output))
    return Corpus(Path(output))


def evaluate(
    data: list[str], stored: StoredModel, model: str, overrides: Overrides = None
) -> dict[str, float]:
    """Score a language model, on text read and masked as in its own run if `model` names one."""
    changes = override({"data.eval": data, "train.attention": "reference"}, overrides or {})
    settings = RunConfig.read(_evaluation_settings(stored, epath.Path(model)), changes)
    split, mesh = inputs.Split(settings, "eval"), sharding.make_mesh(jax.local_devices())
    split.check()
    objective = make_objective(settings, len(stored.vocabulary or ()) or 1, mesh)
    needed = jax.eval_shape(objective.init, jax.random.key(0))["heads"]
    if missing := [name for name in needed if name not in stored.params["heads"]]:
        raise ModelError(
            f"{model} cannot be scored as a language model: it has no {missing[0]} head."
            " Continue its pre-training with init_from to give it one."
        )
    assert stored.vocabulary
    with tempfile.TemporaryDirectory() as temporary:
        split.prepare(stored.vocabulary, Path(temporary, "corpus"))
        corpus = split.open(stored.vocabulary, Path(temporary, "corpus"))
        batch_size = -(-settings.train.batch_size // mesh.size) * mesh.size
        evaluator = Evaluator(objective, mesh, corpus, batch_size, settings.data.length)
        params = jax.device_put(
            stored.params | {"frozen": objective.frozen}, sharding.replicated(mesh)
        )
        return evaluator(params, settings.train.eval_batches, show_progress=True)


def _evaluation_settings(stored: StoredModel, path: epath.Path) -> dict[str, Any]:
    settings: dict[str, Any] = {"model": stored.config.model_dump()}
    folder = path.parent.parent if native.is_checkpoint(path) else path
    if (folder / run_folder.CONFIG).exists() and (folder / run_folder.MANIFEST).exists():
        run = run_folder.read_run_config(folder, RunConfig)
        data = run.data.model_dump(include={"length", "pretokenized", "split_sentences"})
        return settings | {"objective": run.objective.model_dump(), "data": data}
    if isinstance(stored.config, ElmoConfig):
        return settings | {"data": {"length": 20}}
    config = stored.config
    pairs = "sentence_order" if config.family == "albert" else "next_sentence"
    masked = {"pairs": pairs if "pair" in stored.params["heads"] else "none"}
    objective = {"name": "causal_lm"} if config.causal else masked
    return settings | {"objective": objective, "data": {"length": min(128, config.max_length)}}
