"""Record what transformers and sentence-transformers give on seeded random weights.

    python -m tests.oracles.record [NAME]...

It needs the `oracles` extra. jaxemb computes nothing here.
"""

import json
import sys
import tempfile
from pathlib import Path

import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

from tests.checkpoint.random_folders import RANDOM, learned_merges
from tests.checkpoint.test_xlnet import SIZES
from tests.oracles.folders import RECORDS, build, describe
from tests.text.test_tokenizers import older_tokenizers, write

MODELS = RANDOM | {"xlnet": ("AutoModel", SIZES)}
SENTENCE_MODELS = {"sentences bert": "bert", "sentences xlnet": "xlnet"}
TEXT, PAIR = "The river, naïve 東京!", ["the river", "rose"]
MASKED = "the [MASK] rose"
SENTENCES, PROMPT = ["The river rose.", "the miller", ""], "the: "
POOLING = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
EVERY_EIGHTH = slice(None, None, 8)  # of a vector's values, which keeps the records small


def make_tokenizer(model_type, scratch):
    if model_type in ("llama", "mistral"):
        merges = learned_merges(is_byte_level=False)
        return transformers.LlamaTokenizer(**merges, add_bos_token=True)
    # These have no tokenizer class, and take a tokenizer.json of bytes as it is.
    tokenizer_type = "roberta" if model_type in ("modernbert", "eurobert") else model_type
    files = older_tokenizers(normalization_rule_name="identity")[tokenizer_type]
    older = write(scratch, files | {"config.json": {"model_type": tokenizer_type}})
    return transformers.AutoTokenizer.from_pretrained(older)


def save_model(name, folder):
    """With transformers' own names for the tensors, and the family's own tokenizer class."""
    kind, sizes = MODELS[name]
    model_type = name.split()[0]
    tokenizer = make_tokenizer(model_type, folder.with_name("older"))
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **sizes)
    getattr(transformers, kind).from_config(config).save_pretrained(folder)


def save_sentence_model(name, folder):
    save_model(SENTENCE_MODELS[name], folder.with_name("plain"))
    steps = [
        modules.Transformer(str(folder.with_name("plain")), max_seq_length=16),
        modules.Pooling(32, POOLING, include_prompt=False),
        modules.Dense(32 * len(POOLING), 12, activation_function=torch.nn.Identity()),
        modules.Dense(12, 8),
        modules.Normalize(),
    ]
    model = sentence_transformers.SentenceTransformer(modules=steps, device="cpu")
    model.save(str(folder), create_model_card=False)


def rounded(array):
    return torch.as_tensor(array).double().round(decimals=6).tolist()


def model_outputs(name, folder):
    kind = MODELS[name][0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, kind).from_pretrained(folder).eval()
    # These two were trained with token types, though their tokenizers give them only when asked.
    has_types = model.config.model_type in ("albert", "xlnet") or None

    def encode(*texts):
        return tokenizer(*texts, return_token_type_ids=has_types, return_tensors="pt")

    def layers(*texts):
        inputs = encode(*texts)
        states = torch.cat(model.base_model(**inputs, output_hidden_states=True).hidden_states)
        summed_up = {"mean": states.mean(1), "first": states[:, 0], "last": states[:, -1]}
        pooled = {key: rounded(value[:, EVERY_EIGHTH]) for key, value in summed_up.items()}
        return {"texts": texts, "ids": inputs["input_ids"][0].tolist(), "layers": pooled}

    outputs = {"inputs": [layers(TEXT)]}
    if kind == "AutoModelForCausalLM":
        opening = tokenizer.unk_token_id if name == "openai-gpt" else tokenizer.bos_token_id
        pieces = tokenizer(TEXT, add_special_tokens=False)["input_ids"]
        ids = torch.tensor(pieces if opening is None else [opening, *pieces])
        logits = model(ids[None]).logits[0, :-1]
        nats = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum")
        return outputs | {"scored": {"text": TEXT, "nats": nats.item()}}

    outputs["inputs"].append(layers(*PAIR))
    if kind != "AutoModel" and name != "electra":  # ELECTRA's discriminator predicts no words
        before, after = (tokenizer.tokenize(part) for part in MASKED.split(" [MASK]"))
        pieces = [tokenizer.cls_token, *before, tokenizer.mask_token, *after, tokenizer.sep_token]
        logits = model(torch.tensor([tokenizer.convert_tokens_to_ids(pieces)]))[0]
        best = logits[0, 1 + len(before)].softmax(-1).topk(3).values
        outputs["masked"] = {"text": MASKED, "probabilities": rounded(best)}
    return outputs


def sentence_outputs(_, folder):
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    vectors = {prompt: rounded(model.encode(SENTENCES, prompt=prompt)) for prompt in ("", PROMPT)}
    return {"sentences": SENTENCES, "vectors_by_prompt": vectors}


@torch.no_grad()
def record(name, scratch):
    is_for_sentences = name in SENTENCE_MODELS
    save = save_sentence_model if is_for_sentences else save_model
    run = sentence_outputs if is_for_sentences else model_outputs
    save(name, scratch / "saved")
    description = describe(scratch / "saved")
    outputs = run(name, build(description, scratch / "seeded"))
    lines = [
        f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
        for key, value in (outputs | description).items()
    ]
    path = RECORDS / f"{name.replace(' ', '_')}.json"
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    RECORDS.mkdir(exist_ok=True)
    for each in sys.argv[1:] or [*MODELS, *SENTENCE_MODELS]:
        with tempfile.TemporaryDirectory() as temporary:
            record(each, Path(temporary))
