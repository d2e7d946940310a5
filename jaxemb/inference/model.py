"""`load`, and the one class that it returns for every model."""

import dataclasses
import functools
import html
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, get_args, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxemb.checkpoint.sources import ModelFormat, read_model, write_model
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.cluster import sharding
from jaxemb.errors import ConfigError, InputError, check_choice
from jaxemb.formats.results import Table
from jaxemb.formats.vectors import Embedding
from jaxemb.inference.elmo_runner import ElmoRunner
from jaxemb.inference.options import Attention, Combine, EmbedOptions, Layers, Pooling, Unit
from jaxemb.inference.packed_runner import PackedRunner
from jaxemb.inference.packing import in_chunks
from jaxemb.inference.pooling import to_embedding
from jaxemb.layers.attention import fused_kernel
from jaxemb.models.base import Params
from jaxemb.models.elmo import Elmo, ElmoConfig
from jaxemb.models.encoder import Encoder, EncoderConfig
from jaxemb.models.parameters import build_module, count_params
from jaxemb.progress import Progress
from jaxemb.text.subwords import Tokenizer
from jaxemb.text.words import Text

Input = str | Sequence[str]
_CHUNK_BYTES = 1 << 30  # of vectors, in the worst case of a piece for every character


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
        if self._warm_up and not isinstance(stored.config, ElmoConfig):
            raise ConfigError("A warm-up is for ELMo. This model keeps no state to warm.")
        self._params: Params | None = None
        self._mesh = sharding.make_mesh(jax.local_devices())
        self._kernel = None
        if attention == "fused":
            config = stored.config
            if isinstance(config, ElmoConfig):
                raise ConfigError("Fused attention does not apply to ELMo, which has no attention.")
            depth = config.width // config.num_heads
            kernel = fused_kernel(sharding.platform(self._mesh), dtype, depth, config.causal)
            self._kernel = sharding.on_each_device(kernel, self._mesh)

    @property
    def config(self) -> EncoderConfig | ElmoConfig:
        return self._stored.config

    @property
    def dim(self) -> int:
        """The size of a vector from one layer."""
        return self.config.width * (2 if isinstance(self.config, ElmoConfig) else 1)

    @property
    def num_layers(self) -> int:
        """How many layers `layers="all"` gives, the input layer among them."""
        return self.config.num_layers + 1

    @property
    def module(self) -> Encoder | Elmo:
        """The Linen module, for `module.apply({"params": model.params}, ...)`."""
        return build_module(self.config, dtype=jnp.dtype(self._dtype))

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
        vars(self).pop("_runner", None)

    def __repr__(self) -> str:
        size = count_params(self._stored.params["model"])
        name = getattr(self.config, "family", self.config.kind)
        task = f", for {self._stored.task.kind}" if self._stored.task else ""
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
    def embed(self, texts: str, **options: Any) -> Embedding: ...
    @overload
    def embed(self, texts: Iterable[Input], **options: Any) -> list[Embedding]: ...
    def embed(  # type: ignore[misc]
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
        total = len(texts) if isinstance(texts, Sequence) and not isinstance(texts, str) else None
        results = []
        with Progress("Embedding", total, show=progress) as bar:
            for chunk in embed_chunks(self, texts, EmbedOptions(layers, combine, pooling, unit)):
                results += chunk
                bar.advance(len(chunk))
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

    @functools.cached_property
    def _runner(self) -> PackedRunner | ElmoRunner:
        module, params, tokenizer = (
            self.module,
            self._stored.params["model"],
            self._stored.vocabulary,
        )
        if isinstance(module, Elmo):
            return ElmoRunner(module, params, self._mesh, self._warm_up)
        assert isinstance(tokenizer, Tokenizer)
        return PackedRunner(
            module.clone(attention_kernel=self._kernel), params, tokenizer, self._mesh
        )


ModelSource = str | os.PathLike[str] | Model


def as_model(model: ModelSource) -> Model:
    return model if isinstance(model, Model) else load(model)


def embed_chunks(
    model: Model,
    inputs: str | Iterable[Input],
    options: EmbedOptions,
    notes: Counter[str] | None = None,
) -> Iterator[list[Embedding]]:
    """Results a chunk at a time. Where a chunk ends depends only on where it began.

    What the user should be warned of is counted in `notes`, if given, and else reported.
    """
    layers = options.layer_numbers(model.num_layers)
    if isinstance(inputs, bytes | dict) or not hasattr(inputs, "__iter__"):
        raise InputError(f"Expected a string or a list of texts, not {inputs!r:.80}.")
    mesh = model._mesh
    characters = (1 << 16 if sharding.platform(mesh) == "cpu" else 1 << 19) * mesh.size
    characters = min(characters, _CHUNK_BYTES // (4 * len(layers) * model.dim))
    texts = map(Text.of, [inputs] if isinstance(inputs, str) else inputs)
    chunks = in_chunks(texts, lambda text: text.string, characters)
    return _pipeline(model._runner, chunks, layers, options, notes)


def _pipeline(
    runner: PackedRunner | ElmoRunner,
    chunks: Iterable[list[Text]],
    layers: list[int],
    options: EmbedOptions,
    kept_notes: Counter[str] | None,
) -> Iterator[list[Embedding]]:
    """The devices work on one chunk while the last is pooled and the next is tokenized."""
    notes: Counter[str] = Counter() if kept_notes is None else kept_notes

    def results(texts: list[Text], finish: Callable[[], list], first: int) -> list[Embedding]:
        pairs = enumerate(zip(texts, finish(), strict=True), first)
        return [to_embedding(text, encoded, options, line) for line, (text, encoded) in pairs]

    previous, count = None, 0
    for texts in chunks:
        current = texts, runner.start(texts, layers, notes), count
        if previous:
            yield results(*previous)
        previous, count = current, count + len(texts)
    if kept_notes is None:
        runner.report(notes)
    if previous:
        yield results(*previous)
