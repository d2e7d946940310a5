"""Llama, whose block most later models share, and Mistral, which may add a sliding window."""

import dataclasses

from jaxemb.checkpoint.huggingface.family import Family, HeadNames, Settings
from jaxemb.checkpoint.huggingface.rotary import describe_rotary, read_rotary
from jaxemb.models.transformer.encoder_config import EncoderConfig


def causal_classes(stem: str) -> dict[frozenset[str], str]:
    return {frozenset({"next_piece"}): f"{stem}ForCausalLM", frozenset(): f"{stem}Model"}


def read_biases(attention: bool, mlp: bool) -> Settings:
    unbiased = ["qkv", "attention_output"] * (not attention) + ["mlp"] * (not mlp)
    return {"biases": True, "unbiased": unbiased} if attention or mlp else {"biases": False}


def read_window(size: int | None) -> int | None:
    """Theirs counts the token itself, and ours only those before it."""
    return size and size - 1


def describe_window(config: EncoderConfig) -> int | None:
    return next((window + 1 for window in config.attention.windows if window), None)


LLAMA = Family(
    model_type="llama",
    prefix="model.",
    config={
        "vocab_size": "vocab_size",
        "width": "hidden_size",
        "num_layers": "num_hidden_layers",
        "attention.num_heads": "num_attention_heads",
        "attention.num_kv_heads": "num_key_value_heads",
        "attention.head_dim": "head_dim",
        "attention.dropout": "attention_dropout",
        "mlp.width": "intermediate_size",
        "mlp.activation": "hidden_act",
        "embeddings.num_positions": "max_position_embeddings",
        "norm.epsilon": "rms_norm_eps",
        "head.tied_output": "tie_word_embeddings",
    },
    fixed={
        "attention.causal": True,
        "attention.relative_positions": "rotary",
        "embeddings.num_types": 0,
        "embeddings.position_table": False,
        "mlp.gated": True,
        "norm.kind": "rms",
        "norm.first": True,
        "biases": False,
        "dropout": 0.0,
    },
    defaults={
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "attention_dropout": 0.0,
        "attention_bias": False,
        "mlp_bias": False,
        "intermediate_size": 11_008,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
    },
    derive=lambda theirs: {
        **read_rotary(theirs),
        **read_biases(theirs["attention_bias"], theirs["mlp_bias"]),
    },
    describe=lambda config: {
        **describe_rotary(config),
        "attention_bias": config.has_bias("qkv"),
        "mlp_bias": config.has_bias("mlp"),
    },
    weights={
        "embeddings/pieces": "embed_tokens",
        "layers/attention/qkv": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "layers/attention/output": "layers.{}.self_attn.o_proj",
        "layers/attention_norm": "layers.{}.input_layernorm",
        "layers/mlp_in": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "layers/mlp_out": "layers.{}.mlp.down_proj",
        "layers/mlp_norm": "layers.{}.post_attention_layernorm",
        "final_norm": "norm",
    },
    widths=lambda config: {"layers/attention/qkv": config.qkv_widths},
    heads={"next_piece": "lm_head"},
    architectures=causal_classes("Llama"),
    task_heads={
        "SequenceClassification": HeadNames("score", bias=False),
        "TokenClassification": HeadNames("score"),
        "QuestionAnswering": HeadNames("qa_outputs", prefix="transformer."),
    },
    ignored=("lm_head.weight", "*.rotary_emb.inv_freq"),
)


def _derive_mistral(theirs: Settings) -> Settings:
    if "layer_types" in theirs:  # transformers then reads it as another family, Ministral.
        raise ValueError("layer_types")
    return {**read_rotary(theirs), "attention.windows": [read_window(theirs["sliding_window"])]}


MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    defaults={
        **LLAMA.defaults,
        "num_key_value_heads": 8,
        "intermediate_size": 14_336,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    nullable=("num_key_value_heads", "sliding_window"),
    derive=_derive_mistral,
    describe=lambda config: {**describe_rotary(config), "sliding_window": describe_window(config)},
    architectures=causal_classes("Mistral"),
    task_heads={**LLAMA.task_heads, "QuestionAnswering": HeadNames("qa_outputs")},
)
