"""A frozen model's layers for every word of some texts, computed once."""

import math
import shutil
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.errors import InputError
from jaxemb.formats.texts import Words
from jaxemb.inference.embed import EmbedOptions
from jaxemb.inference.model import Model
from jaxemb.models.heads.bilstm import BiLSTMConfig
from jaxemb.progress import Progress
from jaxemb.storage.cache import cache_folder, hash_json, use_entry
from jaxemb.storage.writing import staged, writing
from jaxemb.text.words import Text

Layers = Float[np.ndarray, "words layers dim"]
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class FrozenFeatures:
    """Tables are float16, and begin with `blank` rows of zeros."""

    def __init__(self, stored: StoredModel, config: BiLSTMConfig, dtype: str, blank: int):
        self._model = Model(stored, dtype)
        self._pooling, self._blank = config.pooling, blank
        self._layers = EmbedOptions(config.layers).layer_numbers(self._model.num_layers)
        self._identity = [stored.fingerprint(), self._layers, config.pooling, dtype, blank]

    def of(self, texts: Iterable[Text], keep: bool) -> Layers:
        """With `keep`, the table is a file in the cache, which later runs find again."""
        inputs = [text.words if text.from_words else text.string for text in texts]
        rows = self._blank + sum(len(text.words) for text in texts)
        shape = rows, len(self._layers), self._model.dim
        if not keep:
            return self._fill(np.zeros(shape, np.float16), inputs, show=False)
        name = hash_json([self._identity, inputs])[:32]
        size = 2 * math.prod(shape)
        with writing(cache_folder("features")):
            path = use_entry("features", f"{name}.npy", size=size)
        if not path.exists():
            with staged(path) as temporary:
                # A full disk under a mapped file would end the process with a bus error.
                if size > shutil.disk_usage(path.parent).free:
                    raise InputError(
                        f"The frozen features need {size / 2**30:.1f} GiB in {path.parent}. Free"
                        " some space, set JAXEMB_CACHE, or mix fewer task.bilstm.layers."
                    )
                table = np.lib.format.open_memmap(temporary, "w+", np.float16, shape)
                self._fill(table, inputs, show=True)
                table.flush()
        return np.load(path, mmap_mode="r")

    def _fill(self, table: Layers, inputs: list[str | list[str]], show: bool) -> Layers:
        row = self._blank
        texts = (text if isinstance(text, str) else Words(text) for text in inputs)
        with Progress("Embedding", len(inputs), show=show) as progress:
            for result in self._model.stream(texts, layers=self._layers, pooling=self._pooling):
                vectors = result.vectors.swapaxes(0, 1)
                table[row : row + len(vectors)] = vectors.clip(-_FLOAT16_MAX, _FLOAT16_MAX)
                row += len(vectors)
                progress.advance()
        return table
