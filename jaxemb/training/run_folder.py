"""A run's folder: its lock, its config and history, and its checkpoints."""

import contextlib
import datetime
import importlib.metadata
import json
import logging
import math
import platform
import threading
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
import yaml
from etils import epath

from jaxemb.checkpoint import arrays, native
from jaxemb.checkpoint.huggingface.sentence_folder import SENTENCE_FILES
from jaxemb.checkpoint.migrations import RUN_FORMAT, Legacy, id_of_format_1
from jaxemb.checkpoint.stored import hash_params
from jaxemb.config import parse_yaml
from jaxemb.devices import hosts
from jaxemb.devices.threads import repeating
from jaxemb.errors import LOG, ConfigError, JaxembError, TrainingError
from jaxemb.formats.decoding import read_text
from jaxemb.formats.manifests import manifest, read_manifest
from jaxemb.formats.results import Table
from jaxemb.models.architecture import Params
from jaxemb.progress import say
from jaxemb.storage.locks import FolderLock
from jaxemb.storage.mirror import mirrored
from jaxemb.storage.paths import Name, absolute, is_remote, locate
from jaxemb.storage.writing import remove_staged, write_files, writing
from jaxemb.text.vocabularies.vocabulary import VOCABULARY_FILES
from jaxemb.training.config_changes import Changes
from jaxemb.training.job_config import JobConfig
from jaxemb.training.step import State

Settings = TypeVar("Settings", bound=JobConfig)
MANIFEST = "run.json"
CONFIG = "config.yaml"
CORPUS = "corpus"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
HISTORY = "history.jsonl"
RUN_LOG = "run.log"
_PROFILE_REQUEST = "profile-wanted"
_FILES_OF_A_RUN = (
    CONFIG,
    CORPUS,
    METRICS,
    TENSORBOARD,
    native.MANIFEST,
    native.CHECKPOINTS,
    native.FROZEN,
    *VOCABULARY_FILES,
    *SENTENCE_FILES,
)
_PACKAGES = ("jaxemb", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "tokenizers")
_POLL_SECONDS = 2
_PUBLISH_SECONDS = 30


def read_run_config(folder: epath.Path, kind: type[Settings]) -> Settings:
    read_manifest(folder / MANIFEST, RUN_FORMAT)
    source = str(folder / CONFIG)
    return kind.parse(parse_yaml(read_text(source), source), source)


def read_rows(name: Name) -> Table:
    """The whole rows of a run's JSON Lines file. A kill can leave the last one cut short."""
    rows = []
    path = locate(name)
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return Table(row for row in rows if isinstance(row, dict) and "step" in row)


def ask_for_profile(name: Name) -> None:
    folder = locate(name)
    if not (folder / MANIFEST).exists() or not FolderLock(folder).is_held():
        raise TrainingError(f"No run is live in {name}.")
    write_files(folder, {_PROFILE_REQUEST: ""})


class _LogFile(logging.Handler):
    def __init__(self, run: "RunFolder"):
        super().__init__()
        self._run = run

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{_now()} {record.getMessage()}\n".encode("utf-8", "backslashreplace")
        with contextlib.suppress(OSError, JaxembError):  # This must not hide the real error.
            with (self._run.local / RUN_LOG).open("ab") as file:
                file.write(line)
            if record.levelno >= logging.ERROR:  # The process may be about to end.
                self._run.publish()


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            versions[name] = distribution.version
    return versions


class RunFolder:
    """Every host reads it and writes its share of the checkpoints. The leader writes the rest."""

    def __init__(self, name: Name, job: str = "pretrain"):
        self.root = locate(name)
        self._job = job
        if is_remote(name) and not str(name).startswith("gs://"):
            raise ConfigError(f"{name}: a run's folder must be on a disk or in gs://.")
        self.checkpoints = self.root / native.CHECKPOINTS
        self.profile_wanted = threading.Event()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack, hosts.reporting_failure():
            if hosts.is_leader():
                self._check_is_ours()
                self._lock = stack.enter_context(FolderLock(self.root))
                remove_staged(self.root)
                growing = [METRICS, HISTORY, RUN_LOG, TENSORBOARD]
                self._mirror = stack.enter_context(mirrored(self.root, growing))
                self.local = self._mirror.local  # Those files are written here, and then published.
                stack.enter_context(self._logging())
                stack.enter_context(repeating(self._poll, _POLL_SECONDS))
                stack.enter_context(repeating(self._try_to_publish, _PUBLISH_SECONDS))
            self._check_is_shared()
            yield
        hosts.wait_for_all()

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        handler = _LogFile(self)
        LOG.addHandler(handler)
        try:
            yield
        except Exception as error:
            LOG.error("Error: %s", error if isinstance(error, JaxembError) else repr(error))
            raise
        except BaseException:
            self.publish()
            raise
        else:
            self.publish()
        finally:
            LOG.removeHandler(handler)

    def _poll(self) -> None:
        """Look for a request for a profile."""
        request = self.root / _PROFILE_REQUEST
        with contextlib.suppress(JaxembError), writing(request):
            if request.exists():
                request.unlink()
                self.profile_wanted.set()

    def _try_to_publish(self) -> None:
        """The next checkpoint publishes too, and reports a failure that lasts."""
        with contextlib.suppress(JaxembError), writing(self.root):
            self.publish()

    def publish(self) -> None:
        self._lock.check()
        self._mirror.publish()

    def _check_is_ours(self) -> None:
        with writing(self.root):
            if not self.root.exists():
                return
        if not self.root.is_dir():
            raise TrainingError(f"{self.root} is a file. A run needs a folder.")
        if (self.root / MANIFEST).exists():
            job = self.manifest()["job"]
            if job != self._job:
                raise TrainingError(
                    f"{self.root} holds a run of `jaxemb {job}`. Choose another folder, and to"
                    " start from that run's model, set init_from to it."
                )
        elif taken := [name for name in _FILES_OF_A_RUN if (self.root / name).exists()]:
            raise TrainingError(
                f"{self.root} is not a run's folder, and a run would overwrite its {taken[0]}."
                " Choose another."
            )

    def _check_is_shared(self) -> None:
        if jax.process_count() == 1:
            return
        proof = self.root / f".hello-{hosts.gather(uuid.uuid4().hex)[0]}"
        if hosts.is_leader():
            write_files(self.root, {proof.name: ""})
        hosts.wait_for_all()
        is_seen = hosts.gather("yes" if proof.exists() else "")
        if hosts.is_leader():
            proof.unlink()
        if not all(is_seen):
            raise TrainingError(
                f"The hosts do not share the folder {self.root}: host {is_seen.index('')} does not"
                " see it. Put the run in a bucket or on a shared file system."
            )

    @property
    def has_checkpoint(self) -> bool:
        return bool(arrays.saved_steps(self.checkpoints))

    def manifest(self) -> dict:
        return read_manifest(self.root / MANIFEST, RUN_FORMAT, "job")

    @property
    def legacy(self) -> Legacy:
        """What the run keeps of an earlier release. With no checkpoint, it starts as a new one."""
        if not (self.has_checkpoint and (self.root / MANIFEST).exists()):
            return Legacy()
        return Legacy(self.manifest()["format_version"])

    def with_kept_defaults(self, asked: Settings) -> Settings:
        """The settings asked for, with the run's own values where a default has changed since."""
        legacy = self.legacy
        if legacy == Legacy() or self.manifest()["job"] != self._job:
            return asked
        before = read_run_config(self.root, type(asked))
        for key in legacy.kept_keys:
            section, name = key.split(".")
            old, new = getattr(before, section, None), getattr(asked, section, None)
            is_in_both = type(old) is type(new) and hasattr(old, name)
            if new and is_in_both and name not in asked.given(section):
                kept = new.model_copy(update={name: getattr(old, name)})
                asked = asked.model_copy(update={section: kept})
        return asked.with_legacy(legacy)

    def identity(self) -> str:
        """An id that stays the same when the run resumes."""
        return self.manifest().get("id") or id_of_format_1(str(absolute(self.root)))

    def check_would_keep(self, inputs: Iterable[str]) -> None:
        """A new start may clear the run's own corpus, which must not take a user's input."""
        own = f"{absolute(self.root / CORPUS)}/"
        if inside := [name for name in inputs if f"{absolute(name)}/".startswith(own)]:
            raise TrainingError(
                f"The run tokenizes its text again, and would delete {inside[0]}."
                " Move that out of the run's folder."
            )

    def begin(self, **facts: object) -> None:
        """Start a new run, in place of any attempt that never reached a checkpoint.

        The corpus is left for the job, which knows how much of it still holds.
        """
        content = manifest(RUN_FORMAT, job=self._job, id=uuid.uuid4().hex, **facts)
        write_files(self.root, {MANIFEST: content})
        with writing(self.root):
            for name in (TENSORBOARD, native.FROZEN):
                (self.root / name).rmtree(missing_ok=True)
            for name in (*VOCABULARY_FILES, *SENTENCE_FILES):
                (self.root / name).unlink(missing_ok=True)

    def check_teacher(self, weights: Params | None) -> None:
        """A teacher is read again at every start, and must be the one that the run first saw."""
        if not (weights and hosts.is_leader()):
            return
        facts = self.manifest()
        fingerprint = hash_params(weights)
        if "teacher" not in facts:
            version = facts.pop("format_version")
            write_files(self.root, {MANIFEST: manifest(version, **facts, teacher=fingerprint)})
        elif facts["teacher"] != fingerprint:
            raise ConfigError(
                "The weights of objective.teacher have changed since the run began. Put them back,"
                " or start a run in another folder with init_from set to this one."
            )

    def history(self) -> list[dict[str, Any]]:
        """The leader's rows of history.jsonl."""
        return read_rows(self.local / HISTORY)

    def record_start(self, config: JobConfig, step: int, changes: Changes, devices: str) -> None:
        facts = {"hosts": jax.process_count(), "devices": devices, "versions": _versions()}
        row = {"step": step, "time": _now(), "changes": changes, **facts}
        with writing(self.root / HISTORY), (self.local / HISTORY).open("a") as file:
            file.write(json.dumps(row) + "\n")
        self.publish()
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        write_files(self.root, {CONFIG: text})

    def restore(self, like: State, until: float = math.inf) -> tuple[int, State]:
        """Resume from the newest whole checkpoint up to a step. Later ones are set aside."""
        saved = arrays.saved_steps(self.checkpoints)
        if saved[0] > until:
            raise ConfigError(
                f"train.rewind: no checkpoint is as early as step {until:,}. The run has"
                f" {', '.join(map(str, saved))}."
            )

        def load(path: epath.Path) -> State:
            return like._replace(**arrays.load_trees(path, checkpoint_items(like)))

        step, state = arrays.load_newest(self.checkpoints, load, until=until)
        hosts.wait_for_all()  # No host may still be listing the folder.
        for later in reversed(saved):
            if later > step and hosts.is_leader():
                why = "abandoned" if later > until else "damaged"
                arrays.set_aside(self.checkpoints, later, why)
                say(f"The checkpoint of step {later:,} is set aside, as {why}.")
        hosts.wait_for_all()
        return step, state


def checkpoint_items(state: State) -> dict:
    """The fields that hold arrays: Orbax refuses an item with none."""
    return {name: tree for name, tree in state._asdict().items() if jax.tree.leaves(tree)}
