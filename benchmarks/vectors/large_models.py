"""The peak memory of loading a billion parameters in bfloat16, from a sharded folder.

python -m benchmarks.vectors.large_models
"""

import sys
import tempfile

from benchmarks.harness import python, time_command

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The shape of Llama 3.2 1B.
WRITE_FOLDER = """
import sys, torch, transformers
config = transformers.LlamaConfig(
    vocab_size=128_256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
    num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True,
)
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.to_empty(device="cpu").tie_weights()
numbers = 0.02 * torch.randn(1 << 20, dtype=torch.bfloat16)
for weights in model.parameters():
    for part in weights.data.view(-1).split(len(numbers)):
        part[:] = numbers[: len(part)]
model.save_pretrained(sys.argv[1], max_shard_size="1GB")
transformers.AutoTokenizer.from_pretrained(sys.argv[2]).save_pretrained(sys.argv[1])
print(2 * model.num_parameters())
"""
START = "import sys, jax, jaxemb; jaxemb.load; jax.devices()"
LOAD = f"{START}; model = jaxemb.load(sys.argv[1], dtype='bfloat16')"
EMBED = f"{LOAD}; model.embed('We sat on the bank.')"


def main():
    with tempfile.TemporaryDirectory() as folder:
        size = int(python(WRITE_FOLDER, folder, SMOL))
        _, start_up = time_command(sys.executable, "-c", START)
        print(f"The weights take {size / 1e6:,.0f} MB, and start-up {start_up / 1e6:,.0f} MB")
        for name, code in (("Loading", LOAD), ("With a sentence embedded", EMBED)):
            seconds, peak = time_command(sys.executable, "-c", code, folder)
            print(f"{name}: {seconds:.1f} s, and {(peak - start_up) / size:.2f} times the weights")


if __name__ == "__main__":
    main()
