"""GPT-2, which is causal and pre-norm, and the first GPT."""

import dataclasses

from jaxemb.checkpoint.huggingface.family import Family, HeadNames

_CLASSIFIER = HeadNames("score", bias=False)

GPT2 = Family(
    model_type="gpt2",
    prefix="transformer.",
    config={
        "vocab_size": "vocab_size",
        "width": "n_embd",
        "num_layers": "n_layer",
        "attention.num_heads": "n_head",
        "mlp.width": "n_inner",
        "embeddings.num_positions": "n_positions",
        "mlp.activation": "activation_function",
        "norm.epsilon": "layer_norm_epsilon",
        "dropout": "resid_pdrop",
        "attention.dropout": "attn_pdrop",
        "head.tied_output": "tie_word_embeddings",
    },
    fixed={"attention.causal": True, "norm.first": True, "embeddings.num_types": 0},
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    defaults={
        "vocab_size": 50_257,
        "n_positions": 1024,
        "n_embd": 768,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
    },
    derive=lambda theirs: {"mlp.width": theirs.get("n_inner", 4 * theirs["n_embd"])},
    transposed=False,
    weights={
        "embeddings/pieces": "wte",
        "embeddings/positions": "wpe",
        "layers/attention/qkv": "h.{}.attn.c_attn",
        "layers/attention/output": "h.{}.attn.c_proj",
        "layers/attention_norm": "h.{}.ln_1",
        "layers/mlp_in": "h.{}.mlp.c_fc",
        "layers/mlp_out": "h.{}.mlp.c_proj",
        "layers/mlp_norm": "h.{}.ln_2",
        "final_norm": "ln_f",
    },
    heads={"next_piece": "lm_head"},
    architectures={frozenset({"next_piece"}): "GPT2LMHeadModel", frozenset(): "GPT2LMHeadModel"},
    task_heads={
        "SequenceClassification": _CLASSIFIER,
        "TokenClassification": HeadNames("classifier"),
        "QuestionAnswering": HeadNames("qa_outputs"),
    },
    ignored=("lm_head.weight", "*.attn.bias", "*.attn.masked_bias"),
)

# It is post-norm like BERT, but has no norm of the embeddings.
GPT1 = dataclasses.replace(
    GPT2,
    model_type="openai-gpt",
    config={
        **{ours: theirs for ours, theirs in GPT2.config.items() if ours != "mlp.width"},
        "mlp.activation": "afn",
    },
    fixed={"attention.causal": True, "embeddings.norm": False, "embeddings.num_types": 0},
    required={},
    defaults={"vocab_size": 40_478, "n_embd": 768, "afn": "gelu", "layer_norm_epsilon": 1e-5},
    activations={"gelu": "gelu_tanh", "relu": "relu", "swish": "silu", "silu": "silu"},
    derive=lambda theirs: {"mlp.width": 4 * theirs["n_embd"]},
    weights={
        **GPT2.weights,
        "embeddings/pieces": "tokens_embed",
        "embeddings/positions": "positions_embed",
    },
    architectures=dict.fromkeys(GPT2.architectures, "OpenAIGPTLMHeadModel"),
    task_heads={"SequenceClassification": _CLASSIFIER},
    ignored=(*GPT2.ignored, "*position_ids", "multiple_choice_head.*"),
)
