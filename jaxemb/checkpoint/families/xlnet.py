"""XLNet, which is an architecture of its own. Its attention keeps bare tensors, split by head."""

from jaxemb.checkpoint.huggingface.family import (
    BareTensor,
    Family,
    HeadNames,
    Settings,
    usual_heads,
)
from jaxemb.models.xlnet import XLNetConfig

_CLASSIFIER = HeadNames("logits_proj", "sequence_summary.summary", "tanh", summary_type="last")
_ANSWERER = HeadNames("qa_outputs", variant="Simple")


def _by_head(name: str, transposed: bool = False) -> BareTensor:
    def split(shape: tuple[int, ...], config: XLNetConfig) -> tuple[int, ...]:
        return *shape[:-1], config.num_heads, config.width // config.num_heads

    return BareTensor(f"layer.{{}}.rel_attn.{name}", split, transposed)


def _derive(theirs: Settings) -> Settings:
    reach = theirs.get("clamp_len", -1)
    older = {"vocab_size": theirs["n_token"]} if theirs.get("n_token", 0) > 0 else {}
    return {"relative_reach": reach if reach > 0 else None, **older}


XLNET = Family(
    model_type="xlnet",
    prefix="transformer.",
    Config=XLNetConfig,
    config={
        "vocab_size": "vocab_size",
        "width": "d_model",
        "num_layers": "n_layer",
        "num_heads": "n_head",
        "mlp_width": "d_inner",
        "activation": "ff_activation",
        "norm_epsilon": "layer_norm_eps",
        "dropout": "dropout",
        "num_positions": "jaxemb_num_positions",  # transformers sets no limit, and has no key
    },
    required={"attn_type": "bi", "bi_data": False},
    defaults={"d_model": 1024, "n_layer": 24, "n_head": 16, "d_inner": 4096},
    derive=_derive,
    describe=lambda config: {"clamp_len": config.relative_reach or -1},
    weights={
        "embeddings/pieces": "word_embedding",
        "embeddings/query": BareTensor("mask_emb", lambda shape, _: (1, *shape)),
        "layers/attention/query": _by_head("q"),
        "layers/attention/key": _by_head("k"),
        "layers/attention/value": _by_head("v"),
        "layers/attention/output": _by_head("o", transposed=True),
        "layers/attention/distance_key": _by_head("r"),
        "layers/attention/type_key": _by_head("seg_embed"),
        "layers/attention/content_query": _by_head("r_w_bias"),
        "layers/attention/distance_query": _by_head("r_r_bias"),
        "layers/attention/type_query": _by_head("r_s_bias"),
        "layers/attention_norm": "layer.{}.rel_attn.layer_norm",
        "layers/mlp_in": "layer.{}.ff.layer_1",
        "layers/mlp_out": "layer.{}.ff.layer_2",
        "layers/mlp_norm": "layer.{}.ff.layer_norm",
    },
    heads={"target_piece": "lm_loss"},
    architectures={frozenset({"target_piece"}): "XLNetLMHeadModel", frozenset(): "XLNetModel"},
    task_heads=usual_heads(_CLASSIFIER) | {"QuestionAnswering": _ANSWERER},
    # The last three are of the other head for answers, which picks an end for each start.
    ignored=("lm_loss.weight", "logits_proj.*", "start_logits.*", "end_logits.*", "answer_class.*"),
)
