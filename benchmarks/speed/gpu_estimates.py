"""Estimate pre-training steps on H100s, by compiling them without a card. None is measured.

    python -m benchmarks.speed.gpu_estimates [CASE...] [--set KEY=VALUE...] [--keep FOLDER]

It needs the gpu-compiler extra and Python 3.12. Each case takes minutes to compile.
"""

import argparse
import os
from pathlib import Path

# Muon runs once a step, so beside a single microbatch it would weigh far more than in a real run.
ONE_MICROBATCH = {"train.accumulation": 1, "optimizer.name": "adamw"}
LONG = {"data.length": 8192}
# Each has a preset, a topology and its settings. The last two are the phases of the preset itself.
CASES = {
    "modernbert": ("modernbert-base", "h100-1", ONE_MICROBATCH | {"train.batch_size": 64}),
    "modernbert-long": (
        "modernbert-base",
        "h100-1",
        ONE_MICROBATCH | LONG | {"train.batch_size": 8},
    ),
    "bert": ("bert-base", "h100-1", {"train.batch_size": 256}),
    "elmo": ("elmo-original", "h100-1", {"train.batch_size": 384}),
    "modernbert-on-8": ("modernbert-base", "h100-8", {}),
    "modernbert-long-on-8": ("modernbert-base", "h100-8", LONG | {"train.batch_size": 128}),
}
COLUMNS = (
    "Preset | Cards | Batch | Microbatches | Milliseconds | Microseconds per token | MFU | GiB"
    " | Exchanged, in gradients | Execution | CPU-minutes to compile"
)


def cpu_seconds() -> float:
    """With those of the assembler, which runs in processes of its own."""
    return sum(os.times()[:4])


def row(preset: str, topology: str, settings: dict) -> list[str]:
    from jaxemb.planning.plan import plan
    from jaxemb.pretraining.run_config import RunConfig

    config = RunConfig.read(preset, {"train.dtype": "bfloat16", "train.phases": []} | settings)
    started = cpu_seconds()
    found = plan(config, topology)
    (phase,) = found.phases
    step = phase.estimate
    return [
        f"`{preset}`",
        str(found.devices),
        f"{phase.batch_size:,} × {phase.length:,}",
        str(config.train.accumulation),
        f"{1e3 * step.seconds:.1f}",
        f"{1e6 * step.seconds / (phase.batch_size * phase.length):.2f}",
        f"{step.mfu:.0%}",
        f"{step.memory_bytes / 2**30:.1f}" + ("" if found.fits else ", which does not fit"),
        f"{step.exchanged_bytes / phase.gradient_bytes:.2f}",
        phase.execution,
        f"{(cpu_seconds() - started) / 60:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--set", nargs="+", default=[], help="such as model.num_layers=3")
    parser.add_argument("--keep", type=Path, help="a folder for XLA's compiled programs, as text")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    os.environ["JAX_PLATFORMS"] = "cpu"
    if options.keep:
        dump = f"--xla_dump_to={options.keep} --xla_dump_hlo_module_re=train_step"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {dump}"

    from jaxemb.cli import arguments

    print("Estimates, not measurements:\n")
    print(f"| {COLUMNS} |\n{'|---' * len(COLUMNS.split('|'))}|")
    for name in options.cases:
        preset, topology, settings = CASES[name]
        cells = row(preset, topology, settings | arguments.settings(options.set))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
