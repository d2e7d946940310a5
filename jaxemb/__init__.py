"""Contextual word embeddings in JAX and Flax.

    model = jaxemb.load("google-bert/bert-base-uncased")
    model.embed("We sat on the bank.").vectors

The names here are the whole public interface. Each is imported when first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxemb.analysis.evaluation import evaluate as evaluate
    from jaxemb.analysis.masks import fill_mask as fill_mask
    from jaxemb.analysis.morphemes import morphemes as morphemes
    from jaxemb.analysis.nearest_words import static_neighbors as static_neighbors
    from jaxemb.analysis.neighbors import neighbors as neighbors
    from jaxemb.analysis.probes import probe as probe
    from jaxemb.analysis.scoring import score as score
    from jaxemb.analysis.scoring import surprisal as surprisal
    from jaxemb.analysis.senses import senses as senses
    from jaxemb.analysis.static import distill as distill
    from jaxemb.analysis.translation import translate as translate
    from jaxemb.errors import JaxembError as JaxembError
    from jaxemb.errors import JaxembWarning as JaxembWarning
    from jaxemb.formats.embeddings import Embedding as Embedding
    from jaxemb.formats.inputs import read_texts as read_texts
    from jaxemb.formats.values import Words as Words
    from jaxemb.formats.vectors import read_embeddings as read_embeddings
    from jaxemb.inference.model import Model as Model
    from jaxemb.inference.model import load as load
    from jaxemb.layers.scalar_mix import ScalarMix as ScalarMix
    from jaxemb.models.elmo import Elmo as Elmo
    from jaxemb.models.elmo import ElmoConfig as ElmoConfig
    from jaxemb.models.encoder import Encoder as Encoder
    from jaxemb.models.encoder_config import EncoderConfig as EncoderConfig
    from jaxemb.models.xlnet import XLNetMemory as XLNetMemory
    from jaxemb.pretraining.pretrain import pretrain as pretrain
    from jaxemb.tasks.finetune import finetune as finetune
    from jaxemb.tasks.jobs import predict as predict
    from jaxemb.text.characters import batch_to_ids as batch_to_ids
    from jaxemb.vocab import tokenize as tokenize
    from jaxemb.vocab import train_vocabulary as train_vocabulary

_HOMES = {
    "Elmo": "models.elmo",
    "ElmoConfig": "models.elmo",
    "Embedding": "formats.embeddings",
    "Encoder": "models.encoder",
    "EncoderConfig": "models.encoder_config",
    "JaxembError": "errors",
    "JaxembWarning": "errors",
    "Model": "inference.model",
    "ScalarMix": "layers.scalar_mix",
    "Words": "formats.values",
    "XLNetMemory": "models.xlnet",
    "batch_to_ids": "text.characters",
    "distill": "analysis.static",
    "evaluate": "analysis.evaluation",
    "fill_mask": "analysis.masks",
    "finetune": "tasks.finetune",
    "load": "inference.model",
    "morphemes": "analysis.morphemes",
    "neighbors": "analysis.neighbors",
    "predict": "tasks.jobs",
    "pretrain": "pretraining.pretrain",
    "probe": "analysis.probes",
    "read_embeddings": "formats.vectors",
    "read_texts": "formats.inputs",
    "score": "analysis.scoring",
    "senses": "analysis.senses",
    "static_neighbors": "analysis.nearest_words",
    "surprisal": "analysis.scoring",
    "tokenize": "vocab",
    "train_vocabulary": "vocab",
    "translate": "analysis.translation",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("jaxemb")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxemb' has no attribute '{name}'")
    return getattr(importlib.import_module(f"jaxemb.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
