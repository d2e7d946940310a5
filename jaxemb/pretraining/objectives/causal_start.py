"""The first steps of a masked language model, in which it predicts what comes next.

Every token is then a target, where masking makes targets of only a few.
"""

import numpy as np
from jaxtyping import Int

from jaxemb.batching.sampling import Rows
from jaxemb.models.architecture import Params
from jaxemb.models.heads.pretraining_heads import masked_word_logits
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.data.encoder_rows import (
    Flags,
    NextPieceBatch,
    count_packed_rows,
    packed_examples,
)
from jaxemb.pretraining.objectives.masked_lm import MaskingConfig, encode, flops_with_head
from jaxemb.pretraining.objectives.objective import Objective, RowShapes, Setup, outcome_of
from jaxemb.training.loss import Carry, Keys, Outcome, classify


class CausalStart(Objective[NextPieceBatch]):
    """It has the masked objective's rows and head, and its module with a causal mask.

    Where whole words are masked, each piece predicts how the next word begins.
    """

    main_term = "next_piece"
    config: MaskingConfig

    def __init__(self, config: MaskingConfig, setup: Setup):
        super().__init__(config, setup)
        self.loss_weights = {"next_piece_loss": 1.0}

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> NextPieceBatch:
        examples = packed_examples(corpus, rows, length)
        is_target = examples.is_text
        if self.config.mask_unit != "piece":
            is_target = is_target & examples.begins_word
        positions = _next_flagged(is_target)

        def at_targets(array: np.ndarray) -> np.ndarray:
            return np.take_along_axis(np.pad(array, [(0, 0), (0, 1)]), positions, axis=1)

        segment_ids = examples.segment_ids
        has_target = (at_targets(segment_ids) == segment_ids) & (segment_ids > 0)
        return {
            "piece_ids": examples.piece_ids,
            "segment_ids": segment_ids,
            "targets": at_targets(examples.piece_ids),
            "weights": has_target.astype(np.float32),
        }

    def row_shapes(self, length: int) -> RowShapes:
        return dict.fromkeys(("piece_ids", "segment_ids", "targets", "weights"), (length,))

    def count_rows(self, corpus: Corpus, length: int) -> float:
        return count_packed_rows(corpus, length)

    def __call__(
        self, params: Params, carry: Carry, batch: NextPieceBatch, keys: Keys | None
    ) -> Outcome:
        states = encode(self.model, self.module, params["model"], batch, keys)
        logits = masked_word_logits(self.traits, params, states, self.dtype, self.module.layout)
        return outcome_of({"next_piece": classify(logits, batch["targets"], batch["weights"])})

    def flops_per_token(self, length: int) -> float:
        return flops_with_head(self.model, length, predicted_share=1)


def _next_flagged(flags: Flags) -> Int[np.ndarray, "rows length"]:
    """For each position, the first later one that is flagged. For none, the rows' length."""
    length = flags.shape[1]
    flagged = np.where(flags, np.arange(length), length)
    from_here = np.minimum.accumulate(flagged[:, ::-1], axis=1)[:, ::-1]
    return np.pad(from_here[:, 1:], [(0, 0), (0, 1)], constant_values=length)
