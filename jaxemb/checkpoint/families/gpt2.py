"""GPT-2: the same encoder, looking only leftwards, with the norms first."""

from jaxemb.checkpoint.families.family import Family, HeadNames

GPT2 = Family(
    model_type="gpt2",
    prefix="transformer.",
    config={
        "vocab_size": "vocab_size",
        "width": "n_embd",
        "num_layers": "n_layer",
        "num_heads": "n_head",
        "mlp_width": "n_inner",
        "num_positions": "n_positions",
        "activation": "activation_function",
        "norm_epsilon": "layer_norm_epsilon",
        "dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
        "tied_output": "tie_word_embeddings",
    },
    fixed={"causal": True, "norm_first": True, "num_types": 0},
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    defaults={
        "vocab_size": 50_257,
        "n_positions": 1024,
        "n_embd": 768,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
    },
    derive=lambda theirs: {"mlp_width": theirs.get("n_inner", 4 * theirs["n_embd"])},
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
    classifier=HeadNames("score", bias=False),
    chooser=None,
    ignored=("lm_head.weight", "*.attn.bias", "*.attn.masked_bias"),
)
