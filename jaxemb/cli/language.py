"""Commands that ask a language model what it expects."""

from typing import Annotated

import typer

import jaxemb
from jaxemb.cli import arguments, display

Top = Annotated[int, typer.Option(help="How many to give.")]


def fill_mask(
    text: Annotated[str, typer.Argument(help="With [MASK] in the place of a word.")],
    model: arguments.Model,
    top: Top = 5,
    as_json: arguments.Json = False,
) -> None:
    """Guess a masked word."""
    display.result(jaxemb.fill_mask(text, model, top=top), as_json)


def surprisal(
    text: Annotated[str, typer.Argument(help="A sentence.")],
    model: arguments.Model,
    pretokenized: arguments.Pretokenized = False,
    as_json: arguments.Json = False,
) -> None:
    """Give each word's surprisal, in bits, under GPT-2 or ELMo."""
    display.result(jaxemb.surprisal(text.split() if pretokenized else text, model), as_json)
