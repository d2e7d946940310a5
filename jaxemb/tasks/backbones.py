"""What lies under a task's head: a language model, or a small task model over frozen inputs."""

import abc
import array
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxemb.batching.packing import in_chunks
from jaxemb.batching.special_tokens import Template
from jaxemb.checkpoint.stored import StoredModel, TaskModel
from jaxemb.errors import ConfigError, warn_of
from jaxemb.layers.basic import apply
from jaxemb.layers.scalar_mix import ScalarMix
from jaxemb.models.architecture import ModelModule, Params
from jaxemb.models.heads import bilstm, window
from jaxemb.models.registry import architecture_of, init_model, layers_at, word_tokens
from jaxemb.tasks.frozen_features import FrozenFeatures
from jaxemb.tasks.items import TaskBatch, TaskTemplate, Tokens
from jaxemb.text.alignment import align
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.word_tokens import Spellings, WordTokens
from jaxemb.text.words import Text, normal_form
from jaxemb.training.attention_choice import module_to_train
from jaxemb.training.job_config import LoopConfig
from jaxemb.training.loss import Execution, Keys, dropout_arguments

Lookup = Callable[[np.ndarray], dict[str, np.ndarray]]
"""From the token ids of a batch to the backbone's inputs."""
BACKBONE_HEADS = ("mix", "bilstm", "window")
"""What a backbone may train besides the language model, by its name among the heads."""
SPECIAL_TOKENS = 3  # that come before the words in a table: start, end, and the mark of a predicate
_CHUNK_CHARACTERS = 1 << 17  # that are tokenized at once
_WORD_TEMPLATE = TaskTemplate([0], [1], [1], mark=2, second_type=1)
# A causal model predicts the end marker, and has never read one.
_CAUSAL_WORD_TEMPLATE = TaskTemplate([0], [0], [], mark=2, second_type=1)


class Backbone(abc.ABC):
    template: TaskTemplate
    dropout: float
    shortest_row = 32
    _module: nn.Module

    def with_execution(self, execution: Execution) -> Self:
        other = copy.copy(self)
        if isinstance(self._module, ModelModule):
            other._module = execution.applied_to(self._module)
        return other

    @abc.abstractmethod
    def tokenize(self, texts: Sequence[Text], keep: bool) -> tuple[Iterator[Tokens], Lookup]:
        """Each text's tokens, made as they are asked for.

        `keep` says that training will read the texts many times.
        """

    @abc.abstractmethod
    def init(self, key: jax.Array, batch: TaskBatch) -> Params: ...

    @abc.abstractmethod
    def states(
        self, params: Params, batch: TaskBatch, keys: Keys | None
    ) -> Float[Array, "rows length width"]: ...

    def summaries(self, states: Array, batch: TaskBatch) -> Array:
        """At each place, a vector for the whole of its segment."""
        return bilstm.pool_texts(states, jnp.asarray(batch["segment_ids"]))

    def flops_per_token(self, length: int) -> float:
        return 0.0


class PieceBackbone(Backbone):
    """Any model that reads pieces, by its last layer."""

    shortest_row = 128

    def __init__(self, model: StoredModel, module: ModelModule):
        self._model, self._module, config = model.config, module, model.config.traits()
        self._tokenizer = tokenizer = cast(Tokenizer, model.vocabulary)
        self.dropout = config.dropout
        self.template = TaskTemplate(
            **vars(Template.of(tokenizer, config.num_types)),
            mark=tokenizer.end if tokenizer.has_special_tokens else tokenizer.unknown,
            causal=config.causal,
            summary_last=config.summary_last,
        )

    def tokenize(self, texts: Sequence[Text], keep: bool) -> tuple[Iterator[Tokens], Lookup]:
        return self._tokens(texts), lambda ids: {"piece_ids": ids}

    def _tokens(self, texts: Sequence[Text]) -> Iterator[Tokens]:
        # The tokenizer's own results take kilobytes a text, so few of them exist at a time.
        for chunk in in_chunks(texts, lambda text: len(text.string), _CHUNK_CHARACTERS):
            found = self._tokenizer.tokenize([text.string for text in chunk])
            aligned = align([text.spans for text in chunk], found, self._tokenizer.unknown)
            for pieces, words, _ in aligned:
                yield Tokens(*pieces, words)

    def init(self, key: jax.Array, batch: TaskBatch) -> Params:
        return {"model": init_model(self._model, key), "heads": {}}

    def states(self, params: Params, batch: TaskBatch, keys: Keys | None) -> Array:
        inputs = batch["piece_ids"], batch["segment_ids"], batch["type_ids"], keys and keys.dropout
        return layers_at(self._module, params["model"], [self._model.traits().depth], *inputs)[0]

    def summaries(self, states: Array, batch: TaskBatch) -> Array:
        return states  # the state of the marker that is read

    def flops_per_token(self, length: int) -> float:
        return self._model.flops_per_token(length)


class _WordTable:
    """Every word of some texts, numbered in order after the markers."""

    def __init__(self, texts: Sequence[Text], tokens: WordTokens):
        numbers: dict[str, int] = {}
        uses = array.array("i", range(SPECIAL_TOKENS))
        for text in texts:
            uses.extend(
                numbers.setdefault(word, SPECIAL_TOKENS + len(numbers)) for word in text.words
            )
        self.distinct = list(numbers)
        self._texts, self._numbers = texts, np.asarray(uses)
        ends = tokens.boundaries
        self.encoded = np.concatenate([ends, ends[:1], tokens.encode(self.distinct)])

    def counts(self) -> list[int]:
        """How often each distinct word is used."""
        return np.bincount(self._numbers)[SPECIAL_TOKENS:].tolist()

    def tokens(self) -> Iterator[Tokens]:
        first = SPECIAL_TOKENS
        for text in self._texts:
            places = np.arange(len(text.words))
            spans = np.array(text.spans, np.int64).reshape(-1, 2)
            yield Tokens(first + places, spans, places[:, None] + np.arange(2))
            first += len(places)

    def lookup(self, **tables: np.ndarray) -> Lookup:
        """Each table has a row for each marker, and then for each distinct word."""
        return lambda ids: {name: table[self._numbers[ids]] for name, table in tables.items()}


class WordBackbone(Backbone):
    """Any model that reads whole words, through a learned mix of its layers."""

    def __init__(self, model: StoredModel, module: ModelModule):
        self._model, self._module, traits = model.config, module, model.config.traits()
        self._layers, self.dropout = range(traits.depth + 1), traits.dropout
        self.template = _CAUSAL_WORD_TEMPLATE if traits.causal else _WORD_TEMPLATE
        self._tokens = word_tokens(model.config, model.vocabulary)

    def tokenize(self, texts: Sequence[Text], keep: bool) -> tuple[Iterator[Tokens], Lookup]:
        table = _WordTable(texts, self._tokens)
        warn_of(self._tokens.caveats(table.distinct))
        return table.tokens(), table.lookup(words=table.encoded)

    def init(self, key: jax.Array, batch: TaskBatch) -> Params:
        mix = ScalarMix().init(key, jnp.zeros((len(self._layers), 1)))["params"]
        return {"model": init_model(self._model, key), "heads": {"mix": mix}}

    def states(self, params: Params, batch: TaskBatch, keys: Keys | None) -> Array:
        return apply(ScalarMix(), params["heads"]["mix"], self._read(params, batch, keys))

    def _read(self, params: Params, batch: TaskBatch, keys: Keys | None) -> Array:
        inputs = batch["words"], batch["segment_ids"], None, keys and keys.dropout
        return layers_at(self._module, params["model"], self._layers, *inputs)


class LastLayerBackbone(WordBackbone):
    """A model that reads whole words, under a head that pools its last layer."""

    def init(self, key: jax.Array, batch: TaskBatch) -> Params:
        return {"model": init_model(self._model, key), "heads": {}}

    def states(self, params: Params, batch: TaskBatch, keys: Keys | None) -> Array:
        return self._read(params, batch, keys)[-1]

    def summaries(self, states: Array, batch: TaskBatch) -> Array:
        return states


class _TaskModelBackbone(Backbone):
    """A small network that learns its own word vectors, and may also be given frozen ones."""

    template = _WORD_TEMPLATE
    name: str
    """Of its parameters, among the heads."""

    def __init__(self, model: TaskModel):
        spec = model.spec
        # Row 0 is the unknown word's.
        self._words = {word: row for row, word in enumerate(spec.words, 1 + SPECIAL_TOKENS)}
        self._num_words = 1 + SPECIAL_TOKENS + len(spec.words)
        self._static_words = {word: row for row, word in enumerate(spec.static_words)}
        self._static = model.heads["static"]["embedding"] if spec.static_words else None

    def _inputs(
        self, table: _WordTable, forms: Sequence[str], static_forms: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """For `table.lookup`. The forms are what its words go by in the two tables of vectors."""
        known = [self._words.get(form, 0) for form in forms]
        tables = {
            "characters": table.encoded,
            "word_ids": np.array([*range(1, 1 + SPECIAL_TOKENS), *known], np.int32),
        }
        if self._static is not None:
            rows = np.array(
                [-1] * SPECIAL_TOKENS + [self._static_words.get(w, -1) for w in static_forms]
            )
            tables["static"] = self._static[rows] * (rows >= 0)[:, None]
        return tables

    def init(self, key: jax.Array, batch: TaskBatch) -> Params:
        return {"heads": {self.name: self._module.init(key, batch, True)["params"]}}

    def states(self, params: Params, batch: TaskBatch, keys: Keys | None) -> Array:
        variables = {"params": params["heads"][self.name]}
        return cast(Array, self._module.apply(variables, batch, **dropout_arguments(keys)))


class BiLSTMBackbone(_TaskModelBackbone):
    name = "bilstm"

    def __init__(self, model: TaskModel, dtype: str):
        super().__init__(model)
        spec = model.spec
        assert spec.bilstm
        self.dropout, self._is_pair = spec.bilstm.dropout, bool(spec.pairs)
        self._module = bilstm.BiLSTM(spec.bilstm, self._num_words, self._is_pair, jnp.dtype(dtype))
        self._features = model.backbone and FrozenFeatures(
            model.backbone, spec.bilstm, dtype, SPECIAL_TOKENS
        )

    def tokenize(self, texts: Sequence[Text], keep: bool) -> tuple[Iterator[Tokens], Lookup]:
        table = _WordTable(texts, Spellings(bilstm.WORD_LENGTH))
        lowered = [word.lower() for word in table.distinct]
        static = [word if word in self._static_words else word.lower() for word in table.distinct]
        lookup = table.lookup(**self._inputs(table, lowered, static))
        if not self._features:
            return table.tokens(), lookup
        features = self._features.of(texts, keep)
        return table.tokens(), lambda ids: lookup(ids) | {"features": features[ids]}

    def summaries(self, states: Array, batch: TaskBatch) -> Array:
        if not self._is_pair:
            return super().summaries(states, batch)
        segments = jnp.asarray(batch["segment_ids"])
        pooled = bilstm.pool_texts(states, 2 * segments + batch["type_ids"])
        # A segment is read at its first place, and its last has the second text's summary.
        together = segments[:, :, None] == segments[:, None, :]
        last = (together * jnp.arange(segments.shape[1])).max(axis=-1)
        return jnp.concatenate([pooled, jnp.take_along_axis(pooled, last[..., None], 1)], axis=-1)


class WindowBackbone(_TaskModelBackbone):
    name = "window"
    shortest_row = 128  # so that batches take few shapes: to compile one costs a hundred steps

    def __init__(self, model: TaskModel, dtype: str):
        super().__init__(model)
        config = model.spec.window
        assert config
        self.dropout = config.dropout
        self._module = window.WindowNetwork(config, self._num_words, jnp.dtype(dtype))

    def tokenize(self, texts: Sequence[Text], keep: bool) -> tuple[Iterator[Tokens], Lookup]:
        table = _WordTable(texts, window.BothEnds(window.WORD_LENGTH))
        forms = list(map(normal_form, table.distinct))
        uses: Counter[str] = Counter()
        for form, count in zip(forms, table.counts(), strict=True):
            uses[form] += count
        # A word that is used once is hidden from training half the time, and a common one seldom.
        rates = np.array(
            [0] * SPECIAL_TOKENS + [1 / (1 + uses[form]) for form in forms], np.float32
        )
        return table.tokens(), table.lookup(**self._inputs(table, forms, forms), word_dropout=rates)


def make_backbone(model: TaskModel, train: LoopConfig, mesh: Mesh) -> Backbone:
    if not model.trains_backbone:
        if train.attention == "fused":
            raise ConfigError("Fused attention is for training an encoder, not frozen features.")
        return (WindowBackbone if model.spec.window else BiLSTMBackbone)(model, train.dtype)
    assert model.backbone
    config = model.backbone.config
    by_unit: dict[str, Callable[[StoredModel, ModelModule], Backbone]] = {
        "pieces": PieceBackbone,
        "words": LastLayerBackbone if model.spec.concat_pooling else WordBackbone,
    }
    module = module_to_train(config, train, mesh)
    return by_unit[architecture_of(config).unit](model.backbone, module)
