import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.batching.sampling import Rows
from jaxemb.checkpoint.model_files import read_model
from jaxemb.devices import sharding
from jaxemb.pretraining.corpus.token_shards import FLAG_BITS
from jaxemb.pretraining.corpus_trainer import CorpusTrainer
from jaxemb.pretraining.data.encoder_rows import packed_examples
from jaxemb.pretraining.run_config import RunConfig
from tests.tiny import SAMPLE, assert_trees_close, losses, prepared

TINY = {
    "model": {"num_layers": 2, "width": 32, "num_heads": 2, "mlp_width": 32, "vocab_size": 300},
    "vocabulary.size": 300,
    "objective.causal_start": 2,
    "data": {"train": SAMPLE, "length": 24},
    "optimizer": {"schedule": "constant", "warmup": 0},
    "train": {"steps": 4, "batch_size": 4, "accumulation": 1, "log_every": 1},
}


@pytest.fixture(scope="module")
def corpus(models, tmp_path_factory):
    return prepared([SAMPLE], models("bert").stored.vocabulary, tmp_path_factory.mktemp("corpus"))


def trainer_with(**settings):
    config = RunConfig.read("modernbert-mini", TINY | settings)
    return CorpusTrainer(config, 300, sharding.make_mesh())


@pytest.mark.parametrize("unit", ["piece", "word"])
def test_each_target_is_how_the_next_unit_of_its_document_begins(corpus, unit):
    trainer = trainer_with(**{"objective.mask_unit": unit})
    rows = Rows((0,), 0, 64, range(64), training=False)
    batch = trainer.objective_in(trainer.config.phases[0]).batch(corpus, rows, 24)
    ids, segments, _, is_text, begins_word = packed_examples(corpus, rows, 24)
    begins = is_text & (begins_word | (unit == "piece"))
    assert segments.max() > 1 and not segments[-1].any()
    for row, column in np.ndindex(ids.shape):
        later = ids[row, column + 1 :][
            (begins & (segments == segments[row, column]))[row, column + 1 :]
        ]
        assert batch["weights"][row, column] == bool(len(later))
        assert not len(later) or batch["targets"][row, column] == later[0]


def test_it_cannot_see_what_it_predicts(corpus):
    trainer = trainer_with()
    batch, _ = trainer.feed([corpus], {}).batch(0)
    batch["weights"][:, 10:] = 0
    objective = trainer.objective_for(batch)
    params = jax.jit(objective.init)(jax.random.key(0))

    @jax.jit
    def loss(ids):
        return objective(params, None, batch | {"piece_ids": ids}, None).losses["next_piece_loss"][
            0
        ]

    def changed_from(column):
        return np.where(np.arange(24) < column, batch["piece_ids"], 7)

    assert loss(changed_from(10)) == loss(batch["piece_ids"]) != loss(changed_from(9))


def test_masking_reads_on_where_it_stopped(corpus):
    with_start, without = (
        trainer_with(**{"objective.causal_start": steps}).feed([corpus], {}) for steps in (2, 0)
    )
    assert_trees_close(with_start.batch(3), without.batch(3), atol=0)


def test_a_pretrained_model_has_no_causal_start():
    assert len(RunConfig.read("modernbert-mini").phases) == 2
    assert len(RunConfig.read("modernbert-mini", {"init_from": "a/b"}).phases) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"causal_start": 4}, "leaves none"), ({"pairs": "next_sentence"}, "reads packed rows")],
)
def test_refusals(settings, message):
    with pytest.raises(jaxemb.JaxembError, match=message):
        trainer_with(objective=settings).init()


def test_the_bias_starts_as_the_pieces_frequencies(corpus):
    bias = jax.numpy.zeros(300)
    params = {"heads": {"masked_word": {"bias": bias}}}
    found = trainer_with().objective.with_corpus_statistics(params, [corpus])
    counts = 1 + np.bincount(corpus.tokens(np.arange(corpus.size)) >> FLAG_BITS, minlength=300)
    np.testing.assert_allclose(
        np.exp(found["heads"]["masked_word"]["bias"]), counts / counts.sum(), atol=2e-3
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mini")
    scored = {"data.eval": SAMPLE, "train.eval_every": 2}
    return folder, jaxemb.pretrain("modernbert-mini", folder, TINY | scored)


@pytest.mark.slow
def test_a_run_changes_its_objective_and_resumes_across_the_change(run, tmp_path):
    folder, rows = run
    steps_by_key = {
        "next_piece": [1, 2],
        "eval_next_piece": [2],
        "masked_word": [3, 4],
        "eval_masked_word": [4],
    }
    for key, steps in steps_by_key.items():
        assert [row["step"] for row in rows if f"{key}_loss" in row] == steps
    assert read_model(folder).params["heads"]["masked_word"]["bias"].max() < -2
    # Two of three steps are causal. The same share of four would be three.
    share = TINY | {"objective.causal_start": 0.7}
    jaxemb.pretrain("modernbert-mini", tmp_path, share | {"train.steps": 3})
    assert losses(jaxemb.pretrain("modernbert-mini", tmp_path, share)) == losses(rows)
    longer = jaxemb.pretrain("modernbert-mini", tmp_path, share | {"train.steps": 8})
    assert sum("next_piece_loss" in row for row in longer) == 2


@pytest.mark.slow
def test_transformers_gives_the_exports_vectors(run, torch, transformers, tmp_path):
    ours, text = jaxemb.load(run[0]), "The river runs past the mill and under the old stone bridge."
    ours.save(tmp_path / "exported", "huggingface")
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "exported")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")(
        text, return_tensors="pt"
    )
    expected = theirs.model(inputs["input_ids"]).last_hidden_state[0, 1:-1].detach()
    np.testing.assert_allclose(ours.embed(text, unit="piece").vectors, expected, atol=1e-4)
