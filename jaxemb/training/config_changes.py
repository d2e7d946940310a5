"""What may differ when a run goes on, and what the user is told of it."""

import importlib.metadata
import itertools
import platform
from collections.abc import Mapping, Sequence
from typing import Any

from flax.traverse_util import flatten_dict

from jaxemb.checkpoint import migrations
from jaxemb.config import override
from jaxemb.errors import ConfigError
from jaxemb.training.job_config import JobConfig
from jaxemb.training.optimizers import decay_start, make_schedule

Changes = dict[str, tuple[object, object]]
"""Each dotted key's old value and new."""

# These decide which batch a step gets, or what a checkpoint holds. The rest may change.
_FIXED = ("seed", "init_from", "model", "vocabulary", "objective", "task", "data")
_FIXED_KEYS = ("optimizer.name", "train.batch_size", "train.phases")
_PACKAGES = ("jaxemb", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "tokenizers")


def find_changes(before: JobConfig, now: JobConfig) -> Changes:
    old, new = (
        {
            key: migrations.with_tables_by_hash(value)
            for key, value in flatten_dict(settings, sep=".").items()
        }
        for settings in (before.model_dump(mode="json"), now.model_dump(mode="json"))
    )
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def check_allowed(changes: Changes, folder: object, free: Sequence[str] = ()) -> None:
    """`free` has keys, or groups of them, that may change although their section may not."""
    for key, (old, new) in changes.items():
        is_free = any(f"{key}.".startswith(f"{name}.") for name in free)
        if (key.partition(".")[0] in _FIXED and not is_free) or key in _FIXED_KEYS:
            raise ConfigError(
                f"The run in {folder} has {key}={old}, and cannot go on with {new}."
                " Use that value, or another folder."
            )


def listed(changes: Changes) -> str:
    return ", ".join(
        f"{key} to {new}" if old is None else f"{key} from {old} to {new}"
        for key, (old, new) in changes.items()
    )


def in_force_at(step: int, latest: JobConfig, history: Sequence[Mapping[str, Any]]) -> JobConfig:
    """The settings that trained up to `step`: the latest, less the changes made at later starts."""
    earlier: dict[str, Any] = {}
    for start in itertools.takewhile(lambda start: start["step"] >= step, reversed(history)):
        earlier |= {key: old for key, (old, _) in start["changes"].items() if old is not None}
    return latest.parse(override(latest.model_dump(mode="json"), earlier), "The run's history")


def side_effects(before: JobConfig, now: JobConfig, step: int) -> list[str]:
    """What moves at `step` without having been set, as when `train.steps` is raised."""
    effects, last = [], min(step, before.train.steps - 1)
    old, new = (
        float(make_schedule(config.optimizer, config.train.steps)(at))
        for config, at in ((before, last), (now, step))
    )
    if abs(new - old) > 0.05 * old:
        effects.append(f"The learning rate moves from {old:.3g} to {new:.3g}.")
    effects += now.other_effects(before, step)
    stable_end = decay_start(before.optimizer, before.train.steps)
    if effects and before.optimizer.schedule == "wsd" and stable_end < step:
        effects += [
            f"To go on from before the decay, add {key}." for key in now.rewind_settings(stable_end)
        ]
    return effects


def versions() -> dict[str, str]:
    installed = {
        name: found.version
        for name in _PACKAGES
        for found in importlib.metadata.distributions(name=name)
    }
    return {"python": platform.python_version(), **installed}
