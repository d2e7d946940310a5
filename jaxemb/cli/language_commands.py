"""Commands that ask a language model what it expects."""

import os
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any

import typer

import jaxemb
from jaxemb.cli import arguments, display

Top = Annotated[int, typer.Option(help="How many to give.")]
WarmUp = Annotated[
    str, typer.Option(help="A sentence that ELMo reads before each text, in place of its own.")
]
Output = Annotated[
    str | None, typer.Option("--output", "-o", help="A .jsonl or .csv file. By default, print.")
]


def fill_mask(
    text: Annotated[
        str, typer.Argument(help="A text with [MASK] in the place of a word, or a file of them.")
    ],
    model: arguments.Model,
    top: Top = 5,
    as_json: arguments.Json = False,
    target: Annotated[
        list[str] | None, typer.Option(help="A word to score in place of the likeliest. Repeat it.")
    ] = None,
    output: Output = None,
    format: arguments.Format = None,
    column: arguments.Column = None,
    encoding: arguments.Encoding = None,
) -> None:
    """Guess a masked word."""
    give = _destination(output, as_json)
    reading = arguments.reading(format, column, encoding, False)
    texts = jaxemb.read_texts(text, **reading) if _names_files(text) else text
    give(jaxemb.fill_mask(texts, model, top=top, targets=target))


def surprisal(
    text: Annotated[
        str, typer.Argument(help="A sentence, or a file of them. - is standard input.")
    ],
    model: arguments.Model,
    pretokenized: arguments.Pretokenized = False,
    as_json: arguments.Json = False,
    warm_up: WarmUp = "",
    output: Output = None,
    format: arguments.Format = None,
    column: arguments.Column = None,
    encoding: arguments.Encoding = None,
) -> None:
    """Give each word's bits under a causal model or ELMo."""
    give = _destination(output, as_json)
    is_file = _names_files(text)
    given: Any = text.split() if pretokenized else text
    if is_file:
        # As a table, since a plain list of texts of one word each is the words of one text.
        texts = jaxemb.read_texts(text, **arguments.reading(format, column, encoding, pretokenized))
        given = [{"text": each} for each in texts]
    give(jaxemb.surprisal(given, jaxemb.load(model, warm_up=warm_up), progress=is_file))


def score(
    inputs: arguments.Inputs,
    model: arguments.Model,
    output: Output = None,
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
    give = _destination(output, as_json)
    texts = jaxemb.read_texts(inputs, **arguments.reading(format, column, encoding, pretokenized))
    loaded = jaxemb.load(model, warm_up=warm_up)
    give(jaxemb.score(texts, loaded, prefix=prefix, whole_words=whole_words, progress=True))


def _names_files(argument: str) -> bool:
    """An ending such as .txt counts too, so that a misspelt file is an error and not a text."""
    from jaxemb.formats.decoding import STDIN
    from jaxemb.formats.readers import FORMATS
    from jaxemb.storage.paths import is_remote

    known = {".txt", *(suffix for layout in FORMATS for suffix in layout.suffixes)}
    suffixes = PurePath(argument.lower()).suffixes[-2:]  # the last may be a compression's
    looks_like_a_file = argument == STDIN or is_remote(argument) or not known.isdisjoint(suffixes)
    return looks_like_a_file or os.path.lexists(argument)


def _destination(output: str | None, as_json: bool) -> Callable[[list[dict[str, Any]]], None]:
    """What gives the user the rows. The file's name is checked now, before the work."""
    from jaxemb.formats.writers.prediction_files import prediction_writer
    from jaxemb.progress import say

    if not output:
        return lambda rows: display.result(rows, as_json)
    write = prediction_writer(output)

    def write_and_say(rows: list[dict[str, Any]]) -> None:
        write(rows)
        say(f"Wrote {output}.")

    return write_and_say
