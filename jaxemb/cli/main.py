"""The `jaxemb` command: its subcommands, and how errors and warnings reach the terminal."""

import re
import sys
import warnings
from typing import Annotated, Any

import typer

import jaxemb
from jaxemb.cli import (
    analysis_commands,
    arguments,
    embed_commands,
    language_commands,
    pair_commands,
    task_commands,
    train_commands,
    vocab_commands,
)
from jaxemb.cli.help_examples import epilog
from jaxemb.cli.stopping import stopping_on_signals
from jaxemb.errors import JaxembError, JaxembWarning, printable
from jaxemb.storage.cache import enable_compilation_cache

_ONE_HOST_COMMANDS = ("prepare", "distill", "export", "vocab")

app = typer.Typer(
    add_completion=False,
    epilog=epilog("jaxemb"),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    embed_commands.embed,
    train_commands.pretrain,
    train_commands.prepare,
    train_commands.plan,
    train_commands.profile,
    task_commands.finetune,
    task_commands.evaluate,
    task_commands.predict,
    pair_commands.search,
    pair_commands.mine_negatives,
    pair_commands.align,
    pair_commands.bertscore,
    analysis_commands.neighbors,
    analysis_commands.senses,
    analysis_commands.change,
    analysis_commands.probe,
    language_commands.fill_mask,
    language_commands.surprisal,
    language_commands.score,
    analysis_commands.distill,
    analysis_commands.morphemes,
    embed_commands.export,
    vocab_commands.tokenize,
):
    name = command.__name__.replace("_", "-")
    # Left to itself, the list of commands would cut a long first sentence short.
    summary = re.split(r"(?<=[.?])\s", command.__doc__ or "")[0]
    register = app.command(name, short_help=summary, epilog=epilog(name))
    register(arguments.with_reading_flags(command))
app.add_typer(vocab_commands.app, name="vocab", epilog=epilog("vocab"))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"jaxemb {jaxemb.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Contextual word embeddings in JAX and Flax: embed, fine-tune and pre-train.

    A model is a Hugging Face name or a folder. An input is a file, a folder or a glob of text,
    tables or tagged sentences. Results go to standard output, and progress to standard error.

    `jaxemb COMMAND --help` explains a command, with examples.
    """
    if context.invoked_subcommand in _ONE_HOST_COMMANDS:
        arguments.check_one_host(f"jaxemb {context.invoked_subcommand}")


def main() -> None:
    format_others = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *where: Any, **more: Any) -> str:
        if issubclass(category, JaxembWarning):
            return f"Warning: {message}\n"
        return printable(format_others(message, category, *where, **more))

    warnings.formatwarning = format_warning
    try:
        with stopping_on_signals():
            enable_compilation_cache()
            app(prog_name="jaxemb")
    except Exception as error:
        if message := _message_for(error):
            sys.exit(printable(f"Error: {message}"))
        raise


def _message_for(error: Exception) -> str | None:
    """One line for the user, or None for a bug in jaxemb, which gets its traceback."""
    from jaxemb.storage.paths import storage_failure

    if isinstance(error, JaxembError):
        return str(error)
    if isinstance(error, OSError):  # such as a folder that may not be read
        return f"{error.filename or 'the system reports'}: {error.strerror or error}."
    reason = storage_failure(error)
    return reason and f"the bucket cannot be used: {reason}."
