"""What `embed_sentences` makes of a chunk of texts: one vector for each."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxemb.checkpoint.sentence_modules import Matrix, Normalize, SentenceModules, Unsupported
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.errors import InputError, ModelError, warn
from jaxemb.formats.embeddings import Embedding
from jaxemb.inference.device_pooling import Vectors
from jaxemb.inference.options import Input, SentenceOptions
from jaxemb.inference.pipeline import Work
from jaxemb.inference.pooling import Pooler
from jaxemb.inference.requests import Request
from jaxemb.inference.runners import Runner

_LOOKS_LIKE_A_NAME = re.compile(r"[\w-]+", re.ASCII)


def modules_of(model: StoredModel) -> SentenceModules:
    modules = model.sentence_modules()
    if isinstance(modules, Unsupported):
        raise ModelError(
            f"{modules.reason} So jaxemb cannot give this model's sentence vectors. It can still"
            " give word vectors, and pool those with the unit 'sentence' and a pooling."
        )
    return modules or SentenceModules(model.config.traits().max_length)


def _prompt(modules: SentenceModules, given: str | None) -> str:
    if given is None:
        return modules.prompts[modules.default_prompt] if modules.default_prompt else ""
    if given not in modules.prompts and _LOOKS_LIKE_A_NAME.fullmatch(given):
        raise InputError(
            f"This model has no prompt named '{given}' (it has"
            f" {', '.join(modules.prompts) or 'none'}). To put text before each input, give it in"
            f" full, with the space or punctuation that ends it, such as '{given}: '."
        )
    return modules.prompts.get(given, given)


def _lower(text: str) -> str:
    """Letter by letter, as tokenizers do it. Python alone would give a word a final sigma."""
    return text.replace("Σ", "σ").lower()


class SentenceVectors:
    def __init__(self, runner: Runner, model: StoredModel, options: SentenceOptions):
        self._runner, self._normalize = runner, options.normalize
        self._modules = modules = modules_of(model)
        self._prompt = _prompt(modules, options.prompt)
        self._steps = list(modules.steps)
        while options.normalize is not None and self._steps[-1:] == [Normalize()]:
            self._steps.pop()
        traits = model.config.traits()
        self.layers = [traits.depth]
        self.dim = self._after_pooling(np.zeros((0, len(modules.modes) * traits.dim))).shape[1]

    def prepare(self, requests: Sequence[Request], first_line: int, notes: Counter[str]) -> Work:
        if any(request.pair is not None for request in requests):
            raise InputError(
                "A sentence vector is of one text, not of a pair. Embed each text by itself, or"
                " pool the pair's pieces with unit='sentence' and pooling='mean'."
            )
        modules, prompt = self._modules, self._prompt
        texts = inputs = [request.text for request in requests]
        if modules.lowercase:
            prompt = _lower(prompt)
            texts = [_lower(t) if isinstance(t, str) else list(map(_lower, t)) for t in inputs]
        calls, prompt_size = self._runner.prepare_sentences(
            texts, prompt, modules.max_length, notes
        )
        skipped = 0 if modules.pools_prompt else np.minimum(prompt_size, calls.sizes)
        ranges = np.stack([calls.starts + skipped, calls.starts + calls.sizes], axis=1)

        def present(vectors: Vectors) -> list[Embedding]:
            rows = enumerate(zip(inputs, self._after_pooling(vectors[0]), strict=True), first_line)
            return [self._embedding(text, vector, line) for line, (text, vector) in rows]

        return Work(Pooler(calls, ranges, modules.modes), present)

    def _embedding(self, text: Input, vector: np.ndarray, line: int) -> Embedding:
        if isinstance(text, str):
            return Embedding([text], [(0, len(text))], vector[None], line)
        return Embedding([" ".join(text)], None, vector[None], line)

    def _after_pooling(self, matrix: Matrix) -> Matrix:
        for step in self._steps:
            matrix = step(matrix)
        matrix = matrix[:, : self._modules.truncate_dim]
        return Normalize()(matrix) if self._normalize else matrix

    def report(self, notes: Counter[str]) -> None:
        self._runner.report(notes)
        if notes["too long"]:
            warn(
                f"{notes['too long']:,} text(s) were cut to the {self._modules.max_length:,} pieces"
                " that this model reads for a sentence vector. To have all of a text count, split"
                " it, or pool its pieces with unit='sentence' and pooling='mean'."
            )


class SentenceRows(SentenceVectors):
    """The same vectors for the unit "sentence", where a blank text has no row, as in any unit."""

    def _embedding(self, text: Input, vector: np.ndarray, line: int) -> Embedding:
        if text and not (isinstance(text, str) and text.isspace()):
            return super()._embedding(text, vector, line)
        return Embedding([], [] if isinstance(text, str) else None, vector[None][:0], line)
