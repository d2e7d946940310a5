"""The tasks' scores, against published results, brute force and other libraries."""

import gzip
import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.formats.reading import RecordOptions
from jaxemb.models.heads.crf import CRF, best_path
from jaxemb.tasks.data.answer_reader import Answer
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.kinds import Multilabel, QuestionAnswering
from jaxemb.tasks.metrics.scores import answer_scores, classification_scores, regression_scores
from jaxemb.tasks.metrics.tag_schemes import to_iob2, to_spans
from tests.tasks.test_items import TEMPLATE


@pytest.mark.parametrize(
    ("system", "exact_match", "f1"),
    [
        ("v1.1_bert_ensemble", 86.206, 92.196),
        ("v1.1_logistic_regression", 40.142, 50.982),
        ("v2.0_bert_single", 78.742, 81.775),
        ("v2.0_bidaf_selfattn_elmo", 65.704, 67.876),
    ],
)
def test_squad_leaderboard_scores(test_data, system, exact_match, f1):
    folder, spec = test_data / "data/squad", TaskSpec(kind="question_answering", length=8)
    (source,) = folder.glob(f"dev-{system[:4]}*")
    examples = list(QuestionAnswering.Reader(spec, RecordOptions(), True).read([str(source)]))
    said = json.loads(gzip.decompress((folder / f"predictions/{system}.json.gz").read_bytes()))
    scores = answer_scores(
        [said.get(example.id, "unanswered") for example in examples],
        [[answer.text for answer in example.label] for example in examples],
        [example.others[0] for example in examples],
    )
    assert (round(100 * scores["exact_match"], 3), round(100 * scores["f1"], 3)) == (
        exact_match,
        f1,
    )


@pytest.mark.parametrize(
    ("said", "reference", "context", "exact_match", "f1"),
    [
        ("桥位于小", "座桥位于小", "这座桥位于小镇上。", 0, 8 / 9),
        ("《红楼梦》", "红楼梦", "他写了《红楼梦》。", 1, 1),
        ("1990年", "1990", "桥建于1990年。", 0, 2 / 3),
        ("東京です", "東京", "首都は東京です。", 0, 2 / 3),
        ("大元", "大元通制", "The code was called 大元通制 at the time.", 0, 0),  # as SQuAD counts
    ],
)
def test_answers_without_spaces_count_characters(said, reference, context, exact_match, f1):
    kind = QuestionAnswering(TaskSpec(kind="question_answering", length=8), TEMPLATE)
    gold = kind.gold(Example("", "what", (context,), (Answer(reference, 0),)))
    scores = kind.score([{"answer": said}], [gold]).overall
    assert scores == pytest.approx({"exact_match": exact_match, "f1": f1})


def test_the_crf_matches_brute_force():
    random = np.random.default_rng(0)
    chains = np.array([[0, 1, 1, 0, 1, 2, 3, 3, 0], [1, 1, 1, 1, 0, 0, 0, 0, 2], [0] * 9])
    scores, transitions = random.normal(size=(3, 9, 3)), random.normal(size=(4, 4))
    tags, expected = random.integers(3, size=chains.shape), np.zeros(3)
    for row, chain in {(r, c) for (r, _), c in np.ndenumerate(chains) if c}:
        own = chains[row] == chain
        totals = {
            path: scores[row, own][range(len(path)), path].sum()
            + transitions[(3, *path), (*path, 3)].sum()
            for path in itertools.product(range(3), repeat=own.sum())
        }
        right = totals[tuple(tags[row, own])]
        expected[row] += scipy.special.logsumexp(list(totals.values())) - right
        assert tuple(best_path(scores[row, own], transitions)) == max(totals, key=totals.get)
    found = CRF().apply({"params": {"transitions": jnp.array(transitions)}}, scores, tags, chains)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "tags",
    [
        "I-PER I-PER B-PER O I-LOC I-ORG",
        "B-PER I-PER B-PER O B-LOC B-ORG",
        "B-PER E-PER S-PER O S-LOC S-ORG",
        "B-PER L-PER U-PER O U-LOC U-ORG",
    ],
)
def test_every_scheme_gives_the_same_spans(tags):
    assert to_spans(tags.split()) == [("PER", 0, 2), ("PER", 2, 3), ("LOC", 4, 5), ("ORG", 5, 6)]
    assert " ".join(to_iob2(tags.split())) == "B-PER I-PER B-PER O B-LOC B-ORG"


def test_scores_match_scipy_and_scikit_learn(need):
    metrics, random = need("sklearn.metrics"), np.random.default_rng(0)
    gold = random.integers(4, size=200)
    said = np.where(random.random(200) < 0.5, gold, random.integers(4, size=200))
    scores = classification_scores(list(map(str, said)), list(map(str, gold))).overall
    assert scores["matthews"] == pytest.approx(metrics.matthews_corrcoef(gold, said))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(gold, said, average="macro"))
    scores = regression_scores(said, gold)
    assert scores["pearson"] == pytest.approx(scipy.stats.pearsonr(said, gold)[0])
    assert scores["spearman"] == pytest.approx(scipy.stats.spearmanr(said, gold)[0])


def test_a_correlation_with_a_constant_is_zero():
    assert regression_scores([1, 1], [0, 2]) == {
        "pearson": 0,
        "spearman": 0,
        "mean_squared_error": 1,
    }


def test_multilabel_scores_match_scikit_learn(need):
    metrics, random, names = need("sklearn.metrics"), np.random.default_rng(0), np.array([*"abcd"])
    gold = random.random((100, 4)) < [0.1, 0.5, 0.3, 0]
    logits = 2 * gold + random.normal(size=gold.shape) - [1, 1, 1, 9]
    kind = Multilabel(
        TaskSpec(kind="multilabel", labels=names.tolist(), length=8, threshold=0.6), TEMPLATE
    )
    found = [kind.decode(Example("", ""), [(None, row[None])], {}) for row in logits]
    scores = kind.score(found, [set(names[row]) for row in gold]).overall
    said = scipy.special.expit(logits) >= 0.6
    assert scores["accuracy"] == metrics.accuracy_score(gold, said)
    for name, average in (("f1", "micro"), ("macro_f1", "macro")):
        expected = metrics.f1_score(gold, said, average=average, zero_division=0)
        assert scores[name] == pytest.approx(expected)
