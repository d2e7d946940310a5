"""A `Trainer` with what pre-training adds: phases, and batches from corpora."""

import functools
import math
import statistics
import zlib
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxemb.batching.sampling import Rows, share_rows, whole_rows
from jaxemb.devices import sharding
from jaxemb.errors import ConfigError
from jaxemb.models.architecture import Params
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.lm_evaluation import Evaluator
from jaxemb.pretraining.objectives.objective import Objective
from jaxemb.pretraining.run_config import Phase, RunConfig, make_causal_start, make_objective
from jaxemb.training import layer_stacks
from jaxemb.training.loop import Feed
from jaxemb.training.loss import Batch
from jaxemb.training.step import State
from jaxemb.training.trainer import Shapes, Trainer

_LATER_SIZES = "the sizes in train.phases (train.phases=[] has no later phase)"


class CorpusTrainer(Trainer):
    config: RunConfig
    objective: Objective
    may_unroll = True

    def __init__(self, config: RunConfig, vocab_size: int, mesh: Mesh):
        divisor = mesh.size * config.train.accumulation
        for phase in config.phases:
            if phase.batch_size % divisor:
                raise ConfigError(
                    f"A batch of {phase.batch_size} does not split over {mesh.size} device(s) and"
                    f" {config.train.accumulation} accumulation step(s)."
                    f" Make train.batch_size a multiple of {divisor}."
                )
        super().__init__(config, make_objective(config, vocab_size, mesh), mesh)

    @functools.cached_property
    def _causal_start(self) -> Objective:
        return make_causal_start(self.config, self.objective.vocab_size, self.mesh)

    def objective_in(self, phase: Phase) -> Objective:
        return self._causal_start if phase.is_causal else self.objective

    def objective_for(self, batch: Shapes) -> Objective:
        is_causal = (
            self.config.causal_steps and batch.keys() == self._causal_start.row_shapes(0).keys()
        )
        return self._causal_start if is_causal else self.objective

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """What the objective holds fixed gets no update, not even from weight decay."""
        fixed = tuple(f"{path}/" for path in self.objective.fixed)
        if not fixed:
            return super().optimizer

        def unless_fixed(path: jax.tree_util.KeyPath, update: jax.Array) -> jax.Array:
            is_fixed = f"{'/'.join(layer_stacks.path_names(path))}/".startswith(fixed)
            return jnp.zeros_like(update) if is_fixed else update

        hold = optax.stateless(lambda updates, _: jax.tree.map_with_path(unless_fixed, updates))
        return optax.chain(super().optimizer, hold)

    def init(self) -> State:
        """Refuses what it can before the corpus is tokenized, which may take hours."""
        if not self.config.train.epochs:
            self.config.check_warmup()
            self.config.check_causal_start()
        for phase, steps in self.config.steps_in_phases(self.config.train.steps):
            if steps:
                batch = self.objective_in(phase).blank_batch(phase.batch_size, phase.length)
                key = _LATER_SIZES if phase.number else "train.batch_size"
                self.check_batch_fits(batch, phase.length, key)
        return super().init()

    def describe_execution(self, batch: Shapes) -> str:
        is_fused = self.objective.module.attention_kernel
        return f"{'fused attention, ' if is_fused else ''}{super().describe_execution(batch)}"

    def set_steps_from_epochs(self, corpora: Sequence[Corpus]) -> None:
        train = self.config.train
        rows = self._count_rows(corpora, self.config.data.length)
        steps = math.ceil((train.epochs or 1) * rows / train.batch_size)
        self.config = self.config.replace(train=train.replace(steps=steps))

    def keep_causal_steps(self, before: RunConfig) -> None:
        """A run that has begun to mask never returns to its causal start, even if extended."""
        config = self.config
        if config.causal_steps != before.causal_steps:
            objective = config.objective.replace(causal_start=before.causal_steps)
            self.config = config.replace(objective=objective)

    def feed(self, train: Sequence[Corpus], held_out: Mapping[str, Corpus]) -> Feed:
        config = self.config
        config.check_causal_start()
        weights: Sequence[float] = config.data.weights or list(map(self._size_of, train))
        if self.objective.carries_state:
            weights = whole_rows(config.train.batch_size, weights)
        held_out_sizes = sorted((name, int(corpus.size)) for name, corpus in held_out.items())
        return Feed(
            functools.partial(self._batch, train, weights),
            _describe(train, weights),
            functools.partial(self._position, train),
            self._evaluation(held_out) if held_out else None,
            config.train.eval_every or config.train.checkpoint_every,
            new_phases=[phase.first_step for phase in config.phases[1:]],
            held_out_id=zlib.crc32(repr(held_out_sizes).encode()),
        )

    def _count_rows(self, corpora: Sequence[Corpus], length: int) -> float:
        return sum(self.objective.count_rows(corpus, length) for corpus in corpora)

    def _size_of(self, corpus: Corpus) -> float:
        """Mixed by their numbers of rows, all corpora finish an epoch at the same step."""
        if self.objective.overlapping_rows:
            return corpus.size
        return math.ceil(self.objective.count_rows(corpus, self.config.data.length))

    def _batch(
        self, corpora: Sequence[Corpus], weights: Sequence[float], step: int
    ) -> tuple[Batch, int]:
        phase = self.config.phase_at(step)
        number, _, length, size, _ = phase
        first_step = min(each.first_step for each in self.config.phases if each.number == number)
        skips = self.config.train.rewind.items()
        skipped = sum(count for at, count in skips if first_step <= at <= step)
        within = sharding.local_rows(self.mesh, size)
        rows = Rows((self.config.seed, number), step - first_step + skipped, size, within)
        shares = [
            self.objective_in(phase).batch(corpora[index], share, length)
            for index, share in share_rows(rows, weights).items()
        ]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *shares), length

    def _position(self, corpora: Sequence[Corpus], steps: int) -> dict[str, float]:
        """An epoch is as much text as all the corpora have together."""
        tokens, epoch = 0, 0.0
        for phase, count in self.config.steps_in_phases(steps):
            tokens += count * phase.batch_size * phase.length
            epoch += count * phase.batch_size / self._count_rows(corpora, phase.length)
        return {"tokens": tokens, "epoch": epoch}

    def _evaluation(self, sets: Mapping[str, Corpus]) -> Callable[[Params, int], dict[str, float]]:
        loop = self.config.train
        # Counting refuses a corpus that cannot be scored, before any training.
        self._count_rows(list(sets.values()), self.config.data.length)

        @functools.cache
        def evaluator(phase: Phase) -> Evaluator:
            rows = phase.batch_size // loop.accumulation
            return Evaluator(self.objective_in(phase), self.mesh, rows, phase.length)

        def evaluate(params: Params, steps: int) -> dict[str, float]:
            score = evaluator(self.config.phase_at(steps - 1))
            found = {name: score(params, sets[name], loop.eval_batches) for name in sets}
            if "" in found:
                return found[""]
            named = {f"{name}_{key}": x for name in found for key, x in found[name].items()}
            return {"loss": statistics.fmean(each["loss"] for each in found.values()), **named}

        return evaluate


def _describe(corpora: Sequence[Corpus], weights: Sequence[float]) -> str:
    sizes = " + ".join(f"{corpus.size:,}" for corpus in corpora)
    vocabulary = corpora[0].vocabulary
    target = f" into {len(vocabulary.target):,}" if vocabulary.target else ""
    description = f"a vocabulary of {len(vocabulary):,}{target}, {sizes} tokens of text"
    if len(corpora) > 1:
        shares = " + ".join(f"{100 * weight / sum(weights):.3g}%" for weight in weights)
        description += f" in {shares} of the rows"
    return description
