"""Preparing many examples takes little memory, and gives the items that each would have alone."""

import tracemalloc

import numpy as np
import pytest

from jaxemb.batching.special_tokens import Segment
from jaxemb.checkpoint.stored import TaskModel
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.devices import sharding
from jaxemb.tasks import backbones
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.items import Item, ItemList
from jaxemb.tasks.task_network import TaskNetwork
from jaxemb.training.job_config import LoopConfig

pytestmark = pytest.mark.filterwarnings("ignore:.*not in the model's vocabulary")

WORDS = ("the", "river", "was", "cold", "and", "the", "mill", "was", "warm")


@pytest.fixture
def network(models, request, monkeypatch):
    monkeypatch.setattr(backbones, "_CHUNK_CHARACTERS", 2000)
    spec = TaskSpec(kind="classification", length=128, labels=("no", "yes"))
    return TaskNetwork(
        TaskModel(spec, {}, models(request.param).stored), sharding.make_mesh(), LoopConfig()
    )


def texts(count):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, 12)) for _ in range(count)]


@pytest.mark.parametrize("network", ["bert", "word2vec"], indirect=True)
def test_a_row_costs_little_more_than_its_tokens(network):
    examples = [Example("", text, label="yes") for text in texts(1500)]
    network.prepare(examples[:1], with_targets=True, keep=False)
    tracemalloc.start()
    try:
        prepared = network.prepare(examples, with_targets=True, keep=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    needed = 12 * sum(item.size() for item in prepared.items)  # Three int32 for each token.
    assert peak < 4 * needed


@pytest.mark.parametrize("network", ["bert"], indirect=True)
def test_passages_that_recur_in_later_chunks_keep_their_tokens(network):
    pairs = np.random.default_rng(0).choice(texts(100), (150, 2)).tolist()
    pairs.append([pairs[0][0]] * 2)
    examples = [Example("", first, (second,), "no") for first, second in pairs]
    together = network.prepare(examples, with_targets=True, keep=False)
    for example, item in zip(examples, together.items, strict=True):
        alone = network.prepare([example], with_targets=True, keep=False)
        np.testing.assert_equal([item], list(alone.items))


def test_an_item_list_gives_back_what_it_was_given():
    random, items, stored = np.random.default_rng(0), [], ItemList()
    for size in (0, 3, 1, 0, 5):
        segments = [
            Segment(random.integers(0, 99, length), random.integers(0, 3, length), range(length))
            for length in range(2, size + 3)
        ]
        targets = random.random((size, 2), np.float32)
        items.append(Item(segments, np.arange(size), targets, f"note {size}", np.ones(size, int)))
        stored.append(items[-1])
    np.testing.assert_equal(list(stored), items)
    assert stored[-1].targets.dtype == np.float32
