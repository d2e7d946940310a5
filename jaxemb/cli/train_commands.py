"""The commands for pre-training: `pretrain`, `prepare`, `profile` and `plan`."""

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from jaxemb.cli import arguments
from jaxemb.errors import ConfigError
from jaxemb.progress import say

if TYPE_CHECKING:
    from jaxemb.planning.plan import Plan


def pretrain(
    config: arguments.Config,
    workdir: arguments.Workdir,
    overrides: arguments.Overrides = None,
) -> None:
    """Pre-train a language model, CoVe or word vectors. Run the same command again to resume."""
    from jaxemb.pretraining import pretrain as jobs

    jobs.pretrain(config, workdir, arguments.settings(overrides))


def prepare(
    config: arguments.Config,
    output: arguments.NewFolder,
    overrides: arguments.Overrides = None,
    scheduler: arguments.Scheduler = None,
) -> None:
    """Tokenize data.train into shards to train from. Run the same command again to resume."""
    from jaxemb.pretraining.prepare import prepare as prepare_text

    corpus = prepare_text(config, output, arguments.settings(overrides), scheduler)
    say(
        f"Wrote {output}: {corpus.size:,} tokens in {len(corpus.sentences):,} sentences and"
        f" {len(corpus.documents):,} documents."
    )


def profile(workdir: Annotated[str, typer.Argument(help="The run's folder.")]) -> None:
    """Ask a live run to profile its next few steps, for TensorBoard."""
    from jaxemb.training.run_folder import ask_for_profile

    ask_for_profile(workdir)
    folder = workdir.rstrip("/")
    say(f"Asked. The trace will be in {folder}/tensorboard, and run.log will say when.")


def plan(
    config: arguments.Config,
    topology: Annotated[str, typer.Option(help="A TPU slice, such as v5e-8, or several: 2xv5e-8.")],
    overrides: arguments.Overrides = None,
    mfu: Annotated[
        float | None,
        typer.Option(help="The model FLOPs utilization to assume, in place of the estimate."),
    ] = None,
    as_json: arguments.Json = False,
    embed: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="TOKENS",
            help="Plan the embedding of this many tokens. CONFIG is then a model or a preset.",
        ),
    ] = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="With --embed, the sequence length: 128 if unset.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, typer.Option(help="With --embed, as for embed.")
    ] = None,
) -> None:
    """Estimate a job's memory and time on a TPU slice, by compiling it without one."""
    if (embed and overrides) or (not embed and (length or dtype)):
        raise ConfigError(
            "--length and --dtype are for --embed. Settings such as data.length are for training."
        )
    os.environ["JAX_PLATFORMS"] = "cpu"  # with libtpu installed, JAX would look for a real TPU
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # reading it back needs the devices
    from jaxemb.planning import plan as planning
    from jaxemb.pretraining.run_config import RunConfig

    if embed:
        found = planning.plan_embedding(
            config, topology, embed, length or 128, dtype or "float32", mfu
        )
    else:
        found = planning.plan(RunConfig.read(config, arguments.settings(overrides)), topology, mfu)
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
    else:
        for label, text in _report(found, is_assumed=bool(mfu)):
            print(f"{label:<12}{text}")
    raise typer.Exit(0 if found.fits else 1)


def _report(found: "Plan", is_assumed: bool) -> Iterator[tuple[str, str]]:
    yield "Slice", f"{found.topology}, {found.devices} device(s)"
    yield "Parameters", f"{found.parameters:,}"
    needed = found.memory_per_device_bytes / 2**30
    capacity = found.device_memory_bytes / 2**30
    verdict = "fits" if found.fits else "does not fit"
    yield "Memory", f"{needed:.1f} of {capacity:.0f} GiB per device: {verdict}"
    for phase in found.phases:
        step = phase.estimate
        yield "Steps", f"{phase.steps:,} of {phase.batch_size} × {phase.length}: {phase.execution}"
        if not step.seconds:
            continue
        yield "  Each", f"about {1000 * step.seconds:.3g} ms, at {step.mfu:.0%} MFU"
        if step.exchanged_bytes:
            size = step.exchanged_bytes / 2**20
            yield "  Left out", f"the time in which each device receives {size:,.1f} MiB"
        if step.unestimated_kernels:
            yield "  Left out", "fused attention, which the compiler does not estimate"
        for rank, each in enumerate(step.most_expensive):
            yield "" if rank else "  Slowest", f"{each.share:4.0%}  {each.operation}"
    if found.days:
        time = f"{found.days:.2f} days" if found.days > 1 else f"{24 * found.days:.3g} hours"
        source = "as assumed" if is_assumed else "by the compiler's estimate, not a measurement"
        yield "Time", f"{time} at {found.mfu:.0%} MFU, {source}"
    for advice in found.advice:
        yield "Try", advice
