"""Each family's task heads: the same scores and loss as in transformers, each way."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb.checkpoint.families import FAMILIES
from jaxemb.checkpoint.huggingface.conversion import write_model
from jaxemb.devices import sharding
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.kinds import as_task_model
from jaxemb.tasks.task_network import TaskNetwork
from jaxemb.training.job_config import LoopConfig
from tests.checkpoint.random_folders import RANDOM
from tests.tiny import assert_trees_close

FIRST, SECOND = "the miller went to the bank", "the clerk counted the money twice"
CHOICES = ("to ask for a loan", "and sat", "in spring")


@pytest.fixture
def published(models, torch, transformers, tmp_path):
    """A random model saved by transformers, then exported again by us and read back by them."""

    def make(family, task, **settings):
        pieces = models("bert").stored.vocabulary.files()["vocab.txt"].split("\n")[:-1]
        if family in ("roberta", "camembert", "mpnet"):  # which take id 1 for padding
            pieces[:2] = pieces[1::-1]
        tokenizer = transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)})
        sizes = {**RANDOM[family][1], "vocab_size": len(tokenizer), "initializer_range": 0.3}
        config = transformers.AutoConfig.for_model(family, **sizes, **settings)
        torch.manual_seed(0)
        loader = getattr(transformers, f"AutoModelFor{task}")
        original = loader.from_config(config).eval()
        for tensor in original.parameters():  # or they would be all zeros and ones
            if tensor.ndim == 1:
                tensor.data += 0.1 * torch.randn_like(tensor)
        original.save_pretrained(tmp_path / "theirs")
        tokenizer.save_pretrained(tmp_path / "theirs")
        model = jaxemb.load(tmp_path / "theirs")
        model.save(tmp_path / "ours", "huggingface")
        exported, report = loader.from_pretrained(tmp_path / "ours", output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        assert jaxemb.load(tmp_path / "ours").stored.task == model.stored.task

        def run(*texts, **more):
            inputs = tokenizer(*texts, padding=True, return_tensors="pt")
            if getattr(config, "type_vocab_size", 0) < 2:
                inputs.pop("token_type_ids")
            if task == "MultipleChoice":
                inputs = {name: tensor[None] for name, tensor in inputs.items()}
            more = {name: torch.tensor(value) for name, value in more.items()}
            with torch.no_grad():
                outputs = [network(**inputs, **more) for network in (original, exported)]
            torch.testing.assert_close(outputs[0].to_tuple(), outputs[1].to_tuple())
            return outputs[0]

        return model, run

    return make


def our_loss(model, examples, **settings):
    found = as_task_model(model.stored, "")
    found = dataclasses.replace(found, spec=found.spec.replace(**settings))
    network = TaskNetwork(found, sharding.make_mesh(), LoopConfig())
    network.kind.adapt_to_labels(list(map(network.kind.gold, examples)))
    prepared = network.prepare(examples, with_targets=True, keep=False)
    (rows, length, _), slots = network.packing.plan_step(prepared.items, 1)
    batch = prepared.batch(prepared.items, slots, range(rows), length)
    total, weight = jax.jit(network)(model.stored.params, None, batch, None).losses["task_loss"]
    return float(total / max(weight, 1))  # as the step divides


def each_of(*families):
    """ModernBERT once with its defaults, and once with every setting of its head changed."""
    changed = {"classifier_pooling": "mean", "classifier_activation": "silu", "norm_eps": 0.01}
    changed |= dict.fromkeys(("classifier_bias", "norm_bias", "mlp_bias", "attention_bias"), True)
    cases = [pytest.param(family, {}, id=family) for family in (*families, "modernbert")]
    cases.append(pytest.param("modernbert", changed, id="modernbert changed"))
    return pytest.mark.parametrize(("family", "settings"), cases)


NEWER = ("camembert", "mpnet", "deberta-v2")


@each_of("bert", "distilbert", "roberta", "albert", "electra", "openai-gpt", *NEWER)
def test_classification(published, family, settings):
    model, run = published(family, "SequenceClassification", num_labels=3, **settings)
    found = jaxemb.predict([FIRST, (FIRST, SECOND)], model)
    expected = [run(*texts).logits.softmax(-1)[0] for texts in ([FIRST], [FIRST, SECOND])]
    np.testing.assert_allclose([list(p["scores"].values()) for p in found], expected, atol=1e-5)


@each_of("bert", "distilbert", "albert", "electra", *NEWER)
def test_multiple_choice_loss(published, family, settings):
    model, run = published(family, "MultipleChoice", **settings)
    texts = (FIRST, SECOND)
    expected = [run([text] * 3, list(CHOICES), labels=[n]).loss for n, text in enumerate(texts)]
    examples = [Example("", text, CHOICES, str(n)) for n, text in enumerate(texts)]
    assert our_loss(model, examples) == pytest.approx(np.mean(expected), abs=1e-5)


def test_regression_loss(published):
    model, run = published("bert", "SequenceClassification", num_labels=1)
    expected = run([FIRST, SECOND], labels=[0.5, 3.0]).loss.item()
    examples = [Example("", FIRST, label="0,5"), Example("", SECOND, label="3")]
    assert our_loss(model, examples) == pytest.approx(expected, rel=1e-5)


def test_a_head_with_no_bias_exports_its_scale_but_no_mean(published, tmp_path):
    model, run = published("openai-gpt", "SequenceClassification", num_labels=1)

    def export(**units):
        stored = dataclasses.replace(model.stored, task=model.stored.task.replace(**units))
        write_model(stored, tmp_path / min(units))
        return tmp_path / min(units)

    found = jaxemb.predict(FIRST, export(target_scale=1000))["value"]
    assert found == pytest.approx(1000 * run(FIRST).logits.item(), rel=1e-4)
    with pytest.raises(jaxemb.JaxembError, match="mean in a head with no bias"):
        export(target_mean=2000)


def test_a_regression_head_with_several_outputs_gives_raw_values(published, tmp_path):
    model, run = published(
        "bert", "SequenceClassification", num_labels=3, problem_type="regression"
    )
    found = jaxemb.predict(FIRST, model)["scores"]
    np.testing.assert_allclose(list(found.values()), run(FIRST).logits[0], atol=1e-5)
    (tmp_path / "dev.csv").write_text("text,label\nfine,1.5\n")
    with pytest.raises(jaxemb.JaxembError, match="gives 3 numbers for a text"):
        jaxemb.evaluate(tmp_path / "dev.csv", model)


@pytest.mark.parametrize("count", [1, 4])
def test_multilabel_scores_and_loss(published, count):
    problem = {"num_labels": count, "problem_type": "multi_label_classification"}
    model, run = published("bert", "SequenceClassification", **problem)
    flags = [[1.0, 0.0, 1.0, 0.0][:count], [0.0] * count]
    output, found = run([FIRST, SECOND], labels=flags), jaxemb.predict([FIRST, SECOND], model)
    scores = [list(prediction["scores"].values()) for prediction in found]
    np.testing.assert_allclose(scores, output.logits.sigmoid(), atol=1e-5)
    names = [tuple(f"LABEL_{n}" for n in np.flatnonzero(row)) for row in flags]
    examples = [Example("", FIRST, label=names[0]), Example("", SECOND, label=names[1])]
    assert our_loss(model, examples) == pytest.approx(output.loss.item(), abs=1e-5)


@pytest.mark.parametrize("given", ["balanced", {"label_2": 0.3, "LABEL_0": 0.1}, [0.1, 1, 0.3]])
def test_class_weights_give_the_loss_of_torch(published, torch, need, given):
    model, run = published("bert", "SequenceClassification", num_labels=3)
    texts, labels = [FIRST, SECOND, *CHOICES], [0, 0, 0, 2, 2]
    weights = [0.1, 1, 0.3]
    if given == "balanced":
        labels[-1], balance = 1, need("sklearn.utils.class_weight").compute_class_weight
        weights = balance("balanced", classes=np.arange(3), y=labels).tolist()
    loss = torch.nn.CrossEntropyLoss(torch.tensor(weights))
    expected = loss(run(texts).logits, torch.tensor(labels)).item()
    examples = [Example("", text, label=str(n)) for text, n in zip(texts, labels, strict=True)]
    assert our_loss(model, examples, class_weights=given) == pytest.approx(expected, abs=1e-5)


def test_balanced_multilabel_weights_give_the_loss_of_torch(published, torch):
    problem = {"num_labels": 4, "problem_type": "multi_label_classification"}
    model, run = published("bert", "SequenceClassification", **problem)
    flags = torch.tensor([[1.0, 1, 0, 1], [0, 1, 0, 1], [0, 0, 0, 1]])
    # A label that never applies, or always does, has no weight that balances it.
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2, 0.5, 1, 1]))
    expected = loss(run(list(CHOICES)).logits, flags).item()
    names = [tuple(f"LABEL_{n}" for n in np.flatnonzero(row)) for row in flags]
    examples = [Example("", text, label=own) for text, own in zip(CHOICES, names, strict=True)]
    assert our_loss(model, examples, class_weights="balanced") == pytest.approx(expected, abs=1e-5)


def test_weights_of_tags_give_the_loss_of_torch(published, torch):
    model, run = published("bert", "TokenClassification", num_labels=4)
    words, tags = tuple(FIRST.split()), [0, 3, 0, 0, 1, 0]
    sizes = [len(pieces.ids) for pieces in model.stored.vocabulary.tokenize(words)]
    logits = run(FIRST).logits[0, 1 + np.cumsum([0, *sizes[:-1]])]
    expected = torch.nn.CrossEntropyLoss(torch.tensor([0.2, 1, 1, 1]))(logits, torch.tensor(tags))
    examples = [Example("", words, label=tuple(map(str, tags)))]
    found = our_loss(model, examples, class_weights={"LABEL_0": 0.2})
    assert found == pytest.approx(expected.item(), abs=1e-5)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_outputs_with_one_name_keep_their_own_scores(published, tmp_path):
    _, run = published("bert", "SequenceClassification", num_labels=3)
    change_config(tmp_path / "theirs", id2label={"0": "crane", "1": "mill", "2": "crane"})
    found = jaxemb.predict(FIRST, tmp_path / "theirs")["scores"]
    assert list(found) == ["crane (0)", "mill", "crane (2)"]
    np.testing.assert_allclose(list(found.values()), run(FIRST).logits.softmax(-1)[0], atol=1e-5)


def test_settings_of_a_head_that_are_not_honoured_are_named(published, tmp_path):
    published("electra", "MultipleChoice")
    change_config(tmp_path / "theirs", summary_type="last")
    with pytest.warns(jaxemb.JaxembWarning, match="summary_type=last is not supported"):
        assert jaxemb.load(tmp_path / "theirs").stored.task is None


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deberta-v2", "pooler_hidden_act", "tanh"),
        ("deberta-v2", "pooler_hidden_size", 16),
        ("modernbert", "classifier_pooling", "max"),
        ("modernbert", "classifier_bias", True),
    ],
)
def test_other_settings_of_a_head_are_refused(transformers, family, key, value):
    settings = transformers.AutoConfig.for_model(family, **RANDOM[family][1]).to_dict()
    with pytest.raises(jaxemb.JaxembError, match=key):
        FAMILIES[family].read_config(settings | {key: value}, "config.json")


def test_an_export_that_was_trained_for_another_task_is_read_as_that(published, tmp_path):
    published("bert", "SequenceClassification", num_labels=3)
    ours = json.loads((tmp_path / "ours/config.json").read_text())["jaxemb_task"]
    changes = {"problem_type": "multi_label_classification", "id2label": None}
    change_config(tmp_path / "ours", jaxemb_task=ours | {"kind": "classification"}, **changes)
    spec = as_task_model(jaxemb.load(tmp_path / "ours").stored, "").spec
    assert (spec.kind, len(spec.labels)) == ("multilabel", 3)


@pytest.mark.parametrize("family", ["modernbert", "deberta-v2", "mpnet", "camembert"])
@pytest.mark.slow
def test_a_fine_tuned_model_has_the_same_scores_in_transformers(
    published, examples, transformers, tmp_path, family
):
    pooling = {"classifier_pooling": "mean"} if family == "modernbert" else {}
    start, _ = published(family, "MaskedLM", **pooling)
    settings = {"init_from": tmp_path / "theirs", "train.steps": 3, "train.batch_size": 4}
    settings |= {"task.class_weights": {"wet": 2}, "task.threshold": 0.3}
    settings |= {"optimizer.learning_rate": 3e-5}  # so that the head stays near where it began
    data = {"train": examples("multilabel"), "holdout": 0}
    jaxemb.finetune("multilabel", tmp_path / "run", settings | {"data": data})
    model = jaxemb.load(tmp_path / "run")
    model.save(tmp_path / "export", "huggingface")
    classify = transformers.pipeline("text-classification", str(tmp_path / "export"), top_k=None)
    (expected,) = classify([FIRST])
    found = jaxemb.predict(FIRST, model)["scores"]
    assert found == pytest.approx({row["label"]: row["score"] for row in expected}, abs=1e-5)
    assert classify.model.config.problem_type == "multi_label_classification"
    assert jaxemb.load(tmp_path / "export").stored.task == model.stored.task
    if family == "modernbert":  # whose head goes on from that of pre-training, as in transformers
        head, before = (m.stored.params["heads"] for m in (model, start))
        assert classify.model.config.classifier_pooling == "mean"
        assert_trees_close(head["task"]["norm"], before["masked_word"]["norm"], 1e-3)
        assert_trees_close(head["task"]["hidden"], before["masked_word"]["dense"], 1e-3)


@each_of("bert", *NEWER)
def test_tagging_reads_first_pieces(published, family, settings):
    model, run = published(family, "TokenClassification", num_labels=4, **settings)
    pieces = [pieces.ids for pieces in model.stored.vocabulary.tokenize(FIRST.split())]
    firsts = 1 + np.cumsum([0, *map(len, pieces[:-1])])
    expected = run(FIRST).logits.softmax(-1)[0, firsts].max(-1).values
    np.testing.assert_allclose(jaxemb.predict(FIRST, model)["scores"], expected, atol=1e-5)


@each_of("distilbert", *NEWER)
def test_question_answering_picks_the_best_span(published, family, settings):
    model, run = published(family, "QuestionAnswering", **settings)
    output, cut = run(FIRST, SECOND), model.stored.vocabulary.tokenize([FIRST, SECOND])
    context = slice(len(cut[0].ids) + 2, -1)
    starts, ends = output.start_logits[0, context], output.end_logits[0, context]
    pairs = [(i, j) for j in range(len(ends)) for i in range(j + 1)]
    totals = np.array([starts[i] + ends[j] for i, j in pairs])
    best, second = np.argsort(-totals)[:2]
    first, last = pairs[best]
    found = jaxemb.predict({"question": FIRST, "context": SECOND}, model)
    assert (found["start"], found["end"]) == (cut[1].spans[first, 0], cut[1].spans[last, 1])
    assert found["answer"] == SECOND[found["start"] : found["end"]]
    lead = np.log(found["score"] / found["answers"][1]["score"])
    assert lead == pytest.approx(totals[best] - totals[second], abs=1e-4)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "distilbert/distilgpt2"])
def test_pairs_are_laid_out_as_the_tokenizer_does(transformers, name):
    from jaxemb.checkpoint.stored import StoredModel
    from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
    from jaxemb.tasks.backbones import SubwordBackbone

    tokenizer = read_vocabulary(name)
    model = StoredModel(jaxemb.EncoderConfig(num_types=1), {}, tokenizer)
    first, second = (pieces.ids for pieces in tokenizer.tokenize([FIRST, SECOND]))
    ours = SubwordBackbone(model, None).template.segment(first, second).tokens.tolist()
    assert ours == transformers.AutoTokenizer.from_pretrained(name)(FIRST, SECOND)["input_ids"]


@pytest.mark.hub
@pytest.mark.slow
def test_the_published_sentiment_score(test_data):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with pytest.warns(jaxemb.JaxembWarning, match="0 as NEGATIVE"):
        scores = jaxemb.evaluate(test_data / "data/glue/SST-2/dev.tsv", name)
    assert scores["accuracy"] == 794 / 872
