"""Trees of arrays on disk, through Orbax: one-off saves, and a run's series of checkpoints."""

import contextlib
import math
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxemb.checkpoint import orbax_logs
from jaxemb.devices import hosts
from jaxemb.errors import ModelError, TrainingError, first_line, warn
from jaxemb.storage.paths import Name, absolute, filesystem, is_remote, storage_failure
from jaxemb.storage.writing import writing

with orbax_logs.root_logger_unchanged():
    from orbax.checkpoint import v1 as ocp

T = TypeVar("T")
Trees = dict[str, Any]

_COMMITTED = "commit_success.txt"
_RETRY_SECONDS = (0.5, 2)
_OUTAGE = re.compile(  # among TensorStore's status codes
    "UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"
)


@jax.jit
def _sum_on_device(leaves: list[jax.Array]) -> list[jax.Array]:
    return [jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in leaves]


def _checksum(tree: object) -> int:
    """The sum of all 32-bit words, which no sharding changes. Orbax does not check array data."""
    leaves = jax.tree.leaves(tree)
    if all(isinstance(leaf, np.ndarray) for leaf in leaves):
        sums = [leaf.view(np.uint32).sum(dtype=np.uint32) for leaf in leaves]
    else:
        sums = _sum_on_device(leaves)
    return sum(map(int, sums)) % 2**32


def _checksums(trees: Trees) -> dict[str, Any]:
    return {"checksums": {name: _checksum(tree) for name, tree in trees.items()}}


def _for_orbax(path: Name) -> epath.Path:
    if is_remote(path) and not str(path).startswith("gs://"):
        raise ModelError(f"{path}: runs and jaxemb's models must be on a disk or in gs://.")
    return absolute(path)


def _on_this_host() -> Any:
    """Orbax would wait for the other hosts, even for one that has failed."""
    # This is the host's distributed id. On a TPU, `jax.process_index()` is another number.
    host = ocp.multihost.process_index()
    context = ocp.Context()
    context.multiprocessing.primary_host = host
    context.multiprocessing.active_processes = {host}
    return context


def save_trees(path: Name, trees: Trees) -> None:
    try:
        with orbax_logs.muted():
            ocp.save_checkpointables(_for_orbax(path), trees, custom_metadata=_checksums(trees))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise ModelError(f"Cannot save the weights: {_reason(error)}.") from None


def _reason(error: BaseException) -> str:
    """The root cause. Orbax reports any failure to load as that of an "incompatible handler"."""
    if "No space left" in str(error):
        return "the disk is full"
    return _reason(error.__cause__) if error.__cause__ else first_line(error)


class DamagedError(ModelError):
    """Every file can be read, but they do not make a valid checkpoint."""


def _read_trees(folder: epath.Path, like: Mapping[str, Any]) -> tuple[Trees, dict[str, int]]:
    with orbax_logs.muted(), _on_this_host():
        stored = ocp.checkpointables_metadata(folder)
        wanted = {
            name: jax.tree.map(_numpy_like, stored.metadata[name]) if tree is None else tree
            for name, tree in like.items()
        }
        return ocp.load_checkpointables(folder, wanted), stored.custom_metadata["checksums"]


def _is_outage(error: BaseException | None) -> bool:
    """Whether an error, or any of its causes, is a failure of the disk or the network."""
    if error is None or isinstance(error, FileNotFoundError):
        return False
    if storage_failure(error) or isinstance(error, MemoryError) or _OUTAGE.search(str(error)):
        return True
    return _is_outage(error.__cause__ or error.__context__)


def _can_read_every_file(folder: epath.Path) -> bool:
    store = filesystem(folder)
    try:
        for name in store.find(str(folder)):
            with store.open(name, "rb") as file:
                while file.read(1 << 24):
                    pass
    except Exception:
        return False
    return True


def load_trees(path: Name, like: Mapping[str, Any]) -> Trees:
    """Load the named trees, each into the shapes and shardings given, or if None into NumPy.

    All hosts retry together, because Orbax numbers its operations, and they must agree.
    """
    folder = _for_orbax(path)
    for pause in (0, *_RETRY_SECONDS):
        time.sleep(pause)
        reason = ""
        is_outage = False
        try:
            trees, checksums = _read_trees(folder, like)
        except jax.errors.JaxRuntimeError:
            raise  # a device's trouble, such as its memory, says nothing about the files
        except Exception as error:  # damage surfaces as almost any type
            reason = _reason(error)
            is_outage = _is_outage(error)
        failure = max(hosts.gather(reason))  # any host's
        if failure:
            continue
        if all(_checksum(trees[name]) == checksums[name] for name in like):
            return trees
        raise DamagedError(f"{path} is damaged: its arrays do not match their checksum.")
    is_outage = is_outage or not _can_read_every_file(folder)
    if any(hosts.gather("outage" if is_outage else "")):
        raise ModelError(f"Cannot read {path}: {failure}. Nothing was changed: try again.")
    raise DamagedError(f"{path} is damaged: {failure}.")


def _numpy_like(leaf: jax.Array | np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)


def saved_steps(folder: epath.Path) -> list[int]:
    """An unfinished checkpoint has another name on a disk, and no commit file in a bucket."""
    children = folder.iterdir() if folder.exists() else []
    numbered = (child for child in children if child.name.isdecimal())
    whole = (step for step in numbered if not is_remote(folder) or (step / _COMMITTED).exists())
    return sorted(int(step.name) for step in whole)


def set_aside(folder: epath.Path, step: int, why: str) -> None:
    """Rename a checkpoint, so that the run no longer counts it."""
    old = folder / str(step)
    new = folder / f"{why}-{step}-{uuid.uuid4().hex[:6]}"
    with writing(new):
        if not is_remote(folder):
            old.rename(new)
            return
        store = filesystem(folder)
        prefix = str(old).removeprefix("gs://")
        for name in store.find(str(old)):
            store.cp_file(name, f"{new}{name.removeprefix(prefix)}")
        (old / _COMMITTED).unlink()  # first, so that a half-deleted checkpoint never counts
        old.rmtree()


def _loss_of(path: epath.Path) -> float:
    with contextlib.suppress(Exception), orbax_logs.muted():  # damage is reported on loading
        return float(ocp.checkpointables_metadata(absolute(path)).custom_metadata["loss"])
    return math.inf


def load_newest(
    folder: epath.Path, load: Callable[[epath.Path], T], best: bool = False, until: float = math.inf
) -> tuple[int, T]:
    """The step and content of the newest whole checkpoint, or of the one with the least loss."""
    failures: list[ModelError] = []
    steps = [step for step in saved_steps(folder) if step <= until][::-1]
    if best:
        steps.sort(key=lambda step: _loss_of(folder / str(step)))
    for step in steps:
        try:
            content = load(folder / str(step))
        except DamagedError as failure:
            failures.append(failure)
            continue
        if failures:
            warn(f"{failures[0]} Using the checkpoint of step {step}.")
        return step, content
    if failures:
        raise ModelError(f"{failures[0]} No earlier checkpoint is whole.")
    raise ModelError(f"{folder.parent} has no checkpoint yet.")


class Checkpointer:
    """Saves in the background. Keeps the newest few, the best, `every` n-th, and `also` these."""

    def __init__(
        self,
        folder: epath.Path,
        keep: int,
        every: int | None,
        also: Sequence[int],
        held_out_id: int = 0,
    ):
        """Only checkpoints that were scored on the same held-out data compete to be the best."""
        self._folder = folder
        self._held_out_id = held_out_id

        def comparable_loss(metrics: Any) -> float:
            is_comparable = metrics.get("held_out", held_out_id) == held_out_id
            return metrics["loss"] if is_comparable else math.inf

        policies = ocp.training.preservation_policies
        best = policies.BestN(
            get_metric_fn=comparable_loss, reverse=True, n=1, keep_checkpoints_without_metrics=False
        )
        kept = [policies.LatestN(keep), best, policies.CustomSteps(also)]
        if every:
            kept.append(policies.EveryNSteps(every))
        self._muted_logs = contextlib.ExitStack()  # until `close`, since Orbax saves in threads
        self._muted_logs.enter_context(orbax_logs.muted())
        with self._explained():
            self._orbax = ocp.training.Checkpointer(
                _for_orbax(folder),
                save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
                preservation_policy=policies.AnyPreservationPolicy(kept),
                cleanup_tmp_directories=True,
            )

    def save(self, step: int, trees: Trees, loss: float | None) -> None:
        """Returns once the arrays are copied off the devices, so the caller may donate them."""
        metrics = None if loss is None else {"loss": loss, "held_out": self._held_out_id}
        metadata = _checksums(trees) | (metrics or {})
        with self._explained():
            self._orbax.wait()
            self._orbax.save_checkpointables_async(
                step, trees, force=True, metrics=metrics, custom_metadata=metadata
            )

    def wait(self) -> None:
        with self._explained():
            self._orbax.wait()

    def close(self) -> None:
        with self._muted_logs, self._explained():
            self._orbax.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            with self._muted_logs:  # After a failure, they stay muted until its threads end.
                steps = saved_steps(self._folder)
                whole = f" The checkpoint of step {steps[-1]} is whole." if steps else ""
                raise TrainingError(
                    f"Cannot save a checkpoint in {self._folder}: {_reason(error)}.{whole}"
                ) from None
