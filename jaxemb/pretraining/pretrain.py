"""`jaxemb pretrain`: beginning or resuming a run that trains a language model."""

import functools
import math
import operator

from jaxemb.checkpoint import native
from jaxemb.checkpoint.arrays import saved_steps
from jaxemb.checkpoint.huggingface.sentence_folder import write_modules
from jaxemb.checkpoint.model_files import read_model
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.devices import hosts, sharding
from jaxemb.errors import ConfigError, ModelError, warn
from jaxemb.formats.results import Table
from jaxemb.pretraining import run_vocabulary, warm_start
from jaxemb.pretraining.corpus.raw_text import RawText
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.corpus_trainer import CorpusTrainer
from jaxemb.pretraining.named_corpora import held_out_corpora, training_corpora
from jaxemb.pretraining.run_config import RunConfig, count_predicted
from jaxemb.pretraining.run_probes import read_probes, run_probes
from jaxemb.progress import say
from jaxemb.storage.paths import Name
from jaxemb.storage.resumable import UNFINISHED
from jaxemb.storage.writing import check_writable, writing
from jaxemb.text.vocabularies.vocabulary import Vocabulary, with_summary
from jaxemb.training import run_folder
from jaxemb.training.config_changes import Changes, check_allowed, find_changes
from jaxemb.training.job_config import ConfigSource, Overrides
from jaxemb.training.loop import Feed, Loop
from jaxemb.training.monitoring.metrics import read_metrics
from jaxemb.training.run_folder import RunFolder
from jaxemb.training.step import State

_MAY_CHANGE = ("data.eval", "data.skip_bad_rows", "objective.causal_start")


def pretrain(config: ConfigSource, workdir: Name, overrides: Overrides = None) -> Table:
    """Train a language model in `workdir`, or resume the run that is there.

    `config` is a preset's name, a YAML file or a mapping, and `overrides` has dotted keys, as in
    `{"data.train": "corpus.txt", "train.steps": 100}`. Returns the rows of metrics.jsonl.
    """
    asked = RunConfig.read(config, overrides)
    run = RunFolder(workdir)
    check_writable(workdir)
    with hosts.together():
        job = _Pretraining(run.with_kept_defaults(asked), run)
        with run.locked():
            if run.has_checkpoint:
                job.resume()
            else:
                job.begin()
    return read_metrics(run.root)


class _Pretraining:
    def __init__(self, asked: RunConfig, run: RunFolder):
        self._asked, self._run = asked, run
        self._train = training_corpora(asked)
        self._held_out = held_out_corpora(asked)
        self._corpora = [*self._train, *self._held_out.values()]
        self._probes = read_probes(asked.probes)
        self._corpus_folder = run.root / run_folder.CORPUS
        if hosts.is_leader() and not run.has_checkpoint:
            for corpus in self._corpora:
                corpus.check()

    def begin(self) -> None:
        start = read_model(self._asked.init_from) if self._asked.init_from else None
        hosts.wait_for_all()  # Every host must first have seen that there is no checkpoint.
        if hosts.is_leader():
            self._write_description(start)
        hosts.wait_for_all()
        settings, vocabulary = self._read_description()
        trainer = self._trainer(settings, vocabulary)
        state = _initial_state(trainer, start, vocabulary)
        corpora = self._open_corpora(trainer, vocabulary)
        if not start:
            params = trainer.objective.with_corpus_statistics(state.params, corpora)
            state = state._replace(params=params)
        Loop(trainer, self._feed(trainer, vocabulary, corpora), self._run).run(state, 0, None)

    def resume(self) -> None:
        settings, vocabulary = self._read_description()
        before = run_folder.read_run_config(self._run.root, RunConfig)
        # A skip in train.rewind stays part of the run, whether or not later commands repeat it.
        old = before.train.rewind
        new = before.train.rewind | settings.train.rewind
        settings = settings.replace(train=settings.train.replace(rewind=new))
        until = min((step for step in new if new[step] != old.get(step)), default=math.inf)
        changes = find_changes(before, settings)
        check_allowed(changes, self._run.root, free=_MAY_CHANGE)
        self._check_prepared_sizes()
        if hosts.is_leader():
            self._discard_changed_held_out(changes)
        trainer = self._trainer(settings, vocabulary)
        corpora = self._open_corpora(trainer, vocabulary)
        if saved_steps(self._run.checkpoints)[-1] >= before.causal_steps:
            trainer.keep_causal_steps(before)
        feed = self._feed(trainer, vocabulary, corpora)
        step, state = self._run.restore(trainer.abstract_state, until)
        Loop(trainer, feed, self._run).run(state, step, before)

    def _trainer(self, settings: RunConfig, vocabulary: Vocabulary) -> CorpusTrainer:
        trainer = CorpusTrainer(settings, count_predicted(vocabulary), sharding.make_mesh())
        self._run.check_teacher(trainer.objective.frozen)
        return trainer

    def _discard_changed_held_out(self, changes: Changes) -> None:
        folder = self._corpus_folder
        for corpus in self._held_out.values():
            if not corpus.prepared and (corpus.key in changes or corpus.is_outdated(folder)):
                corpus.check()
                self._run.check_would_keep(corpus.names)
                with writing(folder):
                    (folder / corpus.subfolder).rmtree(missing_ok=True)
                say(f"{corpus.key} has changed. Its scores cannot be compared with earlier ones.")

    def _prepared_sizes(self) -> str:
        return " + ".join(f"{each.prepared.size:,}" for each in self._train if each.prepared)

    def _check_prepared_sizes(self) -> None:
        """A folder that was prepared again, from other text, would give other batches."""
        now = self._prepared_sizes()
        before = self._run.manifest().get("prepared", now)
        if before != now:
            raise ConfigError(
                f"data.train had {before or 'no'} prepared tokens when the run began, and now has"
                f" {now or 'none'}. Put that corpus back, or start a run in another folder with"
                " init_from set to this one."
            )

    def _write_description(self, start: StoredModel | None) -> None:
        """Write the model's architecture and vocabulary, which all hosts then read."""
        settings = self._asked
        self._run.check_would_keep(name for corpus in self._corpora for name in corpus.names)
        if start:
            architecture = warm_start.grown(start.config, settings)
            settings = warm_start.with_architecture(settings, architecture)
        vocabulary = run_vocabulary.given_vocabulary(settings, self._train, start)
        if not vocabulary:
            sources = [source for corpus in self._train for source in corpus.text.sources]
            text = RawText(sources, settings.reading)
            with text.workers() as workers:
                vocabulary = run_vocabulary.learn_vocabulary(settings, start, text, workers)
        vocabulary = with_summary(vocabulary, last=settings.model.traits().summary_last)
        model = run_vocabulary.with_vocab_size(settings, len(vocabulary)).model
        raw = [corpus for corpus in self._corpora if not corpus.prepared]
        stamps = {corpus.subfolder: corpus.stamp(vocabulary) for corpus in raw}
        self._clear_corpus(stamps)
        self._run.begin(prepared=self._prepared_sizes(), corpora=stamps)
        native.write_description(self._run.root, model, vocabulary)
        if start:
            write_modules(start, self._run.root)

    def _clear_corpus(self, stamps: dict[str, list[str]]) -> None:
        """Of what an earlier attempt tokenized, keep only what would come out the same."""
        folder = self._corpus_folder
        has_manifest = (self._run.root / run_folder.MANIFEST).exists()
        before = self._run.manifest().get("corpora", {}) if has_manifest else {}
        kept = []
        for name in before.keys() & stamps.keys():
            same_method, same_files = map(operator.eq, before[name], stamps[name])
            # An unfinished folder can tell for itself which of its shards are of changed files.
            if same_method and (same_files or (folder / name / UNFINISHED).exists()):
                kept.append(name)
        with writing(folder):
            for path in list(folder.iterdir()) if folder.exists() else []:
                if path.is_dir() and path.name not in kept:
                    path.rmtree()

    def _read_description(self) -> tuple[RunConfig, Vocabulary]:
        """The config, completed with what the run's folder says of the model."""
        settings = self._asked
        architecture, vocabulary = native.read_description(self._run.root)
        if vocabulary is None:
            raise ModelError(f"{self._run.root} has lost its vocab.txt.")
        if settings.init_from:
            settings = warm_start.with_architecture(settings, architecture)
            warm_start.warn_of_ignored_keys(self._asked, settings.model)
        return run_vocabulary.with_vocab_size(settings, len(vocabulary)), vocabulary

    def _open_corpora(self, trainer: CorpusTrainer, vocabulary: Vocabulary) -> list[Corpus]:
        """Tokenize all the text that needs it. Returns the corpora to train on."""
        arguments = vocabulary, self._corpus_folder, trainer.config.legacy
        if hosts.is_leader():
            for corpus in self._corpora:
                corpus.prepare(*arguments)
        hosts.wait_for_all()
        train = [corpus.open(*arguments) for corpus in self._train]
        if self._asked.train.epochs:
            trainer.set_steps_from_epochs(train)
        return train

    def _feed(self, trainer: CorpusTrainer, vocabulary: Vocabulary, train: list[Corpus]) -> Feed:
        arguments = vocabulary, self._corpus_folder, trainer.config.legacy
        held_out = {name: corpus.open(*arguments) for name, corpus in self._held_out.items()}
        probe = functools.partial(
            run_probes, self._probes, trainer.config.model, vocabulary, trainer.mesh
        )
        return trainer.feed(train, held_out)._replace(probe=probe if self._probes else None)


def _initial_state(
    trainer: CorpusTrainer, start: StoredModel | None, vocabulary: Vocabulary
) -> State:
    state = trainer.init()
    config = trainer.config
    params = state.params
    source = start or trainer.objective.initial_model(vocabulary)
    if source:
        params, fresh = warm_start.continue_from(params, source, config.model, vocabulary)
        if start and fresh:
            listed = ", ".join(fresh)
            warn(f"{config.init_from} lacks these heads, so they start at random: {listed}.")
    return state._replace(params=trainer.objective.with_given_values(params, vocabulary))
