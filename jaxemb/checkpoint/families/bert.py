"""BERT, and whatever shares its architecture, such as MiniLM and SpanBERT."""

from jaxemb.checkpoint.huggingface.family import Family, HeadNames, usual_heads

BERT = Family(
    model_type="bert",
    prefix="bert.",
    config={
        "vocab_size": "vocab_size",
        "width": "hidden_size",
        "num_layers": "num_hidden_layers",
        "attention.num_heads": "num_attention_heads",
        "mlp.width": "intermediate_size",
        "embeddings.num_positions": "max_position_embeddings",
        "embeddings.num_types": "type_vocab_size",
        "mlp.activation": "hidden_act",
        "norm.epsilon": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention.dropout": "attention_probs_dropout_prob",
    },
    required={"position_embedding_type": "absolute", "is_decoder": False},
    weights={
        "embeddings/pieces": "embeddings.word_embeddings",
        "embeddings/positions": "embeddings.position_embeddings",
        "embeddings/types": "embeddings.token_type_embeddings",
        "embeddings/norm": "embeddings.LayerNorm",
        "layers/attention/qkv": tuple(
            f"encoder.layer.{{}}.attention.self.{part}" for part in ("query", "key", "value")
        ),
        "layers/attention/output": "encoder.layer.{}.attention.output.dense",
        "layers/attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "layers/mlp_in": "encoder.layer.{}.intermediate.dense",
        "layers/mlp_out": "encoder.layer.{}.output.dense",
        "layers/mlp_norm": "encoder.layer.{}.output.LayerNorm",
    },
    heads={
        "pooler/dense": ".pooler.dense",
        "pair/dense": "cls.seq_relationship",
        "masked_word": "cls.predictions",
        "masked_word/dense": "cls.predictions.transform.dense",
        "masked_word/norm": "cls.predictions.transform.LayerNorm",
    },
    architectures={
        frozenset({"masked_word", "pair"}): "BertForPreTraining",
        frozenset({"masked_word"}): "BertForMaskedLM",
        frozenset(): "BertModel",
    },
    task_heads=usual_heads(HeadNames("classifier", ".pooler.dense", "tanh")),
    ignored=("cls.predictions.decoder.*",),
)
