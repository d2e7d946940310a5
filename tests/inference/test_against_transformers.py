"""Ids, spans, attention, saliency and scores, for each kind of published tokenizer."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxemb

pytestmark = pytest.mark.hub

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENIZERS = {
    "bert": "google-bert/bert-base-uncased",  # WordPiece
    "roberta": "FacebookAI/roberta-base",  # bytes
    "albert": "albert/albert-base-v2",  # SentencePiece
    "gpt2": "distilbert/distilgpt2",
}
LARGE = {"xlm-roberta": "FacebookAI/xlm-roberta-base"}
TEXTS = ["We sat on the bank.", "Hypatia's naïve co-op is in New York.", "We sat on the sofa."]
PAIRS = ["It was wet.", "No", "The miller counted his sacks again."]
masked = pytest.mark.parametrize("both", ["bert", "roberta", "albert"], indirect=True)
causal = pytest.mark.parametrize("both", ["gpt2"], indirect=True)


class Both(NamedTuple):
    ours: jaxemb.Model
    theirs: object
    tokenizer: object


@pytest.fixture(scope="module")
def made():
    return {}


@pytest.fixture(params=TOKENIZERS)
def both(request, made, torch, transformers, tmp_path):
    """Random weights under a real tokenizer."""
    if (name := request.param) not in made:
        tokenizer = transformers.AutoTokenizer.from_pretrained((TOKENIZERS | LARGE)[name])
        sizes = SMALL | ({} if name == "gpt2" else {"intermediate_size": 48})
        config = transformers.AutoConfig.for_model(name, vocab_size=len(tokenizer), **sizes)
        kind = getattr(transformers, f"AutoModelFor{'Causal' if name == 'gpt2' else 'Masked'}LM")
        torch.manual_seed(0)
        theirs = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
        for parameter in theirs.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        theirs.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        made[name] = Both(jaxemb.load(tmp_path), theirs, tokenizer)
    return made[name]


def run(both, *texts):
    # ALBERT was trained with types, though its tokenizer gives them only when asked.
    types = {"return_token_type_ids": both.theirs.config.model_type in ("bert", "albert")}
    inputs = both.tokenizer(*texts, return_tensors="pt", return_offsets_mapping=True, **types)
    offsets = inputs.pop("offset_mapping")[0].numpy()
    output = both.theirs(**inputs, output_hidden_states=True, output_attentions=True)
    return inputs, offsets, output


@masked
@pytest.mark.parametrize("pairs", [None, PAIRS])
@pytest.mark.parametrize("length", [None, 10, 11, 40])
@pytest.mark.filterwarnings("ignore:.*were cut to")
def test_ids(both, pairs, length):
    batch = both.ours.inputs(TEXTS, pairs, length=length)
    shape = {"padding": "max_length", "max_length": length, "truncation": True}
    theirs = both.tokenizer(TEXTS, pairs, **shape if length else {"padding": True})
    assert batch.arrays["piece_ids"].tolist() == theirs["input_ids"]
    assert batch.arrays["segment_ids"].tolist() == theirs["attention_mask"]
    assert batch.arrays["type_ids"].tolist() == [
        row.type_ids if "roberta" not in both.tokenizer.name_or_path else [0] * len(row)
        for row in theirs.encodings
    ]
    for row, pieces in enumerate(batch.pieces):
        assert pieces == theirs.tokens(row)[: sum(theirs["attention_mask"][row])]
        assert batch.in_pair[row].tolist() == [n == 1 for n in theirs.sequence_ids(row)]
        assert (batch.word_numbers[row] < 0).tolist() == [n is None for n in theirs.word_ids(row)]
        for place in np.flatnonzero(batch.word_numbers[row] >= 0):
            text = (pairs if batch.in_pair[row, place] else TEXTS)[row]
            word = batch.words[row][batch.word_numbers[row, place]]
            assert text[slice(*batch.offsets[row, place])].strip() in word


def test_spans(both):
    phrases = ["bank", "new  york", (3, 13)]
    found = both.ours.embed_spans(TEXTS, phrases, layers="all")
    for row, (start, end) in enumerate([(14, 18), (28, 36), (3, 13)]):
        _, offsets, output = run(both, TEXTS[row])
        own = (offsets[:, 0] < end) & (offsets[:, 1] > start)
        expected = [layer[0, own].mean(0) for layer in output.hidden_states]
        np.testing.assert_allclose(found[:, row], expected, atol=1e-5)


@masked
def test_a_mask_at_a_span(both):
    text, mask = "They live in New York now.", both.tokenizer.mask_token
    inputs, _, output = run(both, text.replace("New York", mask))
    expected = output.hidden_states[-1][inputs["input_ids"] == both.tokenizer.mask_token_id][0]
    found = both.ours.embed_spans(text, "New York", mask=True)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@masked
def test_pairs(both):
    results = both.ours.embed(TEXTS, pairs=PAIRS, unit="piece")
    for text, pair, result in zip(TEXTS, PAIRS, results, strict=True):
        expected = run(both, text, pair)[2].hidden_states[-1][0, 1:-1]
        np.testing.assert_allclose(result.vectors, expected, atol=1e-5)
    words = both.ours.embed(TEXTS[0], pairs=PAIRS[0])
    assert [f"{TEXTS[0]} {PAIRS[0]}"[slice(*span)] for span in words.spans] == words.words
    wet = both.ours.embed_spans(TEXTS[0], "wet", pairs=PAIRS[0])
    np.testing.assert_allclose(wet, words.vectors[words.words.index("wet")], atol=1e-5)


def test_attention(both, torch):
    for pairs in (None, PAIRS) if both.tokenizer.mask_token else (None,):
        for row, found in enumerate(both.ours.attention(TEXTS, pairs)):
            inputs, _, output = run(both, TEXTS[row], pairs and pairs[row])
            assert found.pieces == inputs.tokens()
            np.testing.assert_allclose(found.weights, torch.cat(output.attentions), atol=1e-5)


def test_saliency(both, torch):
    model, batch = both.ours, both.ours.inputs(TEXTS[1])
    direction = np.cos(np.arange(model.dim, dtype=np.float32))

    def value(vectors):
        output = model.module.apply({"params": model.params}, **batch.arrays, input_vectors=vectors)
        return output.last[0, -2] @ direction

    ids = both.tokenizer(TEXTS[1], return_tensors="pt")["input_ids"]
    vectors = both.theirs.get_input_embeddings()(ids).requires_grad_()
    states = both.theirs(inputs_embeds=vectors, output_hidden_states=True).hidden_states[-1]
    (states[0, -2] @ torch.tensor(direction)).backward()
    gradient = jax.jit(jax.grad(value))(model.input_vectors(batch))
    np.testing.assert_allclose(gradient, vectors.grad, atol=1e-4)


def bits(logits, targets):
    return -logits.log_softmax(-1)[range(len(targets)), targets].double().numpy() / np.log(2)


@causal
def test_causal_scores(both, torch):
    def each_piece(text):
        ids = torch.tensor([both.tokenizer.bos_token_id, *both.tokenizer(text)["input_ids"]])
        return bits(both.theirs(ids[None]).logits[0, :-1], ids[1:])

    texts = [*TEXTS, "We sat", TEXTS[0]]
    rows = jaxemb.score([*texts, "", TEXTS[0].split()], both.ours)
    expected = [each_piece(text).sum() for text in texts]
    assert [row["bits"] for row in rows] == pytest.approx([*expected, 0, expected[0]], abs=1e-4)
    rows = jaxemb.score(["the bank.", "on the bank."], both.ours, prefix=["We sat on ", "We sat"])
    expected = [each_piece(TEXTS[0])[start:].sum() for start in (3, 2)]
    assert [row["bits"] for row in rows] == pytest.approx(expected, abs=1e-4)
    by_word = [row["bits"] for row in jaxemb.surprisal(["We", "sat", "on"], both.ours)]
    assert by_word == pytest.approx(each_piece("We sat on"), abs=1e-4)


@causal
def test_a_list_of_words_has_the_bits_of_its_string(both):
    words, string = ["It", "rained", ",", "(", "a", "lot", ")", "."], "It rained, (a lot)."
    assert jaxemb.surprisal(words, both.ours) == jaxemb.surprisal(string, both.ours)
    assert jaxemb.score([words], both.ours) == jaxemb.score([string], both.ours)
    (comma,) = jaxemb.score([[","]], both.ours, prefix=[words[:2]])
    assert comma["bits"] == pytest.approx(jaxemb.surprisal(string, both.ours)[2]["bits"], abs=1e-4)


@causal
def test_no_word_is_free_and_the_words_add_up_to_the_score(both, torch):
    def by_word(text):
        return [row["bits"] for row in jaxemb.surprisal(text, both.ours)]

    ids = torch.tensor([both.tokenizer.bos_token_id, *both.tokenizer("He isn't.\"")["input_ids"]])
    he, isn, t, point_and_quote = bits(both.theirs(ids[None]).logits[0, :-1], ids[1:])
    expected = [he, isn + t, point_and_quote / 2, point_and_quote / 2]
    assert by_word("He isn't.\"") == pytest.approx(expected, abs=1e-4)
    assert by_word("He isn't.\" \n") == pytest.approx(expected, abs=1e-4)
    assert by_word(["He", "is", "n't"]) == pytest.approx([he, isn * 2 / 3, isn / 3 + t], abs=1e-4)
    for text in ["Wait...  what?!\n\nNo ", "\n\t(a)", "水を飲む🙂🙂", "a\u200b b\u00a0", " "]:
        (row,) = jaxemb.score(text, both.ours)
        assert all(word > 0 for word in by_word(text))
        assert sum(by_word(text)) == pytest.approx(row["bits"], abs=1e-4)


@masked
@pytest.mark.parametrize("whole_words", [False, True])
def test_masked_scores(both, whole_words):
    def each_piece(text):
        inputs = both.tokenizer(text, return_tensors="pt")
        ids, words = inputs["input_ids"][0], inputs.word_ids()
        places, copies = range(1, len(ids) - 1), ids.repeat(len(ids) - 2, 1)
        for copy, place in zip(copies, places, strict=True):
            rest = words[place:].count(words[place]) if whole_words else 1
            copy[place : place + rest] = both.tokenizer.mask_token_id
        return bits(both.theirs(copies).logits[range(len(copies)), places], ids[1:-1])

    texts = ["We sat on the bank", "Hypatia bought a souvenir", "We sat on the sofa"]
    rows = jaxemb.score(texts, both.ours, whole_words=whole_words)
    expected = [each_piece(text).sum() for text in texts]
    assert [row["bits"] for row in rows] == pytest.approx(expected, abs=1e-4)
    (row,) = jaxemb.score("the bank", both.ours, prefix="We sat on", whole_words=whole_words)
    assert row["bits"] == pytest.approx(each_piece(texts[0])[3:].sum(), abs=1e-4)


@masked
def test_masks_in_many_texts_with_targets(both):
    texts, targets = (
        ["We sat on the [MASK] today.", "The [MASK] and the [MASK] rose."],
        ["sea", "bank"],
    )
    rows = jaxemb.fill_mask(texts, both.ours, targets=targets)
    assert len(rows) == 6
    for row in rows:
        text = texts[row["line"]].replace("[MASK]", both.tokenizer.mask_token)
        inputs, _, output = run(both, text)
        chances = output.logits[inputs["input_ids"] == both.tokenizer.mask_token_id].softmax(-1)
        (piece,) = both.tokenizer(f" {row['word']}", add_special_tokens=False)["input_ids"]
        assert row["score"] == pytest.approx(chances[row["mask"], piece].item(), rel=1e-4)
    with pytest.raises(jaxemb.JaxembError, match="reads 'Hypatia' as"):
        jaxemb.fill_mask(texts, both.ours, targets=["Hypatia"])


@masked
@pytest.mark.parametrize(
    "text", ["[MASK] is wet.", "It rained.\n[MASK] fell.", "It is ([MASK]).", "The  [MASK]'s edge"]
)
def test_a_target_is_the_piece_that_stands_in_the_masks_place(both, text):
    inputs = both.tokenizer(text.replace("[MASK]", "water"), return_tensors="pt")
    ids, position = inputs["input_ids"], inputs.char_to_token(text.index("[MASK]") + 1)
    piece = ids[0, position].item()
    ids[0, position] = both.tokenizer.mask_token_id
    probabilities = both.theirs(ids).logits[0, position].softmax(-1)
    (row,) = jaxemb.fill_mask(text, both.ours, targets=["water"])
    assert row["score"] == pytest.approx(probabilities[piece].item(), rel=1e-4)
    (best,) = jaxemb.fill_mask(text, both.ours, top=1)
    assert best["score"] == pytest.approx(probabilities.max().item(), rel=1e-4)


@masked
def test_masks_side_by_side_and_in_a_list_of_words(both):
    assert [row["mask"] for row in jaxemb.fill_mask("A [MASK][MASK]", both.ours, top=1)] == [0, 1]
    found = jaxemb.fill_mask([["It", "is", "[MASK]", "."]], both.ours)
    assert found == jaxemb.fill_mask(["It is [MASK]."], both.ours)


@pytest.mark.slow
@pytest.mark.parametrize("both", ["xlm-roberta"], indirect=True)
@pytest.mark.parametrize("before", ["私は", ""], ids=["within", "first"])
def test_a_target_in_text_without_spaces(both, before):
    ids = both.tokenizer(f"{before}水を飲む", return_tensors="pt")["input_ids"]
    piece = both.tokenizer.convert_tokens_to_ids("水")
    logits = both.theirs(ids.where(ids != piece, both.tokenizer.mask_token_id)).logits
    expected = logits[ids == piece][0].softmax(-1)[piece].item()
    (row,) = jaxemb.fill_mask(f"{before}<mask>を飲む", both.ours, targets=["水"])
    assert row["score"] == pytest.approx(expected, rel=1e-4)
