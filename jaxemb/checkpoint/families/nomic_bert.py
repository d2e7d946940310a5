"""Nomic's BERT: rotary positions and gated MLPs, with no biases in a block's dense layers."""

from jaxemb.checkpoint.families.bert import BERT
from jaxemb.checkpoint.huggingface.family import Family, Settings, check_supported
from jaxemb.checkpoint.huggingface.rotary import describe_rotary, read_rotary


def _derive(theirs: Settings) -> Settings:
    """Published folders also have the keys that Nomic's own code read. Those must agree."""
    rotary = read_rotary(theirs)
    older_keys = {
        "n_head": theirs["num_attention_heads"],
        "activation_function": {"silu": "swiglu", "gelu": "geglu"}.get(theirs["hidden_act"]),
        "layer_norm_epsilon": theirs["layer_norm_eps"],
        "rotary_emb_base": rotary["attention.rotary_bases"][0],
        "rotary_emb_fraction": 1,
        "rotary_emb_interleaved": False,
        "prenorm": False,
        "causal": False,
    }
    check_supported(theirs, older_keys)
    return rotary


NOMIC_BERT = Family(
    model_type="nomic_bert",
    prefix="nomic_bert.",
    began_as_remote_code=True,
    config={**BERT.config, "attention.head_dim": "head_dim"},
    fixed={
        "attention.relative_positions": "rotary",
        "embeddings.position_table": False,
        "mlp.gated": True,
        "unbiased": ("qkv", "attention_output", "mlp"),
    },
    defaults={
        "vocab_size": 30_528,
        "num_attention_heads": 12,
        "hidden_act": "silu",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 2048,
        "rope_theta": 1000.0,
    },
    derive=_derive,
    describe=describe_rotary,
    # These are the names in files. transformers changes them as it reads and writes.
    weights={
        "embeddings/pieces": "embeddings.word_embeddings",
        "embeddings/types": "embeddings.token_type_embeddings",
        "embeddings/norm": "emb_ln",
        "layers/attention/qkv": "encoder.layers.{}.attn.Wqkv",
        "layers/attention/output": "encoder.layers.{}.attn.out_proj",
        "layers/attention_norm": "encoder.layers.{}.norm1",
        "layers/mlp_in": ("encoder.layers.{}.mlp.fc12", "encoder.layers.{}.mlp.fc11"),
        "layers/mlp_out": "encoder.layers.{}.mlp.fc2",
        "layers/mlp_norm": "encoder.layers.{}.norm2",
    },
    heads={
        "pooler/dense": ".pooler.dense",
        "masked_word": "cls.predictions",
        "masked_word/dense": "cls.predictions.transform.dense",
        "masked_word/norm": "cls.predictions.transform.layer_norm",
    },
    architectures={
        frozenset({"masked_word"}): "NomicBertForMaskedLM",
        frozenset(): "NomicBertModel",
    },
    task_heads={
        name: BERT.task_heads[name] for name in ("SequenceClassification", "TokenClassification")
    },
    ignored=(*BERT.ignored, "*inv_freq"),
)
