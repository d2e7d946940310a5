"""MPNet: RoBERTa's layout, with a learned relative position bias."""

import dataclasses

from jaxemb.checkpoint.families.roberta import ROBERTA

_ATTENTION = "encoder.layer.{}.attention"

MPNET = dataclasses.replace(
    ROBERTA,
    model_type="mpnet",
    prefix="mpnet.",
    config={
        ours: theirs for ours, theirs in ROBERTA.config.items() if ours != "embeddings.num_types"
    },
    fixed={
        "embeddings.position_offset": 2,
        "embeddings.num_types": 0,
        "attention.relative_positions": "bucketed",
    },
    required={"relative_attention_num_buckets": 32},
    defaults={"vocab_size": 30_527},
    weights={
        **ROBERTA.weights,
        "relative": "encoder.relative_attention_bias",
        "layers/attention/qkv": tuple(f"{_ATTENTION}.attn.{part}" for part in "qkv"),
        "layers/attention/output": f"{_ATTENTION}.attn.o",
        "layers/attention_norm": f"{_ATTENTION}.LayerNorm",
    },
    architectures={frozenset({"masked_word"}): "MPNetForMaskedLM", frozenset(): "MPNetModel"},
)
