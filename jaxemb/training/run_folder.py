"""A run's folder: who may use it, what it remembers, and its checkpoints."""

import contextlib
import hashlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import jax
import yaml
from etils import epath
from flax.traverse_util import flatten_dict

from jaxemb.cache import cache_folder
from jaxemb.checkpoint import arrays, native
from jaxemb.config import parse_yaml
from jaxemb.errors import ConfigError, TrainingError
from jaxemb.formats import storage
from jaxemb.formats.decoding import read_text
from jaxemb.sharding import gather_text, hosts_in_step, is_leader
from jaxemb.text.subwords import TOKENIZER_FILES
from jaxemb.training.metrics import METRICS, TENSORBOARD
from jaxemb.training.settings import JobConfig
from jaxemb.training.step import State

Settings = TypeVar("Settings", bound=JobConfig)
FORMAT_VERSION = 1
MANIFEST, CONFIG, CORPUS = "run.json", "config.yaml", "corpus"
_OURS = (
    CONFIG,
    CORPUS,
    METRICS,
    TENSORBOARD,
    native.MANIFEST,
    native.CHECKPOINTS,
    native.FROZEN,
    *TOKENIZER_FILES,
)

# These decide which batch a step gets, or what a checkpoint holds. The rest may change.
_FIXED = ("seed", "init_from", "model", "vocabulary", "objective", "task", "data")
_FIXED_KEYS = ("optimizer.name", "train.batch_size", "train.phases")


def read_run_config(folder: epath.Path, kind: type[Settings]) -> Settings:
    storage.read_manifest(folder / MANIFEST, FORMAT_VERSION)
    source = str(folder / CONFIG)
    return kind.parse(parse_yaml(read_text(source), source), source)


class RunFolder:
    """`root` may be in a bucket. What must be appended to or mapped then lives in `local`."""

    def __init__(self, path: epath.PathLike, job: str = "pretrain"):
        self.root, self._job = epath.Path(path).expanduser(), job
        self.checkpoints = self.root / native.CHECKPOINTS
        self.is_remote = storage.is_remote(path)
        name = f"{hashlib.sha256(str(path).encode()).hexdigest()[:16]}-{jax.process_index()}"
        self.local = cache_folder("runs", name) if self.is_remote else Path(self.root)
        self.owns_local = is_leader() or self.is_remote

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with hosts_in_step():
                if is_leader():
                    self._check_is_ours()
                if self.owns_local:
                    stack.enter_context(storage.locked(self.local))
                    storage.remove_staged(self.local)
                    storage.remove_staged(self.local / CORPUS)
            self._check_is_shared()
            yield

    def _check_is_ours(self) -> None:
        if self.root.exists() and not self.root.is_dir():
            raise TrainingError(f"{self.root} is a file. A run needs a folder.")
        if (self.root / MANIFEST).exists():
            if (job := self.manifest()["job"]) != self._job:
                raise TrainingError(
                    f"{self.root} holds a run of `jaxemb {job}`. Choose another folder, and to"
                    " start from that run's model, set init_from to it."
                )
        elif taken := [name for name in _OURS if (self.root / name).exists()]:
            raise TrainingError(
                f"{self.root} is not a run's folder, and a run would overwrite its {taken[0]}."
                " Choose another."
            )

    def _check_is_shared(self) -> None:
        if jax.process_count() == 1:
            return
        proof = self.root / f".hello-{gather_text(uuid.uuid4().hex)[0]}"
        with hosts_in_step():
            if is_leader():
                storage.write_files(self.root, {proof.name: ""})
        try:
            with hosts_in_step():
                if not proof.exists():
                    raise TrainingError(
                        f"The hosts do not share the folder {self.root}."
                        " Put the run in a bucket or on a shared file system."
                    )
        finally:
            if is_leader():
                proof.unlink()

    @property
    def has_checkpoint(self) -> bool:
        return bool(arrays.saved_steps(self.checkpoints))

    def manifest(self) -> dict:
        return storage.read_manifest(self.root / MANIFEST, FORMAT_VERSION, "job")

    def begin(self, **facts: str) -> None:
        """Start a new run, in place of any attempt that never reached a checkpoint."""
        if self.owns_local:
            for name in (CORPUS, TENSORBOARD):
                shutil.rmtree(self.local / name, ignore_errors=True)
        if is_leader():
            content = storage.manifest(FORMAT_VERSION, job=self._job, **facts)
            storage.write_files(self.root, {MANIFEST: content})
            (self.root / native.FROZEN).rmtree(missing_ok=True)
            for name in TOKENIZER_FILES:
                (self.root / name).unlink(missing_ok=True)

    def write_config(self, config: JobConfig) -> None:
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        storage.write_files(self.root, {CONFIG: text})

    def check_unchanged(self, config: JobConfig) -> None:
        old, new = (
            flatten_dict(settings.model_dump(mode="json"), sep=".")
            for settings in (read_run_config(self.root, type(config)), config)
        )
        for key in old | new:
            is_fixed = key.partition(".")[0] in _FIXED or key in _FIXED_KEYS
            if is_fixed and old.get(key) != new.get(key):
                raise ConfigError(
                    f"The run in {self.root} has {key}={old.get(key)}, and cannot go on with"
                    f" {new.get(key)}. Use that value, or another folder."
                )

    def restore(self, like: State) -> tuple[int, State]:
        """The newest whole checkpoint. Newer, damaged ones are renamed, not deleted."""

        def load(path: epath.Path) -> State:
            trees = arrays.load_trees(path, checkpoint_items(like))
            return like._replace(**trees)

        step, state = arrays.load_newest(self.checkpoints, load)
        gather_text("")  # no host may still be listing the folder
        with hosts_in_step():
            for later in arrays.saved_steps(self.checkpoints) if is_leader() else []:
                if later > step:
                    aside = f"damaged-{later}-{uuid.uuid4().hex[:6]}"
                    (self.checkpoints / str(later)).rename(self.checkpoints / aside)
        return step, state

    def fetch_metrics(self) -> None:
        if self.is_remote and (self.root / METRICS).exists():
            (self.local / METRICS).write_bytes((self.root / METRICS).read_bytes())

    def publish_metrics(self) -> None:
        if self.is_remote:
            events = (file for file in (self.local / TENSORBOARD).rglob("*") if file.is_file())
            for file in (self.local / METRICS, *events):
                target = self.root / file.relative_to(self.local)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(file.read_bytes())


def checkpoint_items(state: State) -> dict:
    """The fields that hold arrays: Orbax refuses an item with none."""
    return {name: tree for name, tree in state._asdict().items() if jax.tree.leaves(tree)}
