"""The first GPT: post-norm like BERT, but causal, and with no norm of the embeddings."""

import dataclasses

from jaxemb.checkpoint.families.gpt2 import GPT2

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
    tagger=None,
    answerer=None,
    ignored=(*GPT2.ignored, "*position_ids", "multiple_choice_head.*"),
)
