"""Commands around tasks: fine-tune, score and predict."""

import itertools
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from jaxemb.cli import arguments, display
from jaxemb.errors import InputError

_SHOWN = 20
Data = Annotated[
    list[str],
    typer.Argument(metavar="FILE... [KEY=VALUE]...", help="Files, then settings: data.length=128."),
]
Task = Annotated[
    str | None, typer.Option(help="A fine-tuning preset, for files in that data set's layout.")
]
PairColumn = Annotated[str | None, typer.Option(help="The column of the second text.")]


def _files_and_settings(words: list[str], **flags: object) -> tuple[list[str], dict[str, object]]:
    from jaxemb.formats.sources import find_sources

    assignments = [word for word in words if re.match(r"[\w.]+=", word) and not Path(word).exists()]
    files = [word for word in words if word not in assignments]
    if not files:
        raise InputError("Name a file to read.")
    find_sources(files)
    given = {f"data.{key}": value for key, value in flags.items() if value}
    return files, given | arguments.settings(assignments)


def finetune(
    config: Annotated[
        str, typer.Argument(help="A YAML file, or a preset such as classification, ner or squad.")
    ],
    workdir: arguments.Workdir,
    overrides: arguments.Overrides = None,
) -> None:
    """Train a model for a task. Run again, the same command resumes.

    With seeds=5 it makes five runs, and prints the mean and spread of their scores.
    """
    from jaxemb.devices import hosts
    from jaxemb.tasks import finetune as job
    from jaxemb.tasks.seed_runs import Seeds

    rows = job.finetune(config, workdir, arguments.settings(overrides))
    if isinstance(rows, Seeds) and hosts.is_leader():
        shown = rows.with_summary()
        display.records([{key: row[key] for key in row if key != "folder"} for row in shown])


def evaluate(
    data: Data,
    model: arguments.Model,
    task: Annotated[
        str | None, typer.Option(help="word-similarity, analogies, or a fine-tuning preset.")
    ] = None,
    format: arguments.Format = None,
    column: arguments.Column = None,
    pair_column: PairColumn = None,
    label_column: arguments.LabelColumn = None,
    encoding: arguments.Encoding = None,
    pretokenized: arguments.Pretokenized = False,
    as_json: arguments.Json = False,
) -> None:
    """Score a model on its task, on word pairs or analogies, or as a language model.

    For word pairs and analogies, the model may also be a word2vec or GloVe file.
    CoVe is scored on sentence pairs: a table, or two aligned files with the source first.
    """
    columns = {
        "column": column,
        "pair_column": pair_column,
        "pretokenized": pretokenized,
        "label_column": label_column,
    }
    files, settings = _files_and_settings(data, format=format, encoding=encoding, **columns)
    from jaxemb.analysis.evaluation.evaluate import evaluate as evaluate_model

    scores = evaluate_model(files, model, settings, task=task)
    if as_json:
        print(json.dumps(scores))
        return
    headings = {"classes": "label", "sections": "section", "metrics": "metric"}
    parts = {heading: scores.pop(key, {}) for key, heading in headings.items()}
    display.table(scores.items())
    for heading, rows in parts.items():
        if rows:
            print()
            display.records([{heading: name, **row} for name, row in rows.items()])


def predict(
    inputs: Data,
    model: arguments.Model,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A .jsonl or .csv file. By default, print.")
    ] = None,
    task: Task = None,
    format: arguments.Format = None,
    column: arguments.Column = None,
    pair_column: PairColumn = None,
    encoding: arguments.Encoding = None,
    pretokenized: arguments.Pretokenized = False,
) -> None:
    """Give each input its label, tags, answer or mention clusters."""
    from jaxemb.formats.sources import find_sources
    from jaxemb.formats.writers.prediction_files import prediction_writer, write_json_lines
    from jaxemb.progress import say

    columns = {"column": column, "pair_column": pair_column, "pretokenized": pretokenized}
    files, settings = _files_and_settings(inputs, format=format, encoding=encoding, **columns)
    write = prediction_writer(output) if output and output != "-" else None
    from jaxemb.tasks.predict import predict_files

    is_shown = output is None and sys.stdout.isatty()
    predictions = predict_files(find_sources(files), model, settings, task, brief=is_shown)
    if write:
        write(predictions)
        say(f"Wrote {output}.")
    elif is_shown:
        _show(predictions)
    else:
        write_json_lines(sys.stdout.buffer, predictions)


def _show(predictions: Iterable[dict[str, object]]) -> None:
    rows = list(itertools.islice(predictions, _SHOWN + 1))
    display.records(rows[:_SHOWN])
    if len(rows) > _SHOWN:
        print("There is more. Use -o FILE for all of it.")
