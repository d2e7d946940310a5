"""Tiny Hugging Face folders of each family, with random weights, written by transformers."""

import copy
import functools
import json
from pathlib import Path

import tokenizers

from jaxemb.text.tokenizers import Tokenizer
from tests.tiny import SAMPLE

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
GPT = {"n_embd": 32, "n_layer": 3, "n_head": 4}
DEBERTA = {  # so few buckets that short texts reach the logarithmic ones
    **SMALL,
    "relative_attention": True,
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": "p2c|c2p",
    "position_buckets": 8,
    "max_relative_positions": 24,
}
MODERNBERT = {**SMALL, "num_hidden_layers": 4, "local_attention": 8, "pad_token_id": 0}
GROUPED = {**SMALL, "num_key_value_heads": 2}
TIED = {"tie_word_embeddings": True}
LATE_WINDOWS = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}
LLAMA3_ROPE = {  # Some frequencies are kept, some divided, and some in between.
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
RANDOM = {
    "bert": ("AutoModelForPreTraining", SMALL),
    "distilbert": (
        "AutoModelForMaskedLM",
        {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 48},
    ),
    "roberta": ("AutoModelForMaskedLM", SMALL),
    "xlm-roberta": ("AutoModelForMaskedLM", SMALL),
    "albert": ("AutoModelForPreTraining", {**SMALL, "embedding_size": 16}),
    "electra": ("AutoModelForPreTraining", {**SMALL, "embedding_size": 16}),
    "electra generator": ("AutoModelForMaskedLM", {**SMALL, "embedding_size": 32}),
    "gpt2": ("AutoModelForCausalLM", GPT),
    "gpt2 untied": ("AutoModelForCausalLM", {**GPT, "tie_word_embeddings": False}),
    "openai-gpt": ("AutoModelForCausalLM", GPT),
    "camembert": ("AutoModelForMaskedLM", {**SMALL, "hidden_act": "relu"}),
    "mpnet": ("AutoModelForMaskedLM", SMALL),
    "deberta-v2": ("AutoModelForMaskedLM", DEBERTA),
    "deberta-v2 convolved": ("AutoModelForMaskedLM", {**DEBERTA, "conv_kernel_size": 3}),
    "deberta-v2 absolute": ("AutoModelForMaskedLM", {**SMALL, "type_vocab_size": 2}),
    "modernbert": ("AutoModelForMaskedLM", MODERNBERT),
    "llama": ("AutoModelForCausalLM", {**GROUPED, "head_dim": 12, "rope_parameters": LLAMA3_ROPE}),
    "llama biased": (
        "AutoModelForCausalLM",
        {**SMALL, **TIED, "attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR_ROPE},
    ),
    "mistral": ("AutoModelForCausalLM", {**GROUPED, "sliding_window": 6}),
    "qwen2": ("AutoModelForCausalLM", {**GROUPED, **TIED, **LATE_WINDOWS}),
    "qwen3": ("AutoModelForCausalLM", {**GROUPED, "head_dim": 16}),
    "eurobert": ("AutoModelForMaskedLM", {**GROUPED, "pad_token_id": 0}),
    "nomic_bert": ("AutoModelForMaskedLM", SMALL),
}
TODAYS_BLOCK = ["llama", "mistral", "qwen2", "qwen3", "eurobert", "nomic_bert"]


@functools.cache
def learned_merges(is_byte_level):
    """A vocabulary and its merges, of the kind that Qwen has, or else Llama 2."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    splitters = tokenizers.pre_tokenizers
    bpe.pre_tokenizer = splitters.ByteLevel(False) if is_byte_level else splitters.Metaspace()
    fallback = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>"] if is_byte_level else fallback,
        initial_alphabet=splitters.ByteLevel.alphabet() if is_byte_level else [],
        show_progress=False,
    )
    bpe.train_from_iterator(Path(SAMPLE).read_text("utf-8").splitlines(), trainer)
    model = json.loads(bpe.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def save_random(name, folder, wordpiece=None, auto_class=None, **changes):
    """Gives transformers' model. Families whose tokenizer is not made here take `wordpiece`."""
    import torch
    import transformers

    kind, sizes = RANDOM[name]
    family = name.split()[0]
    tokenizer = None
    if family.startswith("qwen"):
        tokenizer = transformers.Qwen2Tokenizer(**learned_merges(is_byte_level=True))
    elif family in ("llama", "mistral"):
        merges = learned_merges(is_byte_level=False)
        tokenizer = transformers.LlamaTokenizer(**merges, add_bos_token=True)
    sizes = {"vocab_size": 416 if tokenizer else 320, **copy.deepcopy(sizes), **changes}
    config = transformers.AutoConfig.for_model(family, **sizes)
    torch.manual_seed(0)
    model = getattr(transformers, auto_class or kind).from_config(config)
    for parameter in model.parameters():  # or biases and norms would all be alike
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
        return model.eval()
    files = wordpiece.files()
    # These take id 1 for padding, so that must not be the unknown piece.
    if name in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        swapped = files["vocab.txt"].replace("[PAD]\n[UNK]", "[UNK]\n[PAD]")
        files = Tokenizer.from_files({"vocab.txt": swapped}, name).files()
    for file, content in files.items():
        (folder / file).write_text(content, "utf-8")
    return model.eval()
