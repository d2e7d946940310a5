"""Setting up a run that trains vectors: its model, its microbatches, and its held-out score."""

import dataclasses
import functools
import math
from typing import cast

import jax
from jax.sharding import Mesh

from jaxemb.batching.packing import TOKENS_PER_DEVICE
from jaxemb.batching.preprocessor import SubwordPreprocessor
from jaxemb.checkpoint import native
from jaxemb.checkpoint.huggingface.sentence_folder import write_modules
from jaxemb.checkpoint.model_files import read_model
from jaxemb.checkpoint.sentence_modules import STEPS_HEAD, SentenceModules
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.devices import hosts, sharding
from jaxemb.errors import ConfigError, check_choice, warn
from jaxemb.evaluation.text_scores import TextTest, read_text_test
from jaxemb.formats.inputs import name_inputs
from jaxemb.formats.readers.pairs.text_benchmarks import has_named_columns, recognize_text_test
from jaxemb.formats.reading import RecordOptions
from jaxemb.inference.model import Model
from jaxemb.inference.sentence_vectors import modules_of, vector_size
from jaxemb.models.architecture import Params
from jaxemb.models.attention_choice import module_for_devices
from jaxemb.models.model_config import Traits
from jaxemb.models.registry import architecture_of
from jaxemb.progress import say
from jaxemb.storage.cache import hash_json
from jaxemb.tasks.contrastive.text_items import ItemMaker
from jaxemb.tasks.contrastive.vector_batches import VectorBatches, count_tokens
from jaxemb.tasks.contrastive.vector_loss import VectorLoss
from jaxemb.tasks.contrastive.vector_tasks import VECTOR_TASKS
from jaxemb.tasks.finetune_config import FinetuneConfig, TaskDataConfig, resolve_defaults
from jaxemb.tasks.starting_model import with_dropout
from jaxemb.tasks.tuning import Tuning
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.training.loop import Feed
from jaxemb.training.run_folder import RunFolder, read_run_config
from jaxemb.training.trainer import Trainer

# A CPU takes up to so many tokens at once. Past that, it is as fast in smaller microbatches.
_CPU_UNDIVIDED_TOKENS, _CPU_MICROBATCH_TOKENS = 8192, 2048
_USUAL_LENGTH = 512


class VectorTuning(Tuning):
    # `set_up` opens these for each run.
    _model: StoredModel
    _modules: SentenceModules

    def __init__(self, settings: FinetuneConfig):
        task = self._task = VECTOR_TASKS[settings.task.kind](settings)
        data = settings.data
        self._test = _read_test(data) if data.eval else task.held_out_test()
        self.has_held_out = bool(self._test)
        self._metric = settings.task.metric
        if self._test and self._metric == "auto":
            self._metric = self._test.metrics[0]
        elif self._test:
            check_choice("For this held-out data, task.metric", self._metric, self._test.metrics)

    def fingerprint(self) -> str:
        return hash_json([self._task.train, self._task.held_out])

    def set_up(
        self, settings: FinetuneConfig, asked: FinetuneConfig, resumed: RunFolder | None
    ) -> tuple[Trainer, Feed]:
        task, mesh = self._task, sharding.make_mesh()
        start = read_model(resumed.root) if resumed else _read_start(settings)
        model = self._model = start if resumed else task.for_training(start)
        traits = model.config.traits()
        modules = self._modules = _with_length(task.pooling(model), traits, settings.data.length)
        compare = task.comparison(vector_size(modules, traits.dim))

        length, tokenizer = modules.max_length, cast(Tokenizer, model.vocabulary)
        preprocessor = SubwordPreprocessor(tokenizer, traits.num_types, length, traits.causal)
        maker = ItemMaker(preprocessor, modules)
        tokens, cut = count_tokens(task, maker)
        self._say_what_was_read()
        if cut:
            warn(f"Texts of {cut:,} example(s) were cut to {length:,} pieces. See data.length.")

        steps_per_epoch = len(task.train) / task.batch_size
        factor = task.learning_rate_factor(start)
        settings = resolve_defaults(settings, asked, model, steps_per_epoch, factor)
        if resumed and "learning_rate" not in asked.given("optimizer"):
            # The default depended on the starting model, which the run no longer has.
            first = read_run_config(resumed.root, FinetuneConfig).optimizer.learning_rate
            settings = settings.replace(optimizer=settings.optimizer.replace(learning_rate=first))
        if "accumulation" not in asked.given("train"):
            count = _count_microbatches(tokens / steps_per_epoch, mesh)
            settings = settings.replace(train=settings.train.replace(accumulation=count))
        train = settings.train
        module = module_for_devices(model.config, train.dtype, train.attention, mesh, training=True)
        num_texts = task.num_columns * task.batch_size
        loss = VectorLoss(module, modules, compare, num_texts, train.accumulation)
        trainer = Trainer(settings, loss, mesh)
        batches = VectorBatches(task, maker, mesh, settings.seed, train.accumulation)
        _check_fits(trainer, batches)

        caching = f" in {train.accumulation:,} cached microbatches" * (train.accumulation > 1)
        return trainer, Feed(
            batches,
            f"{train.steps:,} steps of {task.batch_size:,}{caching}",
            lambda steps: {"epoch": steps / steps_per_epoch},
            functools.partial(self._evaluate, self._test, mesh) if self._test else None,
            train.checkpoint_every,
            self._metric,
            evaluates_start=bool(self._test),
        )

    def _say_what_was_read(self) -> None:
        task = self._task
        if hosts.is_leader():
            held_out = f", and {len(task.held_out):,} held out" if task.held_out else ""
            say(f"Read {len(task.train):,} examples{held_out}. The first: {task.train[0]!r:.400}")

    def _evaluate(
        self, test: TextTest, mesh: Mesh, params: Params, _steps: int
    ) -> dict[str, float]:
        """Each host gathers the parameters, and scores the model as `evaluate` would."""
        whole = sharding.gather_to_host(mesh, params)
        model = dataclasses.replace(self._model, params={"model": whole["model"], "heads": {}})
        if STEPS_HEAD in whole["heads"]:
            modules = modules_of(model).with_step_params(whole["heads"][STEPS_HEAD])
            model = dataclasses.replace(model, sentence_modules=lambda: modules)
        scores = test.score(Model(model))
        return {name: scores[name] for name in test.metrics}

    def describe_in(self, run: RunFolder) -> None:
        model = self._model
        if hosts.is_leader():
            native.write_description(run.root, model.config, model.vocabulary, tuned_vectors=True)
            write_modules(model, run.root)
        hosts.wait_for_all()

    def pretrained_params(self) -> Params:
        steps = self._modules.step_params()
        return {"model": self._model.params["model"], "heads": {STEPS_HEAD: steps} if steps else {}}


def _read_start(settings: FinetuneConfig) -> StoredModel:
    if not settings.init_from:
        raise ConfigError("Set init_from to the model to fine-tune.")
    model = with_dropout(read_model(settings.init_from), settings.task.dropout)
    if architecture_of(model.config).unit != "pieces":
        raise ConfigError(
            f"`finetune {settings.task.kind}` trains a subword model, such as BERT, and"
            f" {settings.init_from} reads whole words."
        )
    # Its heads would no longer fit the trained layers.
    return dataclasses.replace(model, params=model.params | {"heads": {}}, task=None)


def _with_length(modules: SentenceModules, traits: Traits, asked: int | None) -> SentenceModules:
    own = modules.max_length
    if own == traits.max_length:  # That may be thousands, which no one has asked for.
        own = min(own, _USUAL_LENGTH)
    return dataclasses.replace(modules, max_length=min(asked or own, traits.max_length))


def _read_test(data: TaskDataConfig) -> TextTest:
    """data.eval may be laid out as data.train is, or be a benchmark with its own columns."""
    names = name_inputs(data.eval, "files")
    usual = RecordOptions(encoding=data.encoding)
    options = data.options if has_named_columns(names, data.options) else usual
    kind = recognize_text_test(names, options)
    return read_text_test(kind or "retrieval", names, options if kind else data.options)


def _count_microbatches(batch_tokens: float, mesh: Mesh) -> int:
    """Caching costs a second forward pass, so a batch that is small enough stays whole."""
    tokens = batch_tokens / mesh.size
    if sharding.platform(mesh) != "cpu":
        return math.ceil(tokens / TOKENS_PER_DEVICE)
    return 1 if tokens <= _CPU_UNDIVIDED_TOKENS else math.ceil(tokens / _CPU_MICROBATCH_TOKENS)


def _check_fits(trainer: Trainer, batches: VectorBatches) -> None:
    batch, length = batches(0)

    def of_all_hosts(own: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(own) * jax.process_count(), *own.shape[1:]), own.dtype)

    trainer.check_batch_fits(jax.tree.map(of_all_hosts, batch), length)
