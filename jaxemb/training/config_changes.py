"""Which settings may change when a run resumes, and what the user is told of them."""

import itertools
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
History = Sequence[Mapping[str, Any]]

# These decide which batch a step gets, or what a checkpoint holds. The rest may change.
_FIXED_SECTIONS = ("seed", "init_from", "model", "vocabulary", "objective", "task", "data")
_FIXED_KEYS = ("optimizer.name", "train.batch_size", "train.phases")


def _flattened(config: JobConfig) -> dict[str, object]:
    settings = flatten_dict(config.model_dump(mode="json"), sep=".")
    return {key: migrations.with_tables_by_hash(value) for key, value in settings.items()}


def find_changes(before: JobConfig, now: JobConfig) -> Changes:
    old, new = _flattened(before), _flattened(now)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def check_allowed(changes: Changes, folder: object, free: Sequence[str] = ()) -> None:
    """`free` has keys, or groups of them, that may change although their section may not."""
    for key, (old, new) in changes.items():
        is_free = any(f"{key}.".startswith(f"{name}.") for name in free)
        if (key.partition(".")[0] in _FIXED_SECTIONS and not is_free) or key in _FIXED_KEYS:
            raise ConfigError(
                f"The run in {folder} has {key}={old}, and cannot resume with {new}."
                " Use that value, or another folder."
            )


def describe_changes(changes: Changes) -> str:
    return ", ".join(
        f"{key} to {new}" if old is None else f"{key} from {old} to {new}"
        for key, (old, new) in changes.items()
    )


def config_at(step: int, latest: JobConfig, history: History) -> JobConfig:
    """The settings that trained up to `step`: the latest, less the changes made at later starts."""
    earlier: dict[str, Any] = {}
    for start in itertools.takewhile(lambda start: start["step"] >= step, reversed(history)):
        earlier |= {key: old for key, (old, _) in start["changes"].items() if old is not None}
    return latest.parse(override(latest.model_dump(mode="json"), earlier), "The run's history")


def side_effects(latest: JobConfig, now: JobConfig, step: int, history: History) -> list[str]:
    """What changes at `step` without having been set, as when `train.steps` is raised."""
    before = config_at(step, latest, history)
    effects = []
    last_step = min(step, before.train.steps - 1)
    old = float(make_schedule(before.optimizer, before.train.steps)(last_step))
    new = float(make_schedule(now.optimizer, now.train.steps)(step))
    if abs(new - old) > 0.05 * old:
        effects.append(f"The learning rate moves from {old:.3g} to {new:.3g}.")
    effects += now.other_effects(before, step)
    stable_end = decay_start(before.optimizer, before.train.steps)
    if effects and before.optimizer.schedule == "wsd" and stable_end < step:
        for setting in now.rewind_settings(stable_end):
            effects.append(f"To roll back to before the decay, add {setting}.")
    return effects
