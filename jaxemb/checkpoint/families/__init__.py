"""The Hugging Face architectures that the one encoder can be."""

from collections.abc import Mapping
from typing import Any

from jaxemb.checkpoint.families.bert import BERT
from jaxemb.checkpoint.families.distilbert import DISTILBERT
from jaxemb.checkpoint.families.family import Family
from jaxemb.errors import ModelError

# An export goes to the first family that can hold the model.
FAMILIES = {family.model_type: family for family in (DISTILBERT, BERT)}


def find_family(config: Mapping[str, Any], source: str) -> Family:
    # The first BERT releases, and models converted from them, name no type.
    model_type = str(config.get("model_type", "bert" if "hidden_size" in config else None))
    if model_type not in FAMILIES:
        raise ModelError(
            f"{source} has the architecture '{model_type}', which jaxemb does not support."
            f" It supports {', '.join(sorted(FAMILIES))} and ELMo."
        )
    return FAMILIES[model_type]
