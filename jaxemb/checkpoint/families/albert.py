"""ALBERT: one layer run many times, above narrow embeddings."""

from jaxemb.checkpoint.families.bert import BERT
from jaxemb.checkpoint.huggingface.family import Family, HeadNames, usual_heads

_LAYER = "encoder.albert_layer_groups.{}.albert_layers.0"

ALBERT = Family(
    model_type="albert",
    prefix="albert.",
    config={**BERT.config, "embeddings.width": "embedding_size"},
    fixed={"shared_layers": True},
    required={**BERT.required, "num_hidden_groups": 1, "inner_group_num": 1},
    defaults={
        "vocab_size": 30_000,
        "embedding_size": 128,
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "intermediate_size": 16_384,
        "hidden_act": "gelu_new",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    },
    weights={
        **BERT.weights,
        "projection": "encoder.embedding_hidden_mapping_in",
        "layers/attention/qkv": tuple(f"{_LAYER}.attention.{x}" for x in ("query", "key", "value")),
        "layers/attention/output": f"{_LAYER}.attention.dense",
        "layers/attention_norm": f"{_LAYER}.attention.LayerNorm",
        "layers/mlp_in": f"{_LAYER}.ffn",
        "layers/mlp_out": f"{_LAYER}.ffn_output",
        "layers/mlp_norm": f"{_LAYER}.full_layer_layer_norm",
    },
    heads={
        "pooler/dense": ".pooler",
        "pair/dense": "sop_classifier.classifier",
        "masked_word": "predictions",
        "masked_word/dense": "predictions.dense",
        "masked_word/norm": "predictions.LayerNorm",
    },
    architectures={
        frozenset({"masked_word", "pair"}): "AlbertForPreTraining",
        frozenset({"masked_word"}): "AlbertForMaskedLM",
        frozenset(): "AlbertModel",
    },
    task_heads=usual_heads(HeadNames("classifier", ".pooler", "tanh")),
    ignored=("predictions.decoder.*",),
)
