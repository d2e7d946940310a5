"""ELECTRA's discriminator and generator: BERT, with narrow embeddings in the small sizes."""

from jaxemb.checkpoint.families.bert import BERT
from jaxemb.checkpoint.huggingface.family import Family, HeadNames, Settings, usual_heads

_CLASSIFIER = HeadNames("classifier.out_proj", "classifier.dense", "gelu")
_CHOOSER = HeadNames("classifier", "sequence_summary.summary", "gelu", summary_type="first")


def _derive(theirs: Settings) -> Settings:
    has_projection = theirs["embedding_size"] != theirs["hidden_size"]
    width = theirs["embedding_size"] if has_projection else None
    return {"embeddings.width": width, "head.activation": "gelu"}


ELECTRA = Family(
    model_type="electra",
    prefix="electra.",
    config={**BERT.config, "embeddings.width": "embedding_size"},
    required=BERT.required,
    defaults={
        "embedding_size": 128,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "intermediate_size": 1024,
    },
    derive=_derive,
    weights={**BERT.weights, "projection": "embeddings_project"},
    heads={
        "replaced/dense": "discriminator_predictions.dense",
        "replaced/score": "discriminator_predictions.dense_prediction",
        "masked_word": "generator_lm_head",
        "masked_word/dense": "generator_predictions.dense",
        "masked_word/norm": "generator_predictions.LayerNorm",
    },
    architectures={
        frozenset({"replaced"}): "ElectraForPreTraining",
        frozenset({"masked_word"}): "ElectraForMaskedLM",
        frozenset(): "ElectraModel",
    },
    task_heads=usual_heads(_CLASSIFIER) | {"MultipleChoice": _CHOOSER},
    # The base and large files carry a projection that their models never use.
    ignored=("generator_lm_head.weight", "*embeddings_project.*"),
)
