"""A tagger is trained on lists of words, and is then given strings."""

import numpy as np
import pytest
import tokenizers

import jaxemb
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.kinds import Tagging
from tests.tasks.test_items import TEMPLATE

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def test_a_byte_level_tagger_reads_a_string_as_its_words(torch, transformers, tmp_path):
    words, bytes_ = (
        ["Rain", "is", "near", ",", "(", "they", "say", ")", "."],
        tokenizers.ByteLevelBPETokenizer(),
    )
    bytes_.train_from_iterator(
        [" ".join(words)] * 2, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    )
    bytes_.save_model(str(tmp_path))
    tokenizer = transformers.RobertaTokenizer.from_pretrained(tmp_path, add_prefix_space=True)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.RobertaConfig(
        vocab_size=len(tokenizer), id2label=dict(enumerate(TAGS)), initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    network = transformers.RobertaForTokenClassification(config).eval()
    network.save_pretrained(tmp_path)
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    firsts = [inputs.word_ids().index(number) for number in range(len(words))]
    expected = network(**inputs).logits[0, firsts].softmax(-1).max(-1).values.detach()

    of_string, of_words = jaxemb.predict(["Rain is  near, (they say).", words], tmp_path)
    np.testing.assert_allclose(of_string["scores"], expected, atol=1e-5)
    assert (of_string["words"], of_string["tags"]) == (words, of_words["tags"])


@pytest.mark.parametrize(
    ("text", "said", "entities", "tags"),
    [
        ("Mara Lind's letter", "B-PER I-PER O O", ["Mara Lind"], "B-PER I-PER O"),
        ("en l’Italie", "O O B-LOC", ["Italie"], "O B-LOC"),
        ("St Mary's Bay", "B-LOC I-LOC I-LOC I-LOC", ["St Mary's Bay"], "B-LOC I-LOC I-LOC"),
        ("Norway's Lind", "I-LOC O I-PER", ["Norway", "Lind"], "B-LOC B-PER"),
        ("McDonald's", "B-PER B-PER", ["McDonald's"], "B-PER"),
        ("D'Angelo", "B-PER O", ["D'Angelo"], "B-PER"),
        ("it's O'Brien", "O B-PER B-PER", ["O'Brien"], "O B-PER"),
        (("Lind's", "letter"), "B-PER O", ["Lind's"], "B-PER O"),
    ],
)
def test_an_entity_may_leave_out_a_clitic(text, said, entities, tags):
    kind = Tagging(TaskSpec(kind="tagging", labels=TAGS, length=8), TEMPLATE)
    scores = np.eye(len(TAGS))[list(map(TAGS.index, said.split()))]
    assert len(kind.text_of(text).words) == len(scores)
    found = kind.decode(Example("", text), [(None, scores)], {})
    assert [found["text"][e["start"] : e["end"]] for e in found["entities"]] == entities
    assert (found["words"], found["tags"]) == (found["text"].split(), tags.split())


def test_bare_tags_give_entities_too():
    kind = Tagging(TaskSpec(kind="tagging", labels=("O", "B", "I"), length=8), TEMPLATE)
    found = kind.decode(Example("", "Mara Lind's"), [(None, np.eye(3)[[1, 2, 0]])], {})
    assert (found["tags"], found["entities"][0]["text"]) == (["B", "I"], "Mara Lind")


@pytest.mark.hub
@pytest.mark.slow
def test_the_entities_of_a_published_tagger():
    texts = ["We read Mara Lind's letter about Norway's coast.", "l'Italie", "Conan O'Brien left."]
    found = jaxemb.predict(texts, "dslim/bert-base-NER")
    assert [[entity["text"] for entity in each["entities"]] for each in found] == [
        ["Mara Lind", "Norway"],
        ["Italie"],
        ["Conan O'Brien"],
    ]
