"""The ways to pre-train a model. Each is batches and a loss; the step and the loop are shared."""

from typing import Annotated

from jaxemb.config import OneOf
from jaxemb.pretraining.objectives.causal_lm import CausalLM
from jaxemb.pretraining.objectives.distillation import Distillation
from jaxemb.pretraining.objectives.lstm_lm import BiLM, NextWord
from jaxemb.pretraining.objectives.masked_lm import MaskedLM
from jaxemb.pretraining.objectives.objective import Objective, ObjectiveConfig
from jaxemb.pretraining.objectives.permutation_lm import PermutationLM
from jaxemb.pretraining.objectives.replaced_tokens import ReplacedTokens
from jaxemb.pretraining.objectives.skip_gram import (
    BagOfWords,
    MultiSenseSkipGram,
    SkipGram,
    SpelledSkipGram,
)
from jaxemb.pretraining.objectives.translation import Translation

OBJECTIVES: dict[str, type[Objective]] = {
    "masked_lm": MaskedLM,
    "replaced_tokens": ReplacedTokens,
    "distillation": Distillation,
    "permutation_lm": PermutationLM,
    "causal_lm": CausalLM,
    "bilm": BiLM,
    "next_word": NextWord,
    "skip_gram": SkipGram,
    "cbow": BagOfWords,
    "multi_sense": MultiSenseSkipGram,
    "char2vec": SpelledSkipGram,
    "translation": Translation,
}

AnyObjective = Annotated[
    ObjectiveConfig, OneOf("name", lambda: {name: o.Config for name, o in OBJECTIVES.items()})
]
