"""DeBERTa-v2 and v3: disentangled attention, and in v2 a convolution."""

from jaxemb.checkpoint.families.bert import BERT
from jaxemb.checkpoint.huggingface.family import (
    Family,
    HeadNames,
    Settings,
    check_supported,
    usual_heads,
)
from jaxemb.models.transformer.encoder_config import EncoderConfig

# As in every published model that has relative attention.
_RELATIVE = {"share_att_key": True, "norm_rel_ebd": "layer_norm", "pos_att_type": ["c2p", "p2c"]}


def _check_attention(theirs: Settings) -> None:
    terms = theirs.get("pos_att_type", [])
    if isinstance(terms, str):
        terms = terms.lower().replace(" ", "").split("|")
    given = {"share_att_key": False, "norm_rel_ebd": "none", **theirs}
    given["pos_att_type"] = sorted(terms)
    width = theirs["hidden_size"]
    required: dict[str, object] = {"embedding_size": width, "pooler_hidden_size": width}
    required["attention_head_size"] = width // theirs["num_attention_heads"]
    required |= _RELATIVE if theirs.get("relative_attention") else {"pos_att_type": []}
    check_supported(given, required)


def _derive(theirs: Settings) -> Settings:
    _check_attention(theirs)
    ours: dict[str, object] = {}
    if theirs.get("conv_kernel_size", 0) > 0:
        ours["embeddings.convolution"] = theirs["conv_kernel_size"]
        ours["embeddings.convolution_activation"] = theirs.get("conv_act", "tanh")
    if theirs.get("relative_attention"):
        buckets = theirs.get("position_buckets", -1)
        if buckets < 1:
            raise ValueError(f"position_buckets={buckets}")
        reach = theirs.get("max_relative_positions", -1)
        if reach <= 0:
            reach = theirs.get("max_position_embeddings", 512)
        ours["attention.relative_positions"] = "disentangled"
        ours["attention.relative_buckets"] = buckets
        ours["attention.relative_reach"] = reach
    return ours


def _describe(config: EncoderConfig) -> Settings:
    theirs: dict[str, object] = {"conv_kernel_size": config.embeddings.convolution}
    theirs["conv_act"] = config.embeddings.convolution_activation.replace("gelu_tanh", "gelu_new")
    if config.attention.relative_positions:
        theirs |= _RELATIVE | {"relative_attention": True}
        theirs["position_buckets"] = config.attention.relative_buckets
        theirs["max_relative_positions"] = config.attention.relative_reach
    return theirs


DEBERTA = Family(
    model_type="deberta-v2",
    prefix="deberta.",
    config={**BERT.config, "embeddings.position_table": "position_biased_input"},
    required={"conv_groups": 1, "pooler_hidden_act": "gelu"},
    defaults={
        "vocab_size": 128_100,
        "hidden_size": 1536,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "intermediate_size": 6144,
        "type_vocab_size": 0,
        "layer_norm_eps": 1e-7,
    },
    derive=_derive,
    describe=_describe,
    weights={
        **BERT.weights,
        "relative": "encoder.rel_embeddings",
        "relative/norm": "encoder.LayerNorm",
        "convolution": "encoder.conv.conv",
        "convolution/norm": "encoder.conv.LayerNorm",
        "layers/attention/qkv": tuple(
            f"encoder.layer.{{}}.attention.self.{part}_proj" for part in ("query", "key", "value")
        ),
    },
    heads={name: theirs for name, theirs in BERT.heads.items() if name.startswith("masked_word")},
    architectures={
        frozenset({"masked_word"}): "DebertaV2ForMaskedLM",
        frozenset(): "DebertaV2Model",
    },
    task_heads=usual_heads(HeadNames("classifier", "pooler.dense", "gelu")),
    # The published v3 files keep the heads of their pre-training, and an unused table for those.
    ignored=(
        *BERT.ignored,
        "pooler.dense.*",
        "lm_predictions.*",
        "mask_predictions.*",
        "*embeddings.position_embeddings.weight",
        "*embeddings.*._weight",
    ),
)
