"""Commands around pre-training."""

import dataclasses
import json
import os
from typing import Annotated

import typer

from jaxemb.cli import arguments


def pretrain(
    config: arguments.Config,
    workdir: arguments.Workdir,
    overrides: arguments.Overrides = None,
) -> None:
    """Train a language model. Run again, the same command resumes."""
    from jaxemb.pretraining import pretrain as jobs

    jobs.pretrain(config, workdir, arguments.settings(overrides))


def prepare(
    config: arguments.Config,
    output: arguments.NewFolder,
    overrides: arguments.Overrides = None,
    scheduler: arguments.Scheduler = None,
) -> None:
    """Tokenize data.train into a folder to train from. Run again, it does the missing parts."""
    from jaxemb.pretraining import preparation
    from jaxemb.progress import say

    arguments.tidy_up_on_sigterm()
    corpus = preparation.prepare(config, output, arguments.settings(overrides), scheduler)
    say(
        f"Wrote {output}: {corpus.size:,} tokens in {len(corpus.sentences):,} sentences and"
        f" {len(corpus.documents):,} documents."
    )


def profile(workdir: Annotated[str, typer.Argument(help="The run's folder.")]) -> None:
    """Ask a live run to trace its next few steps, for TensorBoard."""
    from jaxemb.progress import say
    from jaxemb.training.run_folder import ask_for_profile

    ask_for_profile(workdir)
    say(
        f"Asked. The trace will be in {workdir.rstrip('/')}/tensorboard, and run.log will say when."
    )


def plan(
    config: arguments.Config,
    topology: Annotated[str, typer.Option(help="A TPU slice, such as v5e-8, or several: 2xv5e-8.")],
    overrides: arguments.Overrides = None,
    mfu: Annotated[float, typer.Option(help="The share of the chips' peak to assume.")] = 0.4,
    as_json: arguments.Json = False,
) -> None:
    """Compile the training step for a TPU slice, without having one: does it fit?"""
    os.environ["JAX_PLATFORMS"] = "cpu"  # with libtpu installed, JAX would look for a real TPU
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # reading it back needs the devices
    from jaxemb.pretraining import plan as planning
    from jaxemb.pretraining.settings import RunConfig

    found = planning.plan(RunConfig.read(config, arguments.settings(overrides)), topology, mfu)
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
    else:
        print(f"Slice       {found.topology}, {found.devices} device(s)")
        print(f"Parameters  {found.parameters:,}")
        needed, capacity = found.memory_per_device_bytes / 2**30, found.device_memory_bytes / 2**30
        verdict = "fits" if found.fits else "does not fit"
        print(f"Memory      {needed:.1f} of {capacity:.0f} GiB per device: {verdict}")
        print(f"Time        {found.days:.2f} days at {found.mfu:.0%} MFU")
        for advice in found.advice:
            print(f"Try         {advice}")
    raise typer.Exit(0 if found.fits else 1)
