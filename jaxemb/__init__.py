"""Contextual word embeddings in JAX and Flax.

    model = jaxemb.load("google-bert/bert-base-uncased")
    model.embed("We sat on the bank.").vectors

The names here are the whole public interface. Each is imported when first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxemb.analysis.evaluation.evaluate import evaluate as evaluate
    from jaxemb.analysis.evaluation.probes import probe as probe
    from jaxemb.analysis.language_models.fill_mask import fill_mask as fill_mask
    from jaxemb.analysis.language_models.scoring import score as score
    from jaxemb.analysis.language_models.scoring import surprisal as surprisal
    from jaxemb.analysis.language_models.translate import translate as translate
    from jaxemb.analysis.senses.clustering import senses as senses
    from jaxemb.analysis.senses.neighbors import neighbors as neighbors
    from jaxemb.analysis.static.distill import distill as distill
    from jaxemb.analysis.static.morphemes import morphemes as morphemes
    from jaxemb.analysis.static.nearest_words import static_neighbors as static_neighbors
    from jaxemb.errors import JaxembError as JaxembError
    from jaxemb.errors import JaxembWarning as JaxembWarning
    from jaxemb.formats.embeddings import Embedding as Embedding
    from jaxemb.formats.inputs import read_texts as read_texts
    from jaxemb.formats.texts import Words as Words
    from jaxemb.formats.writers.vector_files import read_embeddings as read_embeddings
    from jaxemb.inference.model import Model as Model
    from jaxemb.inference.model import load as load
    from jaxemb.jobs.tokenizer_jobs import tokenize as tokenize
    from jaxemb.jobs.tokenizer_jobs import train_vocabulary as train_vocabulary
    from jaxemb.layers.scalar_mix import ScalarMix as ScalarMix
    from jaxemb.models.elmo import Elmo as Elmo
    from jaxemb.models.elmo import ElmoConfig as ElmoConfig
    from jaxemb.models.encoder import Encoder as Encoder
    from jaxemb.models.encoder_config import EncoderConfig as EncoderConfig
    from jaxemb.models.xlnet import XLNetMemory as XLNetMemory
    from jaxemb.pretraining.pretrain import pretrain as pretrain
    from jaxemb.tasks.finetune import finetune as finetune
    from jaxemb.tasks.predict import predict as predict
    from jaxemb.text.characters import batch_to_ids as batch_to_ids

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
    "Words": "formats.texts",
    "XLNetMemory": "models.xlnet",
    "batch_to_ids": "text.characters",
    "distill": "analysis.static.distill",
    "evaluate": "analysis.evaluation.evaluate",
    "fill_mask": "analysis.language_models.fill_mask",
    "finetune": "tasks.finetune",
    "load": "inference.model",
    "morphemes": "analysis.static.morphemes",
    "neighbors": "analysis.senses.neighbors",
    "predict": "tasks.predict",
    "pretrain": "pretraining.pretrain",
    "probe": "analysis.evaluation.probes",
    "read_embeddings": "formats.writers.vector_files",
    "read_texts": "formats.inputs",
    "score": "analysis.language_models.scoring",
    "senses": "analysis.senses.clustering",
    "static_neighbors": "analysis.static.nearest_words",
    "surprisal": "analysis.language_models.scoring",
    "tokenize": "jobs.tokenizer_jobs",
    "train_vocabulary": "jobs.tokenizer_jobs",
    "translate": "analysis.language_models.translate",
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
