"""Trees of arrays on disk, through Orbax: one-off saves, and a run's series of checkpoints."""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from jaxemb.errors import ModelError, TrainingError, first_line, warn

T = TypeVar("T")
Trees = dict[str, Any]


@jax.jit
def _sum_on_device(leaves: list[jax.Array]) -> list[jax.Array]:
    return [jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in leaves]


def _checksum(tree: Any) -> int:
    """The sum of all 32-bit words, which no sharding changes. Orbax does not check array data."""
    leaves = jax.tree.leaves(tree)
    if all(isinstance(leaf, np.ndarray) for leaf in leaves):
        sums = [leaf.view(np.uint32).sum(dtype=np.uint32) for leaf in leaves]
    else:
        sums = _sum_on_device(leaves)
    return sum(map(int, sums)) % 2**32


def _checksums(trees: Trees) -> dict[str, Any]:
    return {"checksums": {name: _checksum(tree) for name, tree in trees.items()}}


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Orbax logs a traceback for each failure that it then raises, and we explain."""
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def save_trees(path: epath.PathLike, trees: Trees) -> None:
    with _without_logs():
        ocp.save_checkpointables(
            epath.Path(path).resolve(), trees, custom_metadata=_checksums(trees)
        )


def load_trees(path: epath.PathLike, like: Mapping[str, Any]) -> Trees:
    """Load the named trees, each into the shapes and shardings given, or if None into NumPy."""
    try:
        with _without_logs():
            folder = epath.Path(path).resolve()
            stored = ocp.checkpointables_metadata(folder)
            wanted = {
                name: jax.tree.map(_in_numpy, stored.metadata[name]) if tree is None else tree
                for name, tree in like.items()
            }
            trees = ocp.load_checkpointables(folder, wanted)
            checksums = stored.custom_metadata["checksums"]
    except jax.errors.JaxRuntimeError:
        raise  # a device's trouble, such as its memory, says nothing about the files
    except Exception as error:  # damage surfaces as almost any type
        warnings.filterwarnings("ignore", "coroutine .*_background_load")  # abandoned by Orbax
        raise ModelError(f"{path} is damaged: {first_line(error)}.") from None
    if any(_checksum(trees[name]) != checksums[name] for name in like):
        raise ModelError(f"{path} is damaged: its arrays do not match their checksum.")
    return trees


def _in_numpy(leaf: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)


def saved_steps(folder: epath.Path) -> list[int]:
    """Unfinished checkpoints have other names."""
    children = folder.iterdir() if folder.exists() else []
    return sorted(int(child.name) for child in children if child.name.isdecimal())


def _loss_of(path: epath.Path) -> float:
    with _without_logs(), contextlib.suppress(Exception):  # damage is reported on loading
        return float(ocp.checkpointables_metadata(path.resolve()).custom_metadata["loss"])
    return math.inf


def load_newest(
    folder: epath.Path, load: Callable[[epath.Path], T], best: bool = False
) -> tuple[int, T]:
    """The step and content of the newest whole checkpoint, or of the one with the least loss."""
    failures: list[ModelError] = []
    steps = saved_steps(folder)[::-1]
    for step in sorted(steps, key=lambda step: _loss_of(folder / str(step))) if best else steps:
        try:
            content = load(folder / str(step))
        except ModelError as failure:
            failures.append(failure)
            continue
        if failures:
            warn(f"{failures[0]} Using the checkpoint of step {step}.")
        return step, content
    if failures:
        raise ModelError(f"{failures[0]} No earlier checkpoint is whole.")
    raise ModelError(f"{folder.parent} has no checkpoint yet.")


class Checkpointer:
    """Saves in the background, and keeps the newest few and the one with the least loss."""

    def __init__(self, folder: epath.Path, keep: int):
        self._folder = folder
        policies = ocp.training.preservation_policies
        best = policies.BestN(
            get_metric_fn=lambda metrics: metrics["loss"],
            reverse=True,
            n=1,
            keep_checkpoints_without_metrics=False,
        )
        self._quiet = contextlib.ExitStack()
        self._quiet.enter_context(_without_logs())
        with self._explained():
            self._orbax = ocp.training.Checkpointer(
                folder.resolve(),
                save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
                preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(keep), best]),
                cleanup_tmp_directories=True,
            )

    def save(self, step: int, trees: Trees, loss: float | None) -> None:
        """Returns once the arrays are copied off the devices, so the caller may donate them."""
        metrics = None if loss is None else {"loss": loss}
        metadata = _checksums(trees) | (metrics or {})
        with self._explained():
            self._orbax.wait()
            self._orbax.save_checkpointables_async(
                step, trees, force=True, metrics=metrics, custom_metadata=metadata
            )

    def close(self) -> None:
        with self._quiet, self._explained():
            self._orbax.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            steps = saved_steps(self._folder)
            whole = f" The checkpoint of step {steps[-1]} is whole." if steps else ""
            reason = "the disk is full" if "No space left" in str(error) else first_line(error)
            raise TrainingError(
                f"Cannot save a checkpoint in {self._folder}: {reason}.{whole}"
            ) from None
