"""DistilBERT's objective: follow a teacher's guesses at hidden pieces, and its vectors."""

import operator
from typing import Literal, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import NonNegativeFloat, PositiveFloat

from jaxemb.checkpoint.loaded import ModelName
from jaxemb.checkpoint.model_files import read_model
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.errors import ConfigError
from jaxemb.layers.basic import apply
from jaxemb.layers.dense import Dense
from jaxemb.models.architecture import Params
from jaxemb.models.encoder_config import EncoderConfig
from jaxemb.models.registry import (
    architecture_of,
    build_module,
    init_params,
    param_shapes,
)
from jaxemb.pretraining.data.batches import MaskedBatch
from jaxemb.pretraining.objectives.masked_lm import MaskedPieces, MaskingConfig, encode
from jaxemb.pretraining.objectives.objective import Setup, outcome_of
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.training.loss import Carry, Execution, Keys, Outcome, Score, classify


class DistillationConfig(MaskingConfig):
    name: Literal["distillation"] = "distillation"
    teacher: ModelName
    temperature: PositiveFloat = 2.0
    teacher_weight: NonNegativeFloat = 5.0
    masked_word_weight: NonNegativeFloat = 2.0
    cosine_weight: NonNegativeFloat = 1.0

    def vocabularies(self) -> dict[str, str]:
        return {"objective.teacher": self.teacher}


class Distillation(MaskedPieces):
    """A teacher with no masked-word head, such as a sentence model, teaches by vectors alone."""

    Config, kinds = DistillationConfig, ("encoder",)

    def __init__(self, config: DistillationConfig, setup: Setup):
        super().__init__(config, setup)
        stored = read_model(config.teacher)
        self.teacher, teacher = stored.config, stored.config.traits()
        if (
            architecture_of(self.teacher).unit != self.unit
            or teacher.causal
            or teacher.summary_last
        ):
            raise ConfigError(f"objective.teacher: {config.teacher} cannot read masked text.")
        if setup.longest_row > teacher.max_length:
            raise ConfigError(f"objective.teacher reads at most {teacher.max_length} pieces a row.")
        self._teaching = build_module(self.teacher, jnp.dtype(self.dtype).name)
        self.temperature = config.temperature
        self.pieces = len(stored.vocabulary or ())
        heads = {
            name: head for name, head in stored.params["heads"].items() if name == "masked_word"
        }
        self.frozen: Params = {"model": stored.params["model"], "heads": heads}
        self.loss_weights = {
            "masked_word_loss": config.masked_word_weight,
            "cosine_loss": config.cosine_weight,
            **({"teacher_loss": config.teacher_weight} if heads else {}),
        }
        self.widen = Dense(teacher.dim) if teacher.dim != self.traits.dim else None

    def with_execution(self, execution: Execution) -> Self:
        other = super().with_execution(execution)
        other._teaching = execution.applied_to(self._teaching)
        return other

    def init(self, key: jax.Array) -> Params:
        keys = jax.random.split(key)
        params = init_params(self.model, ["masked_word"], 0, keys[0])
        if self.widen:
            params["heads"]["widen"] = self.widen.init(keys[1], jnp.zeros(self.traits.dim))[
                "params"
            ]
        return params

    def head_start(self, vocabulary: Vocabulary) -> StoredModel | None:
        """A student that differs only in depth starts from evenly spaced layers of the teacher."""
        if type(self.teacher) is not type(self.model):
            return None
        student, theirs = cast(EncoderConfig, self.model), dict(self.frozen["model"])
        depth = len(theirs["layers"]["mlp_in"]["bias"])
        chosen = np.linspace(0, depth - 1, 1 if student.shared_layers else student.num_layers)
        theirs["layers"] = jax.tree.map(
            operator.itemgetter(chosen.round().astype(int)), theirs["layers"]
        )
        tables = theirs["embeddings"] = dict(theirs["embeddings"])
        if (
            not student.embeddings.num_types and {"types", "positions"} <= tables.keys()
        ):  # every piece had the first type
            positions = tables["positions"]["embedding"] + tables.pop("types")["embedding"][0]
            tables["positions"] = {"embedding": positions}
        fits = jax.tree.map(np.shape, theirs) == jax.tree.map(
            np.shape, param_shapes(student)["model"]
        )
        return StoredModel(student, self.frozen | {"model": theirs}, vocabulary) if fits else None

    def __call__(
        self, params: Params, carry: Carry, batch: MaskedBatch, keys: Keys | None
    ) -> Outcome:
        states = encode(self.model, self.module, params["model"], batch, keys)
        logits = self.predict_masked(self.model, params, states, batch)
        outcome = outcome_of({"masked_word": classify(logits, batch["targets"], batch["weights"])})

        wanted = encode(self.teacher, self._teaching, params["frozen"]["model"], batch, None)
        found = apply(self.widen, params["heads"]["widen"], states) if self.widen else states
        distance = optax.cosine_distance(found, wanted, epsilon=1e-8)
        outcome.losses["cosine_loss"] = Score.of(
            distance, (batch["segment_ids"] > 0).astype(jnp.float32)
        )
        if "teacher_loss" in self.loss_weights:
            guesses = self.predict_masked(self.teacher, params["frozen"], wanted, batch)
            ours, theirs = (
                jax.nn.log_softmax(x[..., : self.pieces] / self.temperature)
                for x in (logits, guesses)
            )
            # The square of the temperature keeps the gradient's size, whatever the temperature.
            divergence = (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1) * self.temperature**2
            outcome.losses["teacher_loss"] = Score.of(divergence, batch["weights"])
        return outcome

    def flops_per_token(self, length: int) -> float:
        return super().flops_per_token(length) + self.masked_flops(self.teacher, length) / 3
