"""GPT's objective: predict each piece from those before it."""

from jaxemb.batching.sampling import Rows
from jaxemb.errors import ConfigError
from jaxemb.models.architecture import Params
from jaxemb.models.heads.pretraining_heads import logits_for_loss, output_heads, output_table
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.data.encoder_rows import NextPieceBatch, next_piece_batch
from jaxemb.pretraining.objectives.masked_lm import encode
from jaxemb.pretraining.objectives.objective import (
    Objective,
    ObjectiveConfig,
    RowShapes,
    Setup,
    outcome_of,
)
from jaxemb.training.loss import Carry, Keys, Outcome, classify


class CausalLM(Objective[NextPieceBatch]):
    needed_heads = ("next_piece",)
    main_term = "next_piece"

    def __init__(self, config: ObjectiveConfig, setup: Setup):
        super().__init__(config, setup)
        if not self.traits.causal:
            raise ConfigError("The objective 'causal_lm' needs model.causal=true.")
        if self.traits.table_width not in (None, self.traits.dim):
            raise ConfigError(
                "causal_lm scores through the embeddings: unset model.embedding_width."
            )
        self.loss_weights = {"next_piece_loss": 1.0}
        self.heads = output_heads(self.traits)

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> NextPieceBatch:
        return next_piece_batch(corpus, rows, length)

    def row_shapes(self, length: int) -> RowShapes:
        return dict.fromkeys(("piece_ids", "segment_ids", "targets", "weights"), (length,))

    def count_rows(self, corpus: Corpus, length: int) -> float:
        return corpus.size / length

    def __call__(
        self, params: Params, carry: Carry, batch: NextPieceBatch, keys: Keys | None
    ) -> Outcome:
        states = encode(self.model, self.module, params["model"], batch, keys)
        logits = logits_for_loss(states, output_table(params), self.dtype, self.module.layout)
        return outcome_of({"next_piece": classify(logits, batch["targets"], batch["weights"])})

    def flops_per_token(self, length: int) -> float:
        head = self.traits.dim * (self.traits.vocab_size or 0)
        return self.model.flops_per_token(length) + 6 * head
