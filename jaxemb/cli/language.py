"""Commands that ask a language model what it expects."""

from typing import Annotated

import typer

import jaxemb
from jaxemb.cli import arguments, display

Top = Annotated[int, typer.Option(help="How many to give.")]
WarmUp = Annotated[str, typer.Option(help="A sentence that ELMo reads before each text.")]


def fill_mask(
    text: Annotated[str, typer.Argument(help="With [MASK] in the place of a word.")],
    model: arguments.Model,
    top: Top = 5,
    as_json: arguments.Json = False,
    target: Annotated[
        list[str] | None, typer.Option(help="A word to score in place of the likeliest. Repeat it.")
    ] = None,
) -> None:
    """Guess a masked word."""
    display.result(jaxemb.fill_mask(text, model, top=top, targets=target), as_json)


def surprisal(
    text: Annotated[str, typer.Argument(help="A sentence.")],
    model: arguments.Model,
    pretokenized: arguments.Pretokenized = False,
    as_json: arguments.Json = False,
    warm_up: WarmUp = "",
) -> None:
    """Give each word's bits under a causal model or ELMo."""
    loaded = jaxemb.load(model, warm_up=warm_up)
    display.result(jaxemb.surprisal(text.split() if pretokenized else text, loaded), as_json)


def score(
    inputs: arguments.Inputs,
    model: arguments.Model,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A .jsonl or .csv file. By default, print.")
    ] = None,
    prefix: Annotated[
        str | None, typer.Option(help="Text that is read before each, and not scored.")
    ] = None,
    whole_words: Annotated[
        bool, typer.Option("--whole-words", help="Also mask the rest of each piece's word.")
    ] = False,
    warm_up: WarmUp = "",
    format: arguments.Format = None,
    column: arguments.Column = None,
    encoding: arguments.Encoding = None,
    pretokenized: arguments.Pretokenized = False,
    as_json: arguments.Json = False,
) -> None:
    """Give each text its bits under a causal or masked model, or ELMo. Fewer is likelier."""
    from jaxemb.formats.predictions import prediction_writer
    from jaxemb.formats.sources import ReadOptions, find_sources, read_texts
    from jaxemb.progress import say

    write = prediction_writer(output) if output else None
    reading = ReadOptions(**arguments.reading(format, column, encoding, pretokenized))
    texts = [text for source in find_sources(inputs) for text in read_texts(source, reading)]
    loaded = jaxemb.load(model, warm_up=warm_up)
    rows = jaxemb.score(texts, loaded, prefix=prefix, whole_words=whole_words, progress=True)
    if write:
        write(rows)
        say(f"Wrote {output}.")
    else:
        display.result(rows, as_json)
