"""A backbone under a task's head: its loss for the training step, and its predictions."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxemb.checkpoint.stored import TaskModel
from jaxemb.cluster import sharding
from jaxemb.data.sampling import Batch
from jaxemb.errors import warn
from jaxemb.inference.packing import Place, Shape, pack_rows
from jaxemb.layers.crf import CRF
from jaxemb.models.base import Params
from jaxemb.models.task_head import TaskHead
from jaxemb.progress import Progress
from jaxemb.tasks.backbones import Lookup, make_backbone
from jaxemb.tasks.examples import Example
from jaxemb.tasks.items import Item, lay_out, row_length
from jaxemb.tasks.kinds import KINDS
from jaxemb.tasks.kinds.base import Prediction, softmax
from jaxemb.text.words import Text
from jaxemb.training.loss import Keys, Loss, Outcome, dropout_arguments
from jaxemb.training.settings import LoopConfig

_FLOAT32 = LoopConfig()


class Prepared(NamedTuple):
    examples: Sequence[Example]
    items: list[list[Item]]
    """For each example."""
    lookup: Lookup

    def batch(self, items: Sequence[Item], places: list[Place], rows: range, length: int) -> Batch:
        batch = lay_out(items, places, rows, length)
        return self.lookup(batch.pop("tokens")) | batch


class Network(Loss):
    def __init__(self, model: TaskModel, mesh: Mesh, train: LoopConfig = _FLOAT32):
        spec = self.spec = model.spec
        self.mesh, self.loss_weights = mesh, {"task_loss": 1.0}
        self.backbone = make_backbone(model, train, mesh)
        self.kind = KINDS[spec.kind](spec, self.backbone.template)
        settings = spec.outputs, spec.activation, spec.bias, self.backbone.dropout
        self._head = TaskHead(*settings, jnp.dtype(train.dtype))
        self._infer = sharding.jit(
            functools.partial(self.scores, keys=None), out_shardings=sharding.replicated(mesh)
        )

    def prepare(self, examples: Sequence[Example], with_targets: bool, keep: bool) -> Prepared:
        passages = list(dict.fromkeys(p for e in examples for p in (e.text, *e.others)))
        tokens, lookup = self.backbone.tokenize(list(map(Text.of, passages)), keep)
        cut = dict(zip(passages, tokens, strict=True))
        items = [self.kind.items(example, cut, with_targets) for example in examples]
        return Prepared(examples, items, lookup)

    def report_cuts(self, what: str) -> None:
        """Warn of what `prepare` has had to cut since the last report."""
        cuts = self.kind.cut_short
        if cuts["examples"]:
            warn(
                f"{cuts['examples']:,} {what} were too long for data.length={self.spec.length},"
                f" and lost {cuts['tokens']:,} token(s) in all."
            )
        cuts.clear()

    def init(self, key: jax.Array) -> Params:
        ids = np.zeros((self.mesh.size, self.backbone.shortest_row), np.int32)
        batch = self.backbone.tokenize([], keep=False)[1](ids) | {
            "segment_ids": ids,
            "type_ids": ids,
        }
        for_backbone, for_head = jax.random.split(key)
        params = self.backbone.init(for_backbone, batch)
        width = jax.eval_shape(self._states, params, batch, None).shape[-1]
        params["heads"]["task"] = self._head.init(for_head, jnp.zeros(width))["params"]
        if self.spec.crf:
            scores = jnp.zeros((*ids.shape, self.spec.outputs))
            params["heads"]["crf"] = CRF().init(key, scores, ids, ids)["params"]
        return params

    def _states(self, params: Params, batch: Any, keys: Keys | None) -> Array:
        states = self.backbone.states(params, batch, keys)
        return self.backbone.summaries(states, batch) if self.kind.is_summary else states

    def scores(
        self, params: Params, batch: Any, keys: Keys | None
    ) -> Float[Array, "rows length outputs"]:
        states = self._states(params, batch, keys)
        own = keys and keys._replace(dropout=jax.random.fold_in(keys.dropout, 1))
        variables = {"params": params["heads"]["task"]}
        scores: Any = self._head.apply(variables, states, **dropout_arguments(own))
        return scores

    def __call__(self, params: Params, carry: Any, batch: Any, keys: Keys | None) -> Outcome:
        loss = self.kind.loss(self.scores(params, batch, keys), batch, params["heads"])
        return Outcome({"task_loss": loss}, {})

    def flops_per_token(self, length: int) -> float:
        return self.backbone.flops_per_token(length)

    def predict(self, params: Params, prepared: Prepared, progress: Progress) -> list[Prediction]:
        items = [item for items in prepared.items for item in items]
        outputs: list[Any] = [None] * len(items)
        lasts = set(itertools.accumulate(map(len, prepared.items)))

        def collect(places: list[Place], on_devices: jax.Array) -> None:
            scores = np.asarray(on_devices)
            for index, row, start in places:
                outputs[index] = items[index], scores[row, start + items[index].places]
            progress.advance(sum(place.sequence + 1 in lasts for place in places))

        sizes, previous = [item.size() for item in items], None
        for shape, places in pack_rows(sizes, self._shapes(max(sizes))):
            rows = sharding.local_rows(self.mesh, shape.rows)
            batch = sharding.place_rows(
                self.mesh, prepared.batch(items, places, rows, shape.length)
            )
            current = places, self._infer(params, batch)
            if previous:  # a call late, so that the devices never wait
                collect(*previous)
            previous = current
        assert previous
        collect(*previous)
        heads = jax.device_get(self._decoding_heads(params))
        in_order = iter(outputs)
        return [
            self.kind.decode(example, list(itertools.islice(in_order, len(own))), heads)
            for example, own in zip(prepared.examples, prepared.items, strict=True)
        ]

    def _decoding_heads(self, params: Params) -> Params:
        wanted = {name: head for name, head in params["heads"].items() if name == "crf"}
        return jax.device_put(wanted, sharding.replicated(self.mesh))

    def _shapes(self, longest: int) -> list[Shape]:
        """For each length, one row a device for a few items, and a full call for many."""
        tokens = 1536 if sharding.platform(self.mesh) == "cpu" else 16_384
        least = self.backbone.shortest_row
        lengths = {row_length(min(size, longest), least) for size in (0, 256, longest)}
        return [
            Shape(rows * self.mesh.size, length, tokens / 4 + rows * length * (1 + length / 1536))
            for length in sorted(lengths)
            for rows in {1, max(tokens // length, 1)}
        ]


def find_mixes(heads: Params) -> Params:
    modules = {**heads, **heads.get("bilstm", {})}
    return {name: modules[name] for name in ("mix", "mix_above") if name in modules}


def layer_weights(heads: Params) -> dict[str, list[float]]:
    """The share of each of a language model's layers in the mixes that a task has learnt."""
    return {
        name.replace("mix", "layer_weights"): softmax(np.asarray(mix["weights"])).tolist()
        for name, mix in find_mixes(heads).items()
    }
