"""DistilBERT: BERT without token types or a pooler, under other names."""

from jaxemb.checkpoint.huggingface.family import Family, HeadNames, usual_heads

DISTILBERT = Family(
    model_type="distilbert",
    prefix="distilbert.",
    config={
        "vocab_size": "vocab_size",
        "width": "dim",
        "num_layers": "n_layers",
        "attention.num_heads": "n_heads",
        "mlp.width": "hidden_dim",
        "embeddings.num_positions": "max_position_embeddings",
        "mlp.activation": "activation",
        "dropout": "dropout",
        "attention.dropout": "attention_dropout",
    },
    fixed={"embeddings.num_types": 0},
    defaults={"n_layers": 6},
    weights={
        "embeddings/pieces": "embeddings.word_embeddings",
        # Stored, and so used, even where the config calls it sinusoidal.
        "embeddings/positions": "embeddings.position_embeddings",
        "embeddings/norm": "embeddings.LayerNorm",
        "layers/attention/qkv": tuple(f"transformer.layer.{{}}.attention.{x}_lin" for x in "qkv"),
        "layers/attention/output": "transformer.layer.{}.attention.out_lin",
        "layers/attention_norm": "transformer.layer.{}.sa_layer_norm",
        "layers/mlp_in": "transformer.layer.{}.ffn.lin1",
        "layers/mlp_out": "transformer.layer.{}.ffn.lin2",
        "layers/mlp_norm": "transformer.layer.{}.output_layer_norm",
    },
    heads={
        "masked_word": "vocab_projector",
        "masked_word/dense": "vocab_transform",
        "masked_word/norm": "vocab_layer_norm",
    },
    architectures={
        frozenset({"masked_word"}): "DistilBertForMaskedLM",
        frozenset(): "DistilBertModel",
    },
    task_heads=usual_heads(HeadNames("classifier", "pre_classifier", "relu")),
    ignored=("vocab_projector.weight",),
)
