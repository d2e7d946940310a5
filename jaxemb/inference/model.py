"""`load`, and the one class that it returns for every model."""

import dataclasses
import html
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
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
from jaxemb.formats.vectors import Embedding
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
from jaxemb.inference.packing import in_chunks
from jaxemb.inference.pipeline import run_chunks
from jaxemb.inference.runners import RUNNERS, Runner
from jaxemb.inference.sentence_vectors import SentenceVectors, differs_from_pooling
from jaxemb.inference.word_vectors import WordVectors
from jaxemb.models.base import ModelConfig, Params
from jaxemb.models.registry import architecture_of, build_module, count_params
from jaxemb.progress import Progress
from jaxemb.text.words import Text

_CHUNK_BYTES = 1 << 30  # of vectors, in the worst case of a piece for every character


class _EmbedKeywords(TypedDict, total=False):
    layers: Layers
    combine: Combine | None
    pooling: Pooling
    unit: Unit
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
    ELMo reads the sentence `warm_up` before each text, in place of starting from a zero state.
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

    def save(self, path: str | os.PathLike[str], format: ModelFormat = "jaxemb") -> None:
        """Write a new folder that `load` opens, or one for transformers or AllenNLP."""
        check_choice("format", format, get_args(ModelFormat))
        write_model(self._stored, path, format)

    @overload
    def embed(self, texts: str, **options: Unpack[_EmbedKeywords]) -> Embedding: ...  # type: ignore[overload-overlap]
    @overload
    def embed(
        self, texts: Iterable[Input], **options: Unpack[_EmbedKeywords]
    ) -> list[Embedding]: ...
    def embed(
        self,
        texts: str | Iterable[Input],
        *,
        layers: Layers = -1,
        combine: Combine | None = None,
        pooling: Pooling = "mean",
        unit: Unit = "word",
        progress: bool = False,
    ) -> Embedding | list[Embedding]:
        """One result for each text, which is a string or a list of words.

        A lone string gives a lone result.

        layers: a number gives vectors of shape (rows, dim); a list or "all" gives
            (layers, rows, dim). Layer 0 is the input layer.
        combine: folds several layers into (rows, dim).
        pooling: how the vectors of pieces become one for a word or a sentence.
        unit: what a row is.
        """
        results = self._collect(texts, EmbedOptions(layers, combine, pooling, unit), progress)
        return results[0] if isinstance(texts, str) else results

    def stream(
        self,
        texts: str | Iterable[Input],
        *,
        layers: Layers = -1,
        combine: Combine | None = None,
        pooling: Pooling = "mean",
        unit: Unit = "word",
    ) -> Iterator[Embedding]:
        """As `embed`, but yields the results in order, in memory that does not grow."""
        chunks = embed_chunks(self, texts, EmbedOptions(layers, combine, pooling, unit))
        return (result for chunk in chunks for result in chunk)

    def embed_sentences(
        self,
        texts: str | Iterable[Input],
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
        rows = [result.vectors for result in self._collect(texts, options, progress)]
        matrix = np.concatenate([np.empty((0, dim), np.float32), *rows])
        return matrix[0] if isinstance(texts, str) else matrix

    def _collect(
        self, texts: str | Iterable[Input], options: Options, progress: bool
    ) -> list[Embedding]:
        total = len(texts) if isinstance(texts, Sequence) and not isinstance(texts, str) else None
        results = []
        with Progress("Embedding", total, show=progress) as bar:
            for chunk in embed_chunks(self, texts, options):
                results += chunk
                bar.advance(len(chunk))
        return results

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
    inputs: str | Iterable[Input],
    options: Options,
    notes: Counter[str] | None = None,
) -> Iterator[list[Embedding]]:
    """Results a chunk at a time. Where a chunk ends depends only on where it began.

    What the user should be warned of is counted in `notes`, if given, and else reported.
    """
    vectors, mesh = model._vectors(options), model._mesh
    if isinstance(inputs, bytes | dict) or not hasattr(inputs, "__iter__"):
        raise InputError(f"Expected a string or a list of texts, not {inputs!r:.80}.")
    if notes is None:
        model._warn_of_modules(options)
    counted = Counter[str]() if notes is None else notes
    characters = (1 << 16 if sharding.platform(mesh) == "cpu" else 1 << 19) * mesh.size
    characters = min(characters, _CHUNK_BYTES // (4 * len(vectors.layers) * model.dim))
    return run_chunks(
        _numbered_chunks([inputs] if isinstance(inputs, str) else inputs, characters),
        lambda chunk: vectors.prepare(*chunk, counted),
        vectors.layers,
        mesh,
        before_last=lambda: vectors.report(counted) if notes is None else None,
    )


def _numbered_chunks(
    inputs: Iterable[Input], characters: int
) -> Iterator[tuple[Sequence[Input], int]]:
    """Each chunk of checked texts, and the number of its first."""
    texts = (text if isinstance(text, str) else Text.of(text).words for text in inputs)
    first = 0
    for chunk in in_chunks(texts, _spelled_out, characters):
        yield chunk, first
        first += len(chunk)


def _spelled_out(text: Input) -> str:
    return text if isinstance(text, str) else " ".join(["", *text])
