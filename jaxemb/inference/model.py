"""`load`, and the one class that it returns for every model."""

import dataclasses
import html
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from typing import Literal, TypedDict, Unpack, get_args, overload

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxemb.checkpoint.sources import ModelFormat, read_model, write_model
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.cluster import sharding
from jaxemb.errors import InputError, check_choice, warn
from jaxemb.formats.results import Table
from jaxemb.formats.vectors import Embedding, Embeddings
from jaxemb.inference.attention_maps import AttentionMap, attention_maps
from jaxemb.inference.chunks import run_job
from jaxemb.inference.inputs import Inputs, make_inputs, tokens_of
from jaxemb.inference.options import (
    Attention,
    Combine,
    EmbedOptions,
    Input,
    Layers,
    Options,
    Pooling,
    SentenceOptions,
    Unit,
)
from jaxemb.inference.requests import Texts, requests_of
from jaxemb.inference.runners import RUNNERS, Runner
from jaxemb.inference.sentence_vectors import SentenceVectors, differs_from_pooling
from jaxemb.inference.span_vectors import SpanVectors, Target
from jaxemb.inference.word_table import export_word_table
from jaxemb.inference.word_vectors import WordVectors
from jaxemb.models.base import ModelConfig, Params
from jaxemb.models.registry import architecture_of, build_module, count_params
from jaxemb.progress import Progress
from jaxemb.text.words import Text


class _EmbedKeywords(TypedDict, total=False):
    layers: Layers
    combine: Combine | None
    pooling: Pooling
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
        self._stored, self._dtype, self._warm_up = stored, dtype, Text.of(warm_up).words
        self._params: Params | None = None
        self._has_warned_of_modules = False
        self._mesh = sharding.make_mesh(jax.local_devices())
        fused_on = self._mesh if attention == "fused" else None
        self._inference_module = build_module(stored.config, dtype, fused_on=fused_on)
        self._runner = self._new_runner()

    def _new_runner(self) -> Runner:
        kind = RUNNERS[architecture_of(self.config).runner]
        return kind(self._inference_module, self._stored, self._mesh, self._warm_up)

    @property
    def config(self) -> ModelConfig:
        return self._stored.config

    @property
    def dim(self) -> int:
        """The size of a vector from one layer."""
        return self.config.traits().dim

    @property
    def num_layers(self) -> int:
        """How many layers `layers="all"` gives, the input layer among them."""
        return self.config.traits().depth + 1

    @property
    def module(self) -> nn.Module:
        """The Linen module, for `module.apply({"params": model.params}, ...)`."""
        return build_module(self.config, self._dtype)

    @property
    def params(self) -> Params:
        """The module's parameters. Assign new ones to embed with them, or to save them."""
        if self._params is None:
            # Under the user's jit, device_put would give a tracer, which must not be kept.
            with jax.ensure_compile_time_eval():
                self._params = jax.device_put(self._stored.params["model"])
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, self._stored.params["model"]):
            raise InputError("New parameters must have the names and shapes of model.params.")
        on_host = jax.tree.map(lambda leaf: np.array(leaf, np.float32), params)
        self._stored = dataclasses.replace(
            self._stored, params={**self._stored.params, "model": on_host}
        )
        self._params = None
        self._runner = self._new_runner()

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
    def embed(self, texts: str, **options: Unpack[_EmbedKeywords]) -> Embedding: ...  # type: ignore[overload-overlap]
    @overload
    def embed(self, texts: Iterable[Input], **options: Unpack[_EmbedKeywords]) -> Embeddings: ...
    def embed(
        self,
        texts: Texts,
        *,
        layers: Layers = -1,
        combine: Combine | None = None,
        pooling: Pooling = "mean",
        unit: Unit = "word",
        pairs: Texts | None = None,
        progress: bool = False,
    ) -> Embedding | Embeddings:
        """One result for each text, which is a string or a list of words.

        A lone string gives a lone result. A DataFrame or other table gives its column of texts.

        layers: a number gives vectors of shape (rows, dim); a list or "all" gives
            (layers, rows, dim). Layer 0 is the input layer.
        combine: folds several layers into (rows, dim).
        pooling: how the vectors of pieces become one for a word or a sentence.
        unit: what a row is.
        pairs: a second text for each, which the model reads with it. The result's words and spans
            are those of the two joined by a space.
        """
        chunks = embed_chunks(
            self, texts, EmbedOptions(layers, combine, pooling, unit), pairs=pairs
        )
        results = Embeddings(_collect(chunks, texts, progress))
        return results[0] if isinstance(texts, str) else results

    def stream(
        self,
        texts: Texts,
        *,
        layers: Layers = -1,
        combine: Combine | None = None,
        pooling: Pooling = "mean",
        unit: Unit = "word",
        pairs: Texts | None = None,
    ) -> Iterator[Embedding]:
        """As `embed`, but yields the results in order, in memory that does not grow."""
        chunks = embed_chunks(
            self, texts, EmbedOptions(layers, combine, pooling, unit), pairs=pairs
        )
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
        return matrix[0] if isinstance(texts, str) else matrix

    def embed_spans(
        self,
        texts: Texts,
        spans: Target | Iterable[Target],
        *,
        layers: Layers = -1,
        combine: Combine | None = None,
        pooling: Pooling = "mean",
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
        options = EmbedOptions(layers, combine, pooling)
        job = SpanVectors(self._runner, self.config.traits(), options)
        distinct = job.find(texts, pairs, spans, mask)
        chunks = run_job(job, distinct, self.dim, self._mesh)
        vectors = job.gather(_collect(chunks, distinct, progress), self.dim)
        return vectors[..., 0, :] if isinstance(texts, str) else vectors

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
    def attention(self, text: str, pair: Input | None = None) -> AttentionMap: ...  # type: ignore[overload-overlap]
    @overload
    def attention(self, text: Iterable[Input], pair: Texts | None = None) -> list[AttentionMap]: ...
    def attention(
        self, text: Texts, pair: Texts | None = None
    ) -> AttentionMap | list[AttentionMap]:
        """A text's `pieces`, and their `weights` as (layers, heads, pieces, pieces).

        A list of texts gives a list of these.
        """
        requests = list(requests_of(text, pair))
        maps = attention_maps(self._stored, self.module, self.params, requests)
        return maps[0] if isinstance(text, str) else maps

    def _vectors(self, options: Options) -> WordVectors | SentenceVectors:
        """Checks the options against the model."""
        if isinstance(options, SentenceOptions):
            return SentenceVectors(self._runner, self._stored, options)
        return WordVectors(self._runner, self.config.traits(), options)

    def _warn_of_modules(self, options: Options) -> None:
        if not isinstance(options, EmbedOptions) or options.unit != "sentence":
            return
        if not self._has_warned_of_modules and differs_from_pooling(self._stored, options.pooling):
            self._has_warned_of_modules = True
            warn(
                "The unit 'sentence' only pools the pieces. This is a sentence-transformers model,"
                " and its own vectors are different. For those, use embed_sentences or --sentences."
            )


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
    if notes is None:
        model._warn_of_modules(options)
    return run_job(job, requests, model.dim, model._mesh, notes)


def _collect(
    chunks: Iterable[list[Embedding]], texts: object, progress: bool
) -> Iterator[Embedding]:
    total = len(texts) if isinstance(texts, Sized) and not isinstance(texts, str) else None
    with Progress("Embedding", total, show=progress) as bar:
        for chunk in chunks:
            yield from chunk
            bar.advance(len(chunk))
