"""Does the step of a TPU, in bfloat16, learn as the CPU's float32 step does?

    python -m benchmarks.quality.precision bert-mini elmo-mini

Both run on this machine, from one seed and on the same batches of WikiText-2.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import jaxemb
from benchmarks.harness import DATA
from jaxemb.layers.execution import Layout
from jaxemb.training.loss import Execution

WORDS = {"data.pretokenized": True, "data.split_sentences": False, "model.word_length": 24}
WINDOW = 50


def curve(preset, dtype, steps, folder):
    settings = {
        "data.train": str(DATA / "wikitext2/wiki.train.shuffled.tokens.gz"),
        "train": {"steps": steps, "log_every": 1, "dtype": dtype},
    }
    as_on_a_tpu = mock.patch(
        "jaxemb.training.trainer.allowed_executions",
        return_value=[Execution(Layout("tpu", row_major_kernels=True), "none", unroll=True)],
    )
    with as_on_a_tpu if dtype == "bfloat16" else contextlib.nullcontext():
        rows = jaxemb.pretrain(preset, folder, settings | (WORDS if "elmo" in preset else {}))
    return np.array([row["loss"] for row in rows]).reshape(-1, WINDOW).mean(axis=1)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--steps", type=int, default=300, help=f"a multiple of {WINDOW}")
    options = parser.parse_args()
    for preset in options.presets:
        for dtype in ("float32", "bfloat16"):
            with tempfile.TemporaryDirectory() as folder:
                means = curve(preset, dtype, options.steps, Path(folder))
            print(f"{preset}, {dtype}:", *(f"{mean:.3f}" for mean in means), flush=True)


if __name__ == "__main__":
    main()
