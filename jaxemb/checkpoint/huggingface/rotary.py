"""Rotary positions in transformers' configs, under their newer keys and their older ones."""

from jaxemb.checkpoint.huggingface.family import Settings
from jaxemb.models.transformer.encoder_config import EncoderConfig

_LLAMA3_KEYS = {
    "factor": "factor",
    "original_length": "original_max_position_embeddings",
    "low_turns": "low_freq_factor",
    "high_turns": "high_freq_factor",
}
# Dynamic scaling begins only past max_position_embeddings, where a text is cut into windows.
_KEYS_BY_TYPE = {
    "default": {},
    "dynamic": {},
    "linear": {"factor": "factor"},
    "llama3": _LLAMA3_KEYS,
}


def read_rotary(theirs: Settings) -> Settings:
    """The family's defaults must have `rope_theta`."""
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in _KEYS_BY_TYPE:
        raise ValueError(f"rope_parameters (or rope_scaling) of the type {rope_type}")
    if {**theirs, **rope}.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor")
    scaling = {ours: rope[key] for ours, key in _KEYS_BY_TYPE[rope_type].items()}
    return {
        "attention.rotary_bases": [rope.get("rope_theta", theirs["rope_theta"])],
        "attention.rotary_scaling": scaling or None,
    }


def describe_rotary(config: EncoderConfig) -> Settings:
    """transformers 4 reads `rope_theta` and `rope_scaling`."""
    scaling = config.attention.rotary_scaling
    rope_type = "default" if not scaling else "llama3" if scaling.original_length else "linear"
    base = config.attention.rotary_bases[0]
    rope = {key: getattr(scaling, ours) for ours, key in _KEYS_BY_TYPE[rope_type].items()}
    rope |= {"rope_type": rope_type, "rope_theta": base}
    return {"rope_parameters": rope, "rope_theta": base} | (
        {"rope_scaling": rope} if scaling else {}
    )
