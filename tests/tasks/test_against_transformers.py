"""Each family's task heads: the same scores and loss as in transformers, each way."""

import numpy as np
import pytest

import jaxemb
from jaxemb.cluster import sharding
from jaxemb.tasks.examples import Example
from jaxemb.tasks.items import plan_batch
from jaxemb.tasks.network import Network
from jaxemb.tasks.predictor import as_task_model
from tests.checkpoint.test_families import RANDOM

FIRST, SECOND = "the miller went to the bank", "the clerk counted the money twice"
CHOICES = ("to ask for a loan", "and sat", "in spring")


@pytest.fixture
def published(models, torch, transformers, tmp_path):
    """A random model saved by transformers, then exported again by us and read back by them."""

    def make(family, task, **settings):
        pieces = models("bert")._stored.vocabulary.files()["vocab.txt"].split("\n")[:-1]
        if family == "roberta":  # which takes id 1 for padding
            pieces[:2] = pieces[1::-1]
        tokenizer = transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)})
        sizes = {**RANDOM[family][1], "vocab_size": len(tokenizer), "initializer_range": 0.3}
        config = transformers.AutoConfig.for_model(family, **sizes, **settings)
        torch.manual_seed(0)
        loader = getattr(transformers, f"AutoModelFor{task}")
        original = loader.from_config(config).eval()
        original.save_pretrained(tmp_path / "theirs")
        tokenizer.save_pretrained(tmp_path / "theirs")
        model = jaxemb.load(tmp_path / "theirs")
        model.save(tmp_path / "ours", "huggingface")
        exported, report = loader.from_pretrained(tmp_path / "ours", output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        assert jaxemb.load(tmp_path / "ours")._stored.task == model._stored.task

        def run(*texts, **more):
            inputs = tokenizer(*texts, padding=True, return_tensors="pt")
            if family == "distilbert":
                inputs.pop("token_type_ids")
            if task == "MultipleChoice":
                inputs = {name: tensor[None] for name, tensor in inputs.items()}
            more = {name: torch.tensor(value) for name, value in more.items()}
            with torch.no_grad():
                outputs = [network(**inputs, **more) for network in (original, exported)]
            torch.testing.assert_close(outputs[0][0], outputs[1][0])
            return outputs[0]

        return model, run

    return make


def our_loss(model, examples):
    network = Network(as_task_model(model._stored, ""), sharding.make_mesh())
    prepared = network.prepare(examples, with_targets=True, keep=False)
    items = [item for items in prepared.items for item in items]
    places, rows, length = plan_batch(items, 128, 1)
    batch = prepared.batch(items, places, range(rows), length)
    total, weight = network(model._stored.params, None, batch, None).losses["task_loss"]
    return float(total / weight)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "albert", "electra"])
def test_classification(published, family):
    model, run = published(family, "SequenceClassification", num_labels=3)
    found = jaxemb.predict([FIRST, (FIRST, SECOND)], model)
    expected = [run(*texts).logits.softmax(-1)[0] for texts in ([FIRST], [FIRST, SECOND])]
    np.testing.assert_allclose([list(p["scores"].values()) for p in found], expected, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "distilbert", "albert", "electra"])
def test_multiple_choice_loss(published, family):
    model, run = published(family, "MultipleChoice")
    texts = (FIRST, SECOND)
    expected = [run([text] * 3, list(CHOICES), labels=[n]).loss for n, text in enumerate(texts)]
    examples = [Example("", text, CHOICES, str(n)) for n, text in enumerate(texts)]
    assert our_loss(model, examples) == pytest.approx(np.mean(expected), abs=1e-5)


def test_regression_loss(published):
    model, run = published("bert", "SequenceClassification", num_labels=1)
    expected = run([FIRST, SECOND], labels=[0.5, 3.0]).loss.item()
    examples = [Example("", FIRST, label="0,5"), Example("", SECOND, label="3")]
    assert our_loss(model, examples) == pytest.approx(expected, rel=1e-5)


def test_tagging_reads_first_pieces(published):
    model, run = published("bert", "TokenClassification", num_labels=4)
    pieces = [pieces.ids for pieces in model._stored.vocabulary.tokenize(FIRST.split())]
    firsts = 1 + np.cumsum([0, *map(len, pieces[:-1])])
    expected = run(FIRST).logits.softmax(-1)[0, firsts].max(-1).values
    np.testing.assert_allclose(jaxemb.predict(FIRST, model)["scores"], expected, atol=1e-5)


def test_question_answering_picks_the_best_span(published):
    model, run = published("distilbert", "QuestionAnswering")
    output, cut = run(FIRST, SECOND), model._stored.vocabulary.tokenize([FIRST, SECOND])
    context = slice(len(cut[0].ids) + 2, -1)
    starts, ends = output.start_logits[0, context], output.end_logits[0, context]
    pairs = [(i, j) for j in range(len(ends)) for i in range(j + 1)]
    first, last = max(pairs, key=lambda pair: starts[pair[0]] + ends[pair[1]])
    found = jaxemb.predict({"question": FIRST, "context": SECOND}, model)
    assert (found["start"], found["end"]) == (cut[1].spans[first, 0], cut[1].spans[last, 1])
    assert found["answer"] == SECOND[found["start"] : found["end"]]


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "distilbert/distilgpt2"])
def test_pairs_are_laid_out_as_the_tokenizer_does(transformers, name):
    from jaxemb.checkpoint.stored import StoredModel
    from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
    from jaxemb.tasks.backbones import PieceBackbone

    tokenizer = read_vocabulary(name)
    model = StoredModel(jaxemb.EncoderConfig(num_types=1), {}, tokenizer)
    first, second = (pieces.ids for pieces in tokenizer.tokenize([FIRST, SECOND]))
    ours = PieceBackbone(model, None).template.join(first, second)[0].tolist()
    assert ours == transformers.AutoTokenizer.from_pretrained(name)(FIRST, SECOND)["input_ids"]


@pytest.mark.hub
@pytest.mark.slow
def test_the_published_sentiment_score(test_data):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with pytest.warns(jaxemb.JaxembWarning, match="0 as NEGATIVE"):
        scores = jaxemb.evaluate(test_data / "data/glue/SST-2/dev.tsv", name)
    assert scores["accuracy"] == 794 / 872
