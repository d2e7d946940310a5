"""A backbone under a task's head: its loss for the training step, and its predictions."""

import copy
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from jaxemb.batching.packing import Slot
from jaxemb.checkpoint.stored import TaskModel
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.devices import sharding
from jaxemb.errors import ConfigError, warn
from jaxemb.models.architecture import Params, States
from jaxemb.models.heads.pretraining_heads import output_table, tied_logits
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.registry import architecture_of, init_head
from jaxemb.progress import Progress
from jaxemb.tasks.backbones import BACKBONE_HEADS, Lookup, make_backbone
from jaxemb.tasks.data.examples import Example, Passage
from jaxemb.tasks.items import Item, ItemList, TaskBatch
from jaxemb.tasks.kinds import kind_of
from jaxemb.tasks.kinds.kind import Prediction, softmax
from jaxemb.tasks.row_layouts import Packing
from jaxemb.text.alignment import Tokens
from jaxemb.text.words import Text
from jaxemb.training.job_config import LoopConfig
from jaxemb.training.loss import (
    Carry,
    Execution,
    Keys,
    Loss,
    Outcome,
    Score,
    classify,
    dropout_arguments,
)


class Prepared(NamedTuple):
    """Examples that have been tokenized and made into items."""

    examples: Sequence[Example]
    items: ItemList
    ends: list[int]
    """For each example, one past the index of its last item."""
    lookup: Lookup
    packing: Packing

    def batch(
        self, items: Sequence[Item], slots: list[Slot], rows: range, length: int
    ) -> TaskBatch:
        arrays = self.packing.fill(items, slots, rows, length)
        backbone_inputs = self.lookup(arrays.pop("tokens"))
        return cast(TaskBatch, backbone_inputs | arrays)


class _Texts:
    """Passages that are split into words on demand, since the words take 25 times the memory."""

    def __init__(self, passages: list[Passage], text_of: Callable[[Passage], Text]):
        self._passages, self._text_of = passages, text_of

    def __iter__(self) -> Iterator[Text]:
        return map(self._text_of, self._passages)


class _NextPieceLoss:
    """The language model's own loss, which GPT-1 adds to the task's. Special tokens count too."""

    def __init__(self, model: ModelConfig, dtype: DTypeLike):
        traits = model.traits()
        self._model, self._traits, self._dtype = model, traits, dtype
        reads_pieces = architecture_of(model).unit == "pieces"
        if not (traits.causal and reads_pieces and traits.table_width in (None, traits.dim)):
            raise ConfigError(
                "task.lm_weight needs a model that predicts the next piece, such as GPT-1 or"
                f" GPT-2, and this {traits.name} model does not. Set it to 0."
            )

    def init(self, key: jax.Array) -> Params:
        """The heads that it adds: an output table, if the model does not use its embeddings."""
        if self._traits.tied_output:
            return {}
        return {"next_piece": init_head("next_piece", self._model, 0, key)}

    def __call__(self, params: Params, states: States, batch: TaskBatch) -> Score:
        logits = tied_logits(states[:, :-1], output_table(params), self._dtype)
        segments = jnp.asarray(batch["segment_ids"])
        continues = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)
        return classify(logits, batch["piece_ids"][:, 1:], continues)[0]

    def flops_per_token(self) -> float:
        return 6 * self._traits.dim * (self._traits.vocab_size or 0)


class TaskNetwork(Loss[TaskBatch]):
    def __init__(
        self,
        model: TaskModel,
        mesh: Mesh,
        train: LoopConfig,
        lm_weight: float = 0,
        *,
        training: bool = True,
    ):
        self.spec, self.mesh = model.spec, mesh
        self.loss_weights = {"task_loss": 1.0}
        self.backbone = make_backbone(model, train, mesh, training)
        self.kind = kind_of(self.spec)(self.spec, self.backbone.template)
        self.packing = self.kind.packing(self.backbone.shortest_row)
        self._head = self.kind.head(self.backbone.dropout, jnp.dtype(train.dtype))
        self._next_piece = None
        if lm_weight and model.backbone:
            self._next_piece = _NextPieceLoss(model.backbone.config, jnp.dtype(train.dtype))
            self.loss_weights["next_piece_loss"] = lm_weight
        self._infer = sharding.jit(
            self._scores_without_dropout, out_shardings=sharding.replicated(mesh)
        )

    def with_execution(self, execution: Execution) -> Self:
        other = copy.copy(self)
        other.backbone = self.backbone.with_execution(execution)
        return other

    def prepare(self, examples: Sequence[Example], with_targets: bool, keep: bool) -> Prepared:
        """A passage is tokenized once, at its first use, and forgotten after its last."""
        uses_left = Counter(passage for example in examples for passage in example.passages)
        texts = _Texts(list(uses_left), self.kind.text_of)
        upcoming, lookup = self.backbone.tokenize(texts, keep)
        tokens: dict[Passage, Tokens] = {}
        items, ends = ItemList(), []
        for example in examples:
            for passage in example.passages:
                if passage not in tokens:
                    tokens[passage] = next(upcoming)
            for item in self.kind.items(example, tokens, with_targets):
                items.append(item)
            ends.append(len(items))
            for passage in example.passages:
                uses_left[passage] -= 1
                if not uses_left[passage]:
                    del tokens[passage]
        return Prepared(examples, items, ends, lookup, self.packing)

    def warn_of_truncation(self, what: str) -> None:
        """Warn of what `prepare` has had to truncate since the last warning."""
        examples, tokens = self.kind.truncated["examples"], self.kind.truncated["tokens"]
        if examples:
            warn(
                f"{examples:,} {what} were too long for data.length={self.spec.length},"
                f" and lost {tokens:,} token(s) in all."
            )
        self.kind.truncated.clear()

    def init(self, key: jax.Array) -> Params:
        ids = np.zeros((self.mesh.size, self.packing.shortest_row), np.int32)
        _, lookup = self.backbone.tokenize([], keep=False)
        blank = dict.fromkeys(("segment_ids", "type_ids", "groups", "positions"), ids)
        batch = cast(TaskBatch, lookup(ids) | blank)

        backbone_key, head_key = jax.random.split(key)
        params = self.backbone.init(backbone_key, batch)
        states, _ = jax.eval_shape(lambda: self._for_head(self._states(params, batch, None), batch))
        heads = params["heads"]
        heads["task"] = self._head.init(head_key, jnp.zeros(states.shape), ids, True)["params"]
        if self.kind.initial_bias is not None and self.spec.head_shape.bias:
            heads["task"]["output"]["bias"] = jnp.asarray(self.kind.initial_bias, jnp.float32)
        heads |= self.kind.init_decoder(key)
        if self._next_piece:
            heads |= self._next_piece.init(key)
        return params

    def _states(self, params: Params, batch: TaskBatch, keys: Keys | None) -> States:
        return self.backbone.states(params, self.packing.for_backbone(batch), keys)

    def _for_head(self, states: States, batch: TaskBatch) -> tuple[States, Array]:
        if self.kind.is_summary and self.backbone.pools:
            states = self.backbone.summaries(states, batch)
        return self.packing.for_head(states, batch)

    def _scores(
        self, params: Params, states: States, batch: TaskBatch, keys: Keys | None
    ) -> PyTree[Array]:
        inputs = self._for_head(states, batch)
        if keys:
            keys = keys._replace(dropout=jax.random.fold_in(keys.dropout, 1))
        variables = {"params": params["heads"]["task"]}
        return self._head.apply(variables, *inputs, **dropout_arguments(keys))

    def _scores_without_dropout(self, params: Params, batch: TaskBatch) -> PyTree[Array]:
        backbone = functools.partial(self.backbone.states, params, keys=None)
        states = self.packing.run_for_inference(backbone, batch)
        return self._scores(params, states, batch, None)

    def __call__(
        self, params: Params, carry: Carry, batch: TaskBatch, keys: Keys | None
    ) -> Outcome:
        states = self._states(params, batch, keys)
        scores = self._scores(params, states, batch, keys)
        losses = {"task_loss": self.kind.loss(scores, batch, params["heads"])}
        if self._next_piece:
            backbone_batch = self.packing.for_backbone(batch)
            losses["next_piece_loss"] = self._next_piece(params, states, backbone_batch)
        return Outcome(losses, {})

    def flops_per_token(self, length: int) -> float:
        output = self._next_piece.flops_per_token() if self._next_piece else 0
        return self.backbone.flops_per_token(self.packing.window or length) + output

    def predict(self, params: Params, prepared: Prepared, progress: Progress) -> list[Prediction]:
        items = prepared.items
        last_items = {end - 1 for end in prepared.ends}
        outputs: dict[int, PyTree[np.ndarray]] = {}
        # A batch is fetched only once the next has been started, so that the devices never wait.
        batches = itertools.chain(self._run_batches(params, prepared), [([], None)])
        for (slots, on_devices), _ in itertools.pairwise(batches):
            scores = jax.tree.map(np.asarray, on_devices)
            for slot in slots:
                outputs[slot.segment] = self.packing.scores_of(items[slot.segment], slot, scores)
            progress.advance(sum(slot.segment in last_items for slot in slots))

        decoder = {k: x for k, x in params["heads"].items() if k in self.kind.decoder_names}
        decoder = sharding.gather_to_host(self.mesh, decoder)
        predictions = []
        bounds = itertools.pairwise([0, *prepared.ends])
        for example, (start, end) in zip(prepared.examples, bounds, strict=True):
            own = [(items[index], outputs.pop(index)) for index in range(start, end)]
            predictions.append(self.kind.decode(example, own, decoder))
        return predictions

    def _run_batches(
        self, params: Params, prepared: Prepared
    ) -> Iterator[tuple[list[Slot], PyTree[Array]]]:
        for shape, slots in self.packing.plan_inference(prepared.items, self.mesh):
            rows = sharding.local_rows(self.mesh, shape.rows)
            batch = prepared.batch(prepared.items, slots, rows, shape.length)
            yield slots, self._infer(params, sharding.place_rows(self.mesh, batch))


def task_heads(spec: TaskSpec, heads: Params) -> Params:
    """Those of a model's heads that were trained for its task."""
    names = ("task", *BACKBONE_HEADS, *kind_of(spec).decoder_names)
    return {name: head for name, head in heads.items() if name in names}


def find_mixes(heads: Params) -> Params:
    modules = {**heads, **heads.get("bilstm", {})}
    return {name: modules[name] for name in ("mix", "mix_above") if name in modules}


def layer_weights(heads: Params) -> dict[str, list[float]]:
    """The share of each of a language model's layers in the mixes that a task has learnt."""
    return {
        name.replace("mix", "layer_weights"): softmax(np.asarray(mix["weights"])).tolist()
        for name, mix in find_mixes(heads).items()
    }
