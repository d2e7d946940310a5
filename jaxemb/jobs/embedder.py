"""What `jaxemb embed` is asked to do with each text. JAX is imported only with the model."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import numpy as np

from jaxemb.errors import InputError
from jaxemb.formats.decoding import display_name
from jaxemb.formats.embeddings import Embedding
from jaxemb.formats.reading import ReadOptions, texts_in
from jaxemb.formats.texts import Words
from jaxemb.inference.embed import EmbedOptions, SentenceUnit
from jaxemb.inference.options import Attention
from jaxemb.inference.sentence_vectors import SentenceOptions, modules_of

if TYPE_CHECKING:
    from jaxemb.checkpoint.stored import StoredModel
    from jaxemb.inference.model import Model

Dtype = Literal["float32", "float16", "bfloat16"]


@dataclasses.dataclass(frozen=True)
class Embedder:
    model: str
    reading: ReadOptions
    options: EmbedOptions | SentenceOptions
    dtype: Dtype = "float32"
    attention: Attention = "reference"
    warm_up: str = ""

    @property
    def sentences(self) -> bool:
        return isinstance(self.options, SentenceOptions)

    def texts(self, source: str) -> Iterator[str | Words]:
        texts = texts_in(source, self.reading)
        first = next(texts, None)
        if first is None:
            raise InputError(f"{display_name(source)} is empty.")
        return itertools.chain([first], texts)

    def all_texts(self, sources: list[str], expected: int | None) -> Iterator[str | Words]:
        """The texts of the sources, which must be as many as they were when they were counted."""
        count = 0
        for source in sources:
            for text in self.texts(source):
                count += 1
                if expected is None or count <= expected:
                    yield text
        if expected is not None and count != expected:
            others = " or another input" if len(sources) > 1 else ""
            raise InputError(
                f"{display_name(sources[0])}{others} changed during the job, from {expected:,}"
                f" texts to {count:,}. Start again once nothing writes to it."
            )

    def count(self, sources: list[str]) -> int:
        """Reads the files through, so that a bad line is found now and not hours in."""
        return sum(1 for source in sources for _ in self.texts(source))

    def load(self) -> "Model":
        from jaxemb.inference.model import check_options, load

        computes_in = "float32" if self.dtype == "float16" else self.dtype
        model = load(self.model, dtype=computes_in, attention=self.attention, warm_up=self.warm_up)
        check_options(model.runner, self.options)
        return model

    def to_store(self, result: Embedding, line: int) -> Embedding:
        with np.errstate(over="ignore"):
            vectors = result.vectors.astype("f4" if self.dtype == "float32" else "f2", copy=False)
        if not np.isfinite(vectors).all():
            hint = "Use --dtype float32" if self.dtype != "float32" else "Its weights are damaged"
            raise InputError(f"Text {line + 1}: the model's vectors are not finite. {hint}.")
        return dataclasses.replace(result, vectors=vectors, line=line)

    def fingerprint(self, model: "StoredModel") -> str:
        """Of all in the model that decides this job's vectors."""
        return model.fingerprint() + self._fingerprint_of_modules(model)

    def released_identity(self, model: "StoredModel") -> dict[str, object]:
        """The parts of `identity` that an earlier release wrote otherwise for the same job."""
        from jaxemb.checkpoint.migrations import sampled_fingerprint

        return {"model": sampled_fingerprint(model) + self._fingerprint_of_modules(model)}

    def _fingerprint_of_modules(self, model: "StoredModel") -> str:
        gives_own_vector = isinstance(self.options, SentenceUnit) and model.sentence_modules()
        return modules_of(model).fingerprint() if self.sentences or gives_own_vector else ""

    def identity(self, fingerprint: str) -> dict[str, object]:
        """What must be the same, besides the inputs, for a job to go on from another's results."""
        return {
            "model": fingerprint,
            "flags": [self.reading.model_dump(), vars(self.options), self.dtype, self.attention],
            "warm_up": self.warm_up,
        }
