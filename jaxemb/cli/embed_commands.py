"""Commands that use a finished model."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from jaxemb.cli import arguments
from jaxemb.errors import InputError
from jaxemb.inference.options import Attention, Combine, Layers, Pooling, Unit

if TYPE_CHECKING:
    from jaxemb.formats.embeddings import Embedding
    from jaxemb.inference.embed import EmbedOptions
    from jaxemb.inference.sentence_vectors import SentenceOptions

_SHOWN_TEXTS, _SHOWN_ROWS, _SHOWN_NUMBERS = 5, 30, 6


def _parse_layers(text: str) -> Layers:
    if text.lower() == "all":
        return "all"
    try:
        return (
            [int(part) for part in text.removesuffix(",").split(",")] if "," in text else int(text)
        )
    except ValueError:
        raise InputError(
            f"--layers takes a number, a list such as 0,4,8, or all; not '{text}'."
        ) from None


def _choose(
    words: "EmbedOptions", sentences: "SentenceOptions", wants_sentences: bool
) -> "EmbedOptions | SentenceOptions":
    """One of the two sets of flags, provided that none of the other set was given."""
    unused = words if wants_sentences else sentences
    given = [
        f"--{key}" for key, value in vars(unused).items() if value != getattr(type(unused), key)
    ]
    if given and wants_sentences:
        raise InputError(
            f"With --sentences or a .npy output, the model decides how a text becomes one vector."
            f" Leave out {given[0]}, or else write .h5, .parquet or .jsonl without --sentences."
        )
    if given:
        raise InputError(f"{given[0]} is for sentence vectors. Add --sentences.")
    return sentences if wants_sentences else words


def embed(
    inputs: arguments.Inputs,
    model: arguments.Model,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            help="A .h5, .parquet or .jsonl file; a .npy matrix of sentence vectors; or, ending in"
            " /, a folder of Parquet parts. Without it, a pipe gets JSON Lines and a terminal a"
            " short table.",
        ),
    ] = None,
    layers: Annotated[
        str | None,
        typer.Option(
            "--layers",
            "--layer",
            help="A layer, a list such as 0,4,8, or all. 0 is the input layer, and the default is"
            " -1, the last.",
        ),
    ] = None,
    combine: Annotated[
        Combine | None,
        typer.Option(help="Fold several layers into one vector. Without it, each is kept."),
    ] = None,
    pooling: Annotated[
        Pooling | None,
        typer.Option(
            help="How the vectors of subword pieces become that of a word or sentence. The default"
            " is mean, or for --unit sentence, a sentence model's own way."
        ),
    ] = None,
    unit: Annotated[
        Unit,
        typer.Option(
            help="What each vector stands for: a word, a subword piece or the whole text."
        ),
    ] = "word",
    sentences: Annotated[
        bool,
        typer.Option(
            "--sentences",
            help="One vector for each text, as sentence-transformers gives. -o X.npy implies it.",
        ),
    ] = False,
    normalize: Annotated[
        bool | None,
        typer.Option(help="Give sentence vectors unit length. By default, the model decides."),
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(help="For sentence vectors: a prompt's name, or text to put before each."),
    ] = None,
    pretokenized: arguments.Pretokenized = False,
    format: arguments.Format = None,
    column: arguments.Column = None,
    encoding: arguments.Encoding = None,
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"],
        typer.Option(help="float16 stores halves; bfloat16 also computes in half precision."),
    ] = "float32",
    attention: Annotated[
        Attention,
        typer.Option(
            help="The attention kernel. reference runs anywhere; fused needs a TPU or GPU."
        ),
    ] = "reference",
    warm_up: Annotated[
        str, typer.Option(help="A sentence for ELMo to read before each text.", show_default=False)
    ] = "",
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Resume an interrupted job from what it finished, in OUTPUT.partial/."
        ),
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace the output file even if embed did not write it."),
    ] = False,
    scheduler: arguments.Scheduler = None,
) -> None:
    """Give every word of a file a vector, or every text.

    Texts are numbered from 0, and each is stored with its words and their character offsets.
    The output appears only once it is whole. In Python, jaxemb.read_embeddings reads it.
    """
    from jaxemb.formats.reading import ReadOptions
    from jaxemb.formats.writers.vector_formats import write_jsonl
    from jaxemb.inference.embed import embed_options
    from jaxemb.inference.sentence_vectors import SentenceOptions
    from jaxemb.jobs.embed_file import EmbedJob
    from jaxemb.jobs.embedder import Embedder

    reading = ReadOptions(
        format=format, column=column, encoding=encoding, pretokenized=pretokenized
    )
    options = _choose(
        embed_options(
            None if layers is None else _parse_layers(layers), None, combine, pooling, unit
        ),
        SentenceOptions(normalize, prompt),
        sentences or (output or "").lower().endswith(".npy"),
    )
    embedder = Embedder(model, reading, options, dtype, attention, warm_up)
    if scheduler or (output or "").endswith("/"):
        if output in (None, "-"):
            raise InputError("--scheduler needs a folder for the parts: give -o.")
        if overwrite:
            raise InputError("--overwrite is for a file. Delete the folder, or choose another.")
        arguments.check_one_host("jaxemb embed -o FOLDER/")
        from jaxemb.jobs.embed_shards import embed_to_shards

        embed_to_shards(inputs, embedder, output, scheduler)
        return
    job = EmbedJob(inputs, embedder)
    if output not in (None, "-"):
        job.write(output, resume, overwrite)
    elif resume:
        raise InputError("--resume needs the output file: give -o.")
    elif output is None and sys.stdout.isatty():
        _show(job.results(limit=_SHOWN_TEXTS + 1))
    else:
        write_jsonl(sys.stdout.buffer, job.results())


def _show(results: Iterable["Embedding"]) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False)
    for result in list(results):
        if result.line == _SHOWN_TEXTS:
            console.print("There is more. Use -o FILE for all of it.")
            break
        console.print(f"line {result.line}: vectors of shape {result.vectors.shape}", style="bold")
        rows = result.vectors[-1] if result.vectors.ndim == 3 else result.vectors
        table = Table.grid(padding=(0, 2), pad_edge=True)
        for word, vector in zip(result.words[:_SHOWN_ROWS], rows, strict=False):
            label = word if word.isprintable() else ascii(word)
            table.add_row(
                label[:24], " ".join(f"{x:6.2f}" for x in vector[:_SHOWN_NUMBERS]) + " ..."
            )
        if len(rows) > _SHOWN_ROWS:
            table.add_row("...")
        console.print(table)


def export(
    model: Annotated[
        str,
        typer.Argument(
            help="A run, a saved model, a Hugging Face name or folder, or ELMo's files."
        ),
    ],
    output: Annotated[str, typer.Argument(help="A new folder, or for word2vec a new file.")],
    format: Annotated[
        Literal["jaxemb", "huggingface", "bilm", "word2vec"],
        typer.Option(
            help="jaxemb is the model alone, huggingface for transformers, and bilm for AllenNLP."
            " word2vec is for static vectors: text, or binary if the name ends in .bin."
        ),
    ] = "jaxemb",
) -> None:
    """Write a model for other tools, or a run's model without its optimizer."""
    from jaxemb.inference.model import load
    from jaxemb.progress import say
    from jaxemb.storage.writing import check_unused

    check_unused(output)
    load(model).save(output, format)
    say(f"Wrote {output}.")
