"""A step of plain SGD at a rate of 1 shows the gradient, as the change in the parameters."""

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.formats.readers.pairs.sentence_pairs import Match
from jaxemb.layers.dropout import kept_by_dropout, microbatch_key
from jaxemb.storage.paths import locate
from jaxemb.tasks import finetune_config
from jaxemb.tasks.contrastive.vector_tasks import Contrastive, Mirror
from jaxemb.tasks.finetune_config import FinetuneConfig
from jaxemb.training.run_folder import read_run_config
from tests.tiny import assert_trees_close, losses, sample_sentences

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut to:jaxemb.JaxembWarning")

TEXTS = sample_sentences()
COLUMNS = {"anchor": TEXTS[:10], "positive": TEXTS[10:20], "negative": TEXTS[20:30]}
TRIPLETS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
ONE_STEP = {
    "optimizer": {"name": "sgd", "learning_rate": 1, "warmup": 0, "weight_decay": 0},
    "optimizer.clip_norm": None,
    "train.steps": 1,
}
PROMPTS = {"query": "the river: ", "document": "a bank: "}


def step(preset, start, folder, data, **settings):
    rows = jaxemb.finetune(
        preset, folder, ONE_STEP | {"init_from": start, "data.train": data} | settings
    )
    (loss,) = losses(rows)
    return loss, jaxemb.load(folder)


@pytest.fixture(scope="module")
def library(need, transformers):
    return need("sentence_transformers")


def assert_same_step(library, theirs, their_loss, loss, ours, tmp_path, relative=False):
    their_loss.backward()
    assert loss == pytest.approx(their_loss.item(), abs=1e-5)
    ours.save(tmp_path / "exported", "huggingface")
    stepped = dict(library.SentenceTransformer(str(tmp_path / "exported")).named_parameters())
    trained = {name: old for name, old in theirs.named_parameters() if old.grad is not None}
    assert max(old.grad.abs().max() for old in trained.values()) > 1e-3
    for name, old in trained.items():
        scale = max(old.grad.abs().max().item(), 1) if relative else 1
        change = (old - stepped[name]).detach()
        np.testing.assert_allclose(change, old.grad, rtol=0, atol=1e-5 * scale, err_msg=name)


def test_loss_and_gradients(library, exported_bert, tmp_path):
    theirs = library.SentenceTransformer(str(exported_bert), device="cpu").eval()
    loss, ours = step("contrastive", exported_bert, tmp_path / "run", TRIPLETS, task={"dropout": 0})
    features = list(map(theirs.preprocess, COLUMNS.values()))
    ranking = library.sentence_transformer.losses.MultipleNegativesRankingLoss(theirs)
    assert_same_step(library, theirs, ranking(features, None), loss, ours, tmp_path)


def test_loss_and_gradients_with_every_module(library, torch, exported_bert, tmp_path):
    modules, losses = library.sentence_transformer.modules, library.sentence_transformer.losses
    torch.manual_seed(0)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    steps = [
        modules.Transformer(str(exported_bert), max_seq_length=24),
        modules.Pooling(32, modes, include_prompt=False),
        modules.Dense(6 * 32, 24),
        modules.Normalize(),
    ]
    theirs = library.SentenceTransformer(modules=steps, device="cpu", prompts=PROMPTS).eval()
    theirs.save(str(tmp_path / "start"), create_model_card=False)
    settings = {"task": {"dropout": 0, "matryoshka": [8, 16]}, "train.accumulation": 2}
    loss, ours = step("contrastive", tmp_path / "start", tmp_path / "run", TRIPLETS, **settings)

    prompts = PROMPTS["query"], PROMPTS["document"], PROMPTS["document"]
    features = [theirs.preprocess(*each) for each in zip(COLUMNS.values(), prompts, strict=True)]
    ranking = losses.MultipleNegativesRankingLoss(theirs)
    their_loss = losses.MatryoshkaLoss(theirs, ranking, [24, 16, 8])(features, None)
    # Here some gradients are in the tens, where float32's sums are not good to 1e-5.
    assert_same_step(library, theirs, their_loss, loss, ours, tmp_path, relative=True)


def test_the_loss_for_senses(library, torch, exported_bert, models, tmp_path):
    spans = [(0, text.index(" ")) for text in TEXTS[:8]]
    labels = [1, 0, 0, 1]
    rows = [
        {"sentence1": TEXTS[i], "start1": 0, "end1": spans[i][1], "label": labels[i]}
        | {"sentence2": TEXTS[4 + i], "start2": 0, "end2": spans[4 + i][1]}
        for i in range(4)
    ]
    settings = {"task": {"dropout": 0, "margin": 1.5}}
    loss, _ = step("wic", exported_bert, tmp_path / "run", rows, **settings)
    vectors = torch.tensor(models("bert").embed_spans(TEXTS[:8], spans))
    theirs = library.sentence_transformer.losses.ContrastiveLoss(None, margin=1.5)
    expected = theirs.compute_loss_from_embeddings([vectors[:4], vectors[4:]], torch.tensor(labels))
    assert loss == pytest.approx(expected.item(), abs=1e-5)


@pytest.fixture(scope="module")
def undivided(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undivided")
    return step("contrastive", runs("bert"), folder, TRIPLETS, **{"task.dropout": 0.3})


@pytest.mark.parametrize(
    ("devices", "train"),
    [
        (4, {"accumulation": 2}),
        pytest.param(1, {"accumulation": 3}, marks=pytest.mark.slow),
        pytest.param(4, {}, marks=pytest.mark.slow),
        pytest.param(4, {"accumulation": 2, "sharding": "fsdp"}, marks=pytest.mark.slow),
    ],
)
def test_caching_and_sharding_change_nothing(
    undivided, runs, use_devices, tmp_path, devices, train
):
    use_devices(devices)
    settings = {"task.dropout": 0.3, "train": train}
    loss, model = step("contrastive", runs("bert"), tmp_path, TRIPLETS, **settings)
    assert loss == pytest.approx(undivided[0], abs=1e-5)
    assert_trees_close(model.params, undivided[1].params, atol=1e-5)


def test_a_microbatch_has_its_rows_of_the_whole_batchs_dropout():
    def mask(shape, key):
        return kept_by_dropout(shape, 0.5, jax.random.split(jax.random.fold_in(key, 7))[1])

    key = jax.random.key(0)
    whole = mask((6, 2, 5, 8), key)
    assert (mask((2, 2, 5, 8), microbatch_key(key, 1, 3)) == whole[1::3]).all()
    assert (whole[1::3] != whole[:2]).any()


def test_a_repeated_text_is_no_negative():
    task = Contrastive(FinetuneConfig.read("contrastive", {"data.train": TRIPLETS}))
    matches = [Match("a", "x"), Match("a", "y", ("z",)), Match("b", "x", ("a",))]
    # The columns are the anchors; then x, y and x; then nothing, z and a.
    assert task.targets(matches).labels.astype(int).tolist() == [
        [0, 0, 0, 0, 0, 0, 0, 1, 0],
        [0, 0, 0, 0, 0, 0, 0, 1, 0],
        [0, 0, 0, 0, 1, 0, 0, 1, 1],
    ]


def test_a_sentence_has_every_other_for_a_negative():
    task = Mirror(FinetuneConfig.read("mirror", {"data.train": [{"text": "a"}, {"text": "b"}]}))
    targets = task.targets(["a", "b", "a"])
    assert targets.second.tolist() == [3, 4, 5, 0, 1, 2]
    assert targets.labels[:2].astype(int).tolist() == [[0, 1, 0] * 2, [1, 0, 1] * 2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The learning rate moves")  # The schedule grows longer.
def test_a_plain_model_learns_faster_than_a_sentence_model_and_resumes_so(exported_bert, tmp_path):
    """Both rates are at their limit for so narrow a model, so the rule is given a wide one's."""

    def learning_rate(start, folder, steps):
        settings = {"init_from": start, "data.train": TRIPLETS, "train.steps": steps}
        jaxemb.finetune("contrastive", tmp_path / folder, settings)
        return read_run_config(locate(tmp_path / folder), FinetuneConfig).optimizer.learning_rate

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finetune_config, "_BASE_WIDTH", 32)
        assert learning_rate(exported_bert, "first", 1) == 9e-5
        assert learning_rate(exported_bert, "first", 2) == 9e-5
        assert learning_rate(tmp_path / "first", "second", 1) == 3e-5
