"""Commands around pre-training."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from jaxemb.cli import arguments
from jaxemb.errors import InputError


def _settings(assignments: list[str] | None) -> dict:
    from jaxemb.config import parse_assignments

    return parse_assignments(assignments or [])


def pretrain(
    config: arguments.Config,
    workdir: Annotated[str, typer.Option(help="The run's folder.")],
    overrides: arguments.Overrides = None,
) -> None:
    """Train a language model. Run again, the same command resumes."""
    from jaxemb.training import pretrain as jobs

    jobs.pretrain(config, workdir, _settings(overrides))


def prepare(
    config: arguments.Config,
    output: arguments.NewFolder,
    overrides: arguments.Overrides = None,
) -> None:
    """Tokenize data.train ahead of time, into a folder that data.train can then name."""
    from jaxemb.progress import say
    from jaxemb.training import pretrain as jobs

    corpus = jobs.prepare(config, output, _settings(overrides))
    say(
        f"Wrote {output}: {corpus.size:,} tokens in {len(corpus.sentences) - 1:,} sentences and"
        f" {len(corpus.documents) - 1:,} documents."
    )


def evaluate(
    data: Annotated[
        list[str],
        typer.Argument(metavar="DATA... [KEY=VALUE]...", help="Held-out text, then any settings."),
    ],
    model: arguments.Model,
    column: arguments.Column = None,
    encoding: arguments.Encoding = None,
    as_json: arguments.Json = False,
) -> None:
    """Score a language model on held-out text."""
    from jaxemb.training import pretrain as jobs

    assignments = [word for word in data if re.match(r"[\w.]+=", word) and not Path(word).exists()]
    files = [word for word in data if word not in assignments]
    if not files:
        raise InputError("Name the text to score the model on.")
    flags = {"data.column": column, "data.encoding": encoding}
    scores = jobs.evaluate(files, model, flags | _settings(assignments))
    lines = (f"{name:<26}{value:10.4f}" for name, value in scores.items())
    print(json.dumps(scores) if as_json else "\n".join(lines))


def plan(
    config: arguments.Config,
    topology: Annotated[str, typer.Option(help="A TPU slice, such as v5e-8 or v3-128.")],
    overrides: arguments.Overrides = None,
    mfu: Annotated[float, typer.Option(help="The share of the chips' peak to assume.")] = 0.4,
    as_json: arguments.Json = False,
) -> None:
    """Compile the training step for a TPU slice, without having one: does it fit?"""
    os.environ["JAX_PLATFORMS"] = "cpu"  # with libtpu installed, JAX would look for a real TPU
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # reading it back needs the devices
    from jaxemb.training import plan as planning
    from jaxemb.training.settings import read_config

    found = planning.plan(read_config(config, _settings(overrides)), topology, mfu)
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
