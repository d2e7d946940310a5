"""`jaxemb prepare`: tokenizing a run's text ahead of time."""

import functools

from jaxemb.checkpoint.model_files import read_model
from jaxemb.errors import ConfigError
from jaxemb.pretraining import run_vocabulary
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.corpus.tokenizing import ToLearn, prepare_corpus
from jaxemb.pretraining.named_corpora import training_corpora
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.storage.paths import Name
from jaxemb.storage.resumable import ShardFolder
from jaxemb.training.job_config import ConfigSource, Overrides


def prepare(
    config: ConfigSource, output: Name, overrides: Overrides = None, scheduler: str | None = None
) -> Corpus:
    """Tokenize `data.train` into a folder that `data.train` or `data.eval` can then name."""
    settings = RunConfig.read(config, overrides)
    corpora = training_corpora(settings)
    if prepared := [corpus.prepared for corpus in corpora if corpus.prepared]:
        raise ConfigError(f"{prepared[0].folder} is prepared already.")
    if len(corpora) > 1:
        raise ConfigError("Corpora are mixed when training. Prepare each without data.weights.")
    ShardFolder(output).check_is_free()
    start = read_model(settings.init_from) if settings.init_from else None
    given = run_vocabulary.given_vocabulary(settings, corpora, start)
    text = corpora[0].text
    keys: dict = {
        "seed": True,
        "init_from": True,
        "vocabulary": True,
        "model": {"kind", "vocab_size"},
    }
    recipe = settings.model_dump(mode="json", include=keys)
    with text.workers(scheduler) as workers:
        text.check(workers)
        learn = functools.partial(run_vocabulary.learn_vocabulary, settings, start, text, workers)
        return prepare_corpus(text, given or ToLearn(recipe, learn), output, workers)
