"""EuroBERT: Llama's block without the causal mask."""

import dataclasses

from jaxemb.checkpoint.families.llama import LLAMA
from jaxemb.checkpoint.huggingface.family import HeadNames

_POOLINGS = {"bos": "first", "mean": "mean", "late": "late"}

EUROBERT = dataclasses.replace(
    LLAMA,
    model_type="eurobert",
    began_as_remote_code=True,
    fixed={**LLAMA.fixed, "attention.causal": False, "head.plain": True},
    required={"mlp_bias": False},  # It would give the output layer a bias too.
    defaults={
        **LLAMA.defaults,
        "vocab_size": 128_256,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "classifier_pooling": "late",
    },
    derive=lambda theirs: {
        **LLAMA.derive(theirs),
        "head.pooling": _POOLINGS[theirs["classifier_pooling"]],
    },
    describe=lambda config: {
        **LLAMA.describe(config),
        "classifier_pooling": config.head.pooling.replace("first", "bos"),
    },
    architectures={frozenset({"next_piece"}): "EuroBertForMaskedLM", frozenset(): "EuroBertModel"},
    task_heads={
        "SequenceClassification": HeadNames("classifier", "dense", "gelu"),
        "TokenClassification": HeadNames("classifier"),
    },
    ignored=(*LLAMA.ignored, "dense.*"),
)
