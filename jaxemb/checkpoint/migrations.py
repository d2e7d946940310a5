"""All that jaxemb needs only because of what earlier releases stored.

Format 1 of a run's folder is that of release 52fcb53, and format 2 that of release 592403b.
Such a run resumes as it would have under its own release:

- Where a preset or a default has changed since, the run keeps its value: see `CHANGED_DEFAULTS`.
- Where the code has changed since, it asks `Legacy` which behaviour to use.

Both releases wrote format 1 of model.json. There, and in the config.yaml of their runs, an
encoder's settings are not nested. Those keys are `EncoderConfig.SHORT_KEYS`, which migrates them.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pydantic_core

from jaxemb.errors import Caveats
from jaxemb.text.vocabularies.vocabulary import fingerprint
from jaxemb.yaml_settings import Unquoted

if TYPE_CHECKING:
    from jaxemb.checkpoint.stored import StoredModel

RUN_FORMAT = 3
MODEL_FORMAT = 2

# Each key whose default has changed, and the first format whose runs began with today's value.
CHANGED_DEFAULTS = {
    "optimizer.clip_norm": 2,
    "train.remat": 2,
    "train.attention": 3,
    "optimizer.warmup": 3,
    "vocabulary.algorithm": 3,
    # These two changed in the preset `modernbert-base`.
    "optimizer.name": 3,
    "objective.unigram_bias": 3,
    # These three changed in the preset `ulmfit`.
    "optimizer.learning_rate": 3,
    "task.dropout": 3,
    "train.batch_size": 3,
}


def _before_format(version: int) -> property:
    """A property of `Legacy` that is true for a run which began before this format."""
    return property(lambda legacy: legacy.run_format < version)


@dataclass(frozen=True)
class Legacy:
    """The behaviours that a run keeps because it began in an older format. A new run has none."""

    run_format: int = RUN_FORMAT

    @property
    def kept_keys(self) -> list[str]:
        """The settings that stay as the run has them, unless the user gives them."""
        return [key for key, since in CHANGED_DEFAULTS.items() if self.run_format < since]

    overlapping_rows = _before_format(3)
    """Packed rows overlap and leave gaps, where today an epoch reads each token once."""
    stripped_sentences = _before_format(3)
    """Text is tokenized a sentence at a time, as in a corpus of format 2."""
    unchecked_tokenizer = _before_format(3)
    """A prepared corpus needs only the run's pieces, and not its whole tokenizer."""
    unchecked_warmup = _before_format(3)
    """The warm-up may be longer than the run."""
    fixed_finetuning_defaults = _before_format(3)
    """The default epochs and learning rate hold for data and models of any size."""
    trust_ratio_by_row = _before_format(3)
    """LAMB takes its trust ratio for each row of char2vec's matrices."""
    labels = _before_format(3)
    """Labels are read by the earlier rules, which `TaskSpec.legacy_labels` selects.

    Spellings that could be one label are one, a newline does not separate labels, an answer
    with a wrong start is its first occurrence, and regression targets are not standardised.
    """


def label_as_fingerprinted(label: object) -> object:
    """Both releases dropped a `.0` from each label as they read it, even from a code."""
    if isinstance(label, str):
        return re.sub(r"^([-+]?\d+)[.,]0$", r"\1", label)
    if isinstance(label, tuple) and all(isinstance(name, str) for name in label):
        return tuple(map(label_as_fingerprinted, label))
    return label


def id_of_format_1(folder: str) -> str:
    """Such a run stored no id, so Weights & Biases knows it by its folder."""
    return hashlib.sha256(folder.encode()).hexdigest()[:32]


def without_keys_of_other_kinds(task: dict[str, Any], own_keys: set[str]) -> dict[str, Any]:
    """Format 1 wrote four keys into the `task` section of every kind. Drop the unset ones."""
    foreign = {"labels", "predicates", "crf", "no_answer"} - own_keys

    def is_unset(value: object) -> bool:
        return not (value.as_value() if isinstance(value, Unquoted) else value)

    return {key: value for key, value in task.items() if not (key in foreign and is_unset(value))}


def with_hub_class(task: dict[str, Any]) -> dict[str, Any]:
    """Release 52fcb53 stored a model's task with no `hub_class`, which follows from its kind."""
    by_kind = {
        "classification": ("SequenceClassification", "single_label_classification"),
        "regression": ("SequenceClassification", "regression"),
        "tagging": ("TokenClassification",),
        "question_answering": ("QuestionAnswering",),
        "multiple_choice": ("MultipleChoice",),
    }
    return {"hub_class": by_kind.get(str(task.get("kind"))), **task}


# An encoder's keys in the order in which they were hashed. Release 592403b added the second list.
_FIRST_ENCODER_KEYS = """kind family vocab_size width num_layers num_heads mlp_width num_positions
    position_offset embedding_width shared_layers causal norm_first num_types activation
    norm_epsilon dropout attention_dropout""".split()  # noqa: SIM905
_LATER_ENCODER_KEYS = """embedding_norm final_norm position_table relative_positions rotary_bases
    relative_buckets relative_reach windows gated_mlp biases convolution convolution_activation
    head_activation head_pooling tied_output""".split()  # noqa: SIM905
_FIRST_ELMO_KEYS = """cell_width cell_clip projection_clip skip_connections character_width filters
    num_highways word_length""".split()  # noqa: SIM905


def sampled_fingerprint(model: "StoredModel") -> str:
    """What both releases wrote into journals and folders of shards, to tell which model made them.

    It covers a sample of the weights, the settings that release 52fcb53 had, and any later ones
    that differ from their defaults.
    """
    settings = model.config.by_short_key()
    if settings["kind"] == "encoder":
        settings = dict.fromkeys(_FIRST_ENCODER_KEYS + _LATER_ENCODER_KEYS) | settings
    changed = model.config.by_short_key(exclude_defaults=True)
    hashed_keys = {*_FIRST_ENCODER_KEYS, *_FIRST_ELMO_KEYS, *changed}
    hashed = {key: value for key, value in settings.items() if key in hashed_keys}
    digest = hashlib.sha256(pydantic_core.to_json(hashed))
    for leaf in jax.tree.leaves(model.params["model"]):
        sample = np.asarray(leaf).flat[:: max(leaf.size // 4096, 1)]
        digest.update(sample.astype(np.float32).tobytes())
    return digest.hexdigest()


_CAVEATS_BY_KEY = {
    "unknown": "word(s) have no character that the tokenizer keeps.",
    "lost": "word(s) are not in the model's vocabulary, or are too long for it to read whole.",
    "cut": "word(s) are too long for the model to read whole.",
    "too long": "text(s) were cut to the length that this model reads for a sentence vector.",
}


def caveats_in_words(counts: Mapping[str, int]) -> Caveats:
    """Release 592403b counted the caveats of each finished shard under short keys."""
    return Caveats({_CAVEATS_BY_KEY.get(key, key): count for key, count in counts.items()})


def current_name(name: str, names: Mapping["StoredModel", str]) -> str:
    """Format 2 named a model in memory by another hash. `names` has those that are loaded now."""
    if len(name) != len("loaded:") + 16:
        return name
    for model, new_name in names.items():
        entries = model.vocabulary and fingerprint(model.vocabulary)
        task = model.task and model.task.model_dump_json(exclude_defaults=True)
        digest = hashlib.sha256(f"{sampled_fingerprint(model)} {entries} {task}".encode())
        for leaf in jax.tree.leaves(model.params):
            digest.update(np.ascontiguousarray(leaf, np.float32).data)
        if name == f"loaded:{digest.hexdigest()[:16]}":
            return new_name
    return name


_CACHED_TABLE = re.compile(r".*/tables/([0-9a-f]{16})[0-9a-f]{16}/(.+)\.jsonl")


def with_tables_by_hash(setting: object) -> object:
    """Release 592403b named a table in memory by its copy in the cache, under the same hash."""
    if isinstance(setting, list):
        return list(map(with_tables_by_hash, setting))
    cached = _CACHED_TABLE.fullmatch(setting) if isinstance(setting, str) else None
    return f"<the {cached[2]}, {cached[1]}>" if cached else setting
