"""`load`, and the one class that it returns for every model."""

import dataclasses
import html
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypedDict, Unpack, get_args, overload

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from jaxemb.batching.padding import Inputs, make_inputs, tokens_of
from jaxemb.checkpoint.label_types import label_values
from jaxemb.checkpoint.model_files import ModelFormat, read_model, write_model
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.devices import sharding
from jaxemb.errors import InputError, check_choice
from jaxemb.formats.embeddings import Embedding, Embeddings
from jaxemb.formats.inputs import Texts, count_of, is_lone
from jaxemb.formats.memory import index_of
from jaxemb.formats.results import Table
from jaxemb.formats.values import Words
from jaxemb.inference.attention_maps import AttentionMap, attention_maps
from jaxemb.inference.chunks import run_job
from jaxemb.inference.embed import WordVectors
from jaxemb.inference.options import (
    Attention,
    Combine,
    Input,
    Layers,
    Options,
    Pooling,
    SentenceOptions,
    SentenceUnit,
    Unit,
    embed_options,
)
from jaxemb.inference.requests import requests_of
from jaxemb.inference.runners import RUNNERS, Runner
from jaxemb.inference.sentence_vectors import SentenceRows, SentenceVectors
from jaxemb.inference.span_vectors import SpanVectors, Target
from jaxemb.inference.word_table import export_word_table
from jaxemb.models.architecture import ModelConfig, Params
from jaxemb.models.registry import architecture_of, build_module, count_params
from jaxemb.progress import Progress
from jaxemb.text.words import Text


class _EmbedKeywords(TypedDict, total=False):
    layers: Layers | None
    layer: int | None
    combine: Combine | None
    pooling: Pooling | None
    unit: Unit
    pairs: Texts | None
    progress: bool


def load(
    model: str | os.PathLike[str],
    *,
    dtype: Literal["float32", "bfloat16"] = "float32",
    attention: Attention = "reference",
    warm_up: Input = "",
) -> "Model":
    """Open a Hugging Face name or folder, an ELMo folder or zip, a saved model, or a run.

    `dtype` is that of the matrix products. `attention="fused"` uses the kernel of a TPU or GPU.
    ELMo reads the sentence `warm_up` before each text. Without one, it embeds from a zero state,
    and scores after a sentence of its commonest words.
    """
    if not isinstance(dtype, str):
        dtype = jnp.dtype(dtype).name
    check_choice("dtype", dtype, ("float32", "bfloat16"))
    check_choice("attention", attention, get_args(Attention))
    return Model(read_model(model), dtype, attention, warm_up)


class Model:
    """A model, ready to embed. Get one from `jaxemb.load`."""

    def __init__(
        self,
        stored: StoredModel,
        dtype: str = "float32",
        attention: str = "reference",
        warm_up: Input = "",
    ):
        self._current, self._dtype, self._warm_up = stored, dtype, Text.of(warm_up).words
        self._params: Params | None = None
        self._unchanged: dict[tuple[str, ...], jax.Array] = {}
        self._mesh = sharding.make_mesh(jax.local_devices())
        fused_on = self._mesh if attention == "fused" else None
        self._inference_module = build_module(stored.config, dtype, fused_on=fused_on)
        self._current_runner = self._new_runner()

    @property
    def _stored(self) -> StoredModel:
        self._take_in_edits()
        return self._current

    @property
    def _runner(self) -> Runner:
        self._take_in_edits()
        return self._current_runner

    def _new_runner(self) -> Runner:
        kind = RUNNERS[architecture_of(self.config).runner]
        return kind(self._inference_module, self._current, self._mesh, self._warm_up)

    @property
    def config(self) -> ModelConfig:
        return self._current.config

    @property
    def dim(self) -> int:
        """The size of a vector from one layer."""
        return self.config.traits().dim

    @property
    def num_layers(self) -> int:
        """How many layers `layers="all"` gives, the input layer among them."""
        return self.config.traits().depth + 1

    @property
    def labels(self) -> list[Any]:
        """Those of a model with a task's head, in the order of its scores. For any other, none."""
        task = self._current.task
        return list(label_values(task.labels, task.label_type).values()) if task else []

    @property
    def module(self) -> nn.Module:
        """The Linen module, for `module.apply({"params": model.params}, ...)`."""
        return build_module(self.config, self._dtype)

    @property
    def params(self) -> Params:
        """The module's parameters. Edit them, or assign new ones, to embed with or save those."""
        if self._params is None:
            # Under the user's jit, device_put would give a tracer, which must not be kept.
            with jax.ensure_compile_time_eval():
                self._params = jax.device_put(self._current.params["model"])
            self._unchanged = flatten_dict(self._params)
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        self._use(params)
        self._params = None

    def _use(self, params: Params) -> None:
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, self._current.params["model"]):
            raise InputError("New parameters must have the names and shapes of model.params.")
        on_host = jax.tree.map(lambda leaf: np.array(leaf, np.float32), params)
        self._current = dataclasses.replace(
            self._current, params={**self._current.params, "model": on_host}
        )
        self._current_runner = self._new_runner()

    def _take_in_edits(self) -> None:
        """`params` is a plain dict, so the user may have changed it in place."""
        if self._params is None:
            return
        leaves = flatten_dict(self._params)
        in_use = flatten_dict(self._current.params["model"])
        is_same = leaves.keys() == in_use.keys() and all(
            leaf is self._unchanged.get(path)
            or np.array_equal(np.asarray(leaf, np.float32), in_use[path])
            for path, leaf in leaves.items()
        )
        if not is_same:
            self._use(self._params)
        # A JAX array cannot change, but a NumPy array must be compared again each time.
        self._unchanged = {
            path: leaf for path, leaf in leaves.items() if isinstance(leaf, jax.Array)
        }

    def __repr__(self) -> str:
        size = count_params(self._stored.params["model"])
        name = self.config.traits().name
        task = f", for {self._stored.task.name}" if self._stored.task else ""
        return (
            f"<{name}: layers 0-{self.num_layers - 1}, dim {self.dim}, {size:,} parameters{task}>"
        )

    def _repr_html_(self) -> str:
        rows = Table({"setting": key, "value": value} for key, value in self.config)
        summary = html.escape(repr(self)[1:-1])
        return f"<details><summary>{summary}</summary>{rows._repr_html_()}</details>"

    def save(
        self, path: str | os.PathLike[str], format: ModelFormat | Literal["word2vec"] = "jaxemb"
    ) -> None:
        """Write a new folder that `load` opens, or one for transformers or AllenNLP.

        "word2vec" writes a static model's vectors to a file: binary if its name ends in .bin.
        """
        check_choice("format", format, (*get_args(ModelFormat), "word2vec"))
        if format == "word2vec":
            export_word_table(self, path)
        else:
            write_model(self._stored, path, format)

    @overload
    def embed(self, texts: str | Words, **options: Unpack[_EmbedKeywords]) -> Embedding: ...  # type: ignore[overload-overlap]
    @overload
    def embed(self, texts: Texts, **options: Unpack[_EmbedKeywords]) -> Embeddings: ...
    def embed(
        self,
        texts: Texts,
        *,
        layers: Layers | None = None,
        layer: int | None = None,
        combine: Combine | None = None,
        pooling: Pooling | None = None,
        unit: Unit = "word",
        pairs: Texts | None = None,
        progress: bool = False,
    ) -> Embedding | Embeddings:
        """One result for each text, which is a string, a list of words, or a tuple of two texts.

        A lone string gives a lone result. A table, or a file as a `Path`, gives its texts.

        layers: a number gives vectors of shape (rows, dim); a list or "all" gives
            (layers, rows, dim). Layer 0 is the input layer, and the default is the last.
        layer: the same for one layer, under the name that every other call has.
        combine: folds several layers into (rows, dim).
        pooling: how the vectors of pieces become one for a word or a sentence. By default, "mean".
        unit: what a row is. For "sentence", a sentence-transformers model gives its own vector,
            unless `pooling` or `layers` is given.
        pairs: a second text for each, which the model reads with it. The result's words and spans
            are those of the two joined by a space.
        """
        options = embed_options(layers, layer, combine, pooling, unit)
        chunks = embed_chunks(self, texts, options, pairs=pairs)
        results = Embeddings(_collect(chunks, texts, progress), index_of(texts))
        return results[0] if is_lone(texts) else results

    def stream(
        self,
        texts: Texts,
        *,
        layers: Layers | None = None,
        layer: int | None = None,
        combine: Combine | None = None,
        pooling: Pooling | None = None,
        unit: Unit = "word",
        pairs: Texts | None = None,
    ) -> Iterator[Embedding]:
        """As `embed`, but yields the results in order, in memory that does not grow."""
        options = embed_options(layers, layer, combine, pooling, unit)
        chunks = embed_chunks(self, texts, options, pairs=pairs)
        return (result for chunk in chunks for result in chunk)

    def embed_sentences(
        self,
        texts: Texts,
        *,
        normalize: bool | None = None,
        prompt: str | None = None,
        progress: bool = False,
    ) -> np.ndarray:
        """An array of shape (texts, dim), with a row for a blank text too.

        A lone string gives a lone vector. A sentence-transformers model gives the vectors that it
        gives there, and any other model the mean of its last layer. A text that is longer than the
        model reads is cut, with a warning.

        normalize: whether the vectors have unit length. By default, the model's folder decides.
        prompt: the name of one of the model's prompts, or text to put before each input.
            By default it is the model's default prompt, if any; "" is none.
        """
        options = SentenceOptions(normalize, prompt)
        dim = SentenceVectors(self._runner, self._stored, options).dim
        rows = [
            result.vectors
            for result in _collect(embed_chunks(self, texts, options), texts, progress)
        ]
        matrix = np.concatenate([np.empty((0, dim), np.float32), *rows])
        return matrix[0] if is_lone(texts) else matrix

    def embed_spans(
        self,
        texts: Texts,
        spans: Target | Iterable[Target],
        *,
        layers: Layers | None = None,
        layer: int | None = None,
        combine: Combine | None = None,
        pooling: Pooling | None = None,
        mask: bool = False,
        pairs: Texts | None = None,
        progress: bool = False,
    ) -> np.ndarray:
        """An array of shape (texts, dim): for each text, the vector of one word or phrase in it.

        A lone string gives a lone vector, and a list of layers (layers, texts, dim). A text that
        is given several times, with different spans, is read once.

        spans: for each text, a word or phrase to find, a word's number, a slice of words, or
            `(start, end)` in characters. One string, number or slice goes with every text.
        mask: put one mask piece in the span's place, so that the vector is of its context alone.

        The other arguments are those of `embed`.
        """
        options = embed_options(layers, layer, combine, pooling)
        job = SpanVectors(self._runner, self.config.traits(), options)
        distinct = job.find(texts, pairs, spans, mask)
        chunks = run_job(job, distinct, self.dim, self._mesh)
        vectors = job.gather(_collect(chunks, distinct, progress), self.dim)
        return vectors[..., 0, :] if is_lone(texts) else vectors

    def inputs(
        self, texts: Texts, pairs: Texts | None = None, *, length: int | None = None
    ) -> Inputs:
        """A padded batch for your own code. A lone string gives a batch of one.

            model.module.apply({"params": model.params}, **batch.arrays)

        length: of each row, markers included. A longer text is cut, with a warning. By default
            it is that of the longest text.
        """
        return make_inputs(self._stored, list(requests_of(texts, pairs)), length)

    def input_vectors(self, batch: Inputs) -> jax.Array:
        """Each piece's own vector, before any position or context: (texts, length, width).

        Give them to the module as `input_vectors`, beside `batch.arrays`, to take gradients
        with respect to the input.
        """
        tokens = jnp.asarray(tokens_of(batch))
        return architecture_of(self.config).input_vectors(self.module, self.params, tokens)

    @overload
    def attention(self, text: str | Words, pair: Input | None = None) -> AttentionMap: ...  # type: ignore[overload-overlap]
    @overload
    def attention(self, text: Texts, pair: Texts | None = None) -> list[AttentionMap]: ...
    def attention(
        self, text: Texts, pair: Texts | None = None
    ) -> AttentionMap | list[AttentionMap]:
        """A text's `pieces`, and their `weights` as (layers, heads, pieces, pieces).

        A list of texts gives a list of these.
        """
        requests = list(requests_of(text, pair))
        maps = attention_maps(self._stored, self.module, self.params, requests)
        return maps[0] if is_lone(text) else maps

    def _vectors(self, options: Options) -> WordVectors | SentenceVectors:
        """Checks the options against the model."""
        if isinstance(options, SentenceOptions):
            return SentenceVectors(self._runner, self._stored, options)
        if isinstance(options, SentenceUnit) and self._stored.sentence_modules():
            return SentenceRows(self._runner, self._stored, SentenceOptions())
        return WordVectors(self._runner, self.config.traits(), options)


ModelSource = str | os.PathLike[str] | Model


def as_model(model: ModelSource) -> Model:
    return model if isinstance(model, Model) else load(model)


def embed_chunks(
    model: Model,
    texts: Texts,
    options: Options,
    notes: Counter[str] | None = None,
    pairs: Texts | None = None,
) -> Iterator[list[Embedding]]:
    """As `run_job`, for the vectors that the options ask for."""
    job, requests = model._vectors(options), requests_of(texts, pairs)
    return run_job(job, requests, model.dim, model._mesh, notes)


def _collect(
    chunks: Iterable[list[Embedding]], texts: object, progress: bool
) -> Iterator[Embedding]:
    with Progress("Embedding", count_of(texts), show=progress) as bar:
        for chunk in chunks:
            yield from chunk
            bar.advance(len(chunk))
