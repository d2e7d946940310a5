"""RoBERTa, XLM-R and CamemBERT: BERT with positions that start at 2, and another head."""

import dataclasses

from jaxemb.checkpoint.families.bert import BERT
from jaxemb.checkpoint.huggingface.family import HeadNames

_CLASSIFIER = HeadNames("classifier.out_proj", "classifier.dense", "tanh")

ROBERTA = dataclasses.replace(
    BERT,
    model_type="roberta",
    prefix="roberta.",
    fixed={"embeddings.position_offset": 2},
    required={**BERT.required, "pad_token_id": 1},  # transformers counts positions on from it
    defaults={"vocab_size": 50_265},
    derive=lambda _: {"head.activation": "gelu"},
    heads={
        "pooler/dense": ".pooler.dense",
        "masked_word": "lm_head",
        "masked_word/dense": "lm_head.dense",
        "masked_word/norm": "lm_head.layer_norm",
    },
    architectures={frozenset({"masked_word"}): "RobertaForMaskedLM", frozenset(): "RobertaModel"},
    task_heads={**BERT.task_heads, "SequenceClassification": _CLASSIFIER},
    ignored=("lm_head.decoder.*",),
)

XLM_ROBERTA = dataclasses.replace(
    ROBERTA,
    model_type="xlm-roberta",
    defaults={},
    architectures={heads: f"XLM{name}" for heads, name in ROBERTA.architectures.items()},
)

CAMEMBERT = dataclasses.replace(
    XLM_ROBERTA,
    model_type="camembert",
    architectures={
        frozenset({"masked_word"}): "CamembertForMaskedLM",
        frozenset(): "CamembertModel",
    },
)
