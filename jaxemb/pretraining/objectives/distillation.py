"""DistilBERT's objective: match a teacher's predictions of masked pieces, and its vectors."""

from typing import Self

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
from jaxemb.models.heads.pretraining_heads import output_heads
from jaxemb.models.registry import architecture_of, build_module, init_params, param_shapes
from jaxemb.models.transformer.encoder_config import EncoderConfig
from jaxemb.pretraining.data.masking import MaskedBatch
from jaxemb.pretraining.objectives.masked_lm import MaskedPieces, MaskingConfig, encode
from jaxemb.pretraining.objectives.objective import Setup, outcome_of
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.training.loss import Carry, Execution, Keys, Outcome, Score, classify


class DistillationConfig(MaskingConfig):
    teacher: ModelName
    temperature: PositiveFloat = 2.0
    teacher_weight: NonNegativeFloat = 5.0
    masked_word_weight: NonNegativeFloat = 2.0
    cosine_weight: NonNegativeFloat = 1.0

    def vocabularies(self) -> dict[str, str]:
        return {"objective.teacher": self.teacher}


class Distillation(MaskedPieces):
    """A teacher with no masked-word head, such as a sentence model, teaches by vectors alone."""

    Config = DistillationConfig
    kinds = ("encoder",)
    config: DistillationConfig
    model: EncoderConfig

    def __init__(self, config: DistillationConfig, setup: Setup):
        super().__init__(config, setup)
        stored = read_model(config.teacher)
        self.teacher = stored.config
        teacher = self.teacher.traits()
        reads_pieces = architecture_of(self.teacher).unit == "pieces"
        if not reads_pieces or teacher.causal or teacher.summary_last:
            raise ConfigError(f"objective.teacher: {config.teacher} cannot read masked text.")
        if setup.longest_row > teacher.max_length:
            raise ConfigError(f"objective.teacher reads at most {teacher.max_length} pieces a row.")
        self._teacher_module = build_module(self.teacher, jnp.dtype(self.dtype).name)
        self._num_pieces = len(stored.vocabulary or ())
        needed = output_heads(teacher)
        heads = {name: head for name, head in stored.params["heads"].items() if name in needed}
        has_output = len(heads) == len(needed)
        self.frozen: Params = {"model": stored.params["model"], "heads": heads}
        self.loss_weights = {
            "masked_word_loss": config.masked_word_weight,
            "cosine_loss": config.cosine_weight,
            **({"teacher_loss": config.teacher_weight} if has_output else {}),
        }
        self.widen = Dense(teacher.dim) if teacher.dim != self.traits.dim else None

    def with_execution(self, execution: Execution) -> Self:
        other = super().with_execution(execution)
        other._teacher_module = execution.applied_to(self._teacher_module)
        return other

    def init(self, key: jax.Array) -> Params:
        keys = jax.random.split(key)
        params = init_params(self.model, output_heads(self.traits), 0, keys[0])
        if self.widen:
            variables = self.widen.init(keys[1], jnp.zeros(self.traits.dim))
            params["heads"]["widen"] = variables["params"]
        return params

    def initial_model(self, vocabulary: Vocabulary) -> StoredModel | None:
        """A student that differs only in depth starts from evenly spaced layers of the teacher."""
        if type(self.teacher) is not type(self.model):
            return None
        student = self.model
        params = dict(self.frozen["model"])
        depth = len(params["layers"]["mlp_in"]["kernel"])
        count = 1 if student.shared_layers else student.num_layers
        chosen = np.linspace(0, depth - 1, count).round().astype(int)
        params["layers"] = jax.tree.map(lambda stack: stack[chosen], params["layers"])
        tables = params["embeddings"] = dict(params["embeddings"])
        if not student.embeddings.num_types and {"types", "positions"} <= tables.keys():
            # The teacher would have added the first token type's vector to every piece.
            positions = tables["positions"]["embedding"] + tables.pop("types")["embedding"][0]
            tables["positions"] = {"embedding": positions}
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, param_shapes(student)["model"]):
            return None
        return StoredModel(student, self.frozen | {"model": params}, vocabulary)

    def __call__(
        self, params: Params, carry: Carry, batch: MaskedBatch, keys: Keys | None
    ) -> Outcome:
        states = encode(self.model, self.module, params["model"], batch, keys)
        logits = self.predict_masked(self.model, params, states, batch)
        outcome = outcome_of({"masked_word": classify(logits, batch["targets"], batch["weights"])})

        frozen = params["frozen"]
        teacher_states = encode(self.teacher, self._teacher_module, frozen["model"], batch, None)
        widened = apply(self.widen, params["heads"]["widen"], states) if self.widen else states
        distance = optax.cosine_distance(widened, teacher_states, epsilon=1e-8)
        weights = (batch["segment_ids"] > 0).astype(jnp.float32)
        outcome.losses["cosine_loss"] = Score.of(distance, weights)
        if "teacher_loss" in self.loss_weights:
            temperature = self.config.temperature
            teacher_logits = self.predict_masked(self.teacher, frozen, teacher_states, batch)
            student = jax.nn.log_softmax(logits[..., : self._num_pieces] / temperature)
            teacher = jax.nn.log_softmax(teacher_logits[..., : self._num_pieces] / temperature)
            # The square of the temperature keeps the gradient's size, whatever the temperature.
            divergence = (jnp.exp(teacher) * (teacher - student)).sum(axis=-1) * temperature**2
            outcome.losses["teacher_loss"] = Score.of(divergence, batch["weights"])
        return outcome

    def flops_per_token(self, length: int) -> float:
        return super().flops_per_token(length) + self.masked_flops(self.teacher, length) / 3
