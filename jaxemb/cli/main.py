"""The `jaxemb` command: its subcommands, and how errors and warnings reach the terminal."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer

import jaxemb
from jaxemb.cache import cache_folder, trim
from jaxemb.cli import analysis, embed, language, tasks, train, vocab
from jaxemb.errors import JaxembError, JaxembWarning

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    embed.embed,
    train.pretrain,
    train.prepare,
    train.plan,
    train.profile,
    tasks.finetune,
    tasks.evaluate,
    tasks.predict,
    analysis.neighbors,
    analysis.senses,
    analysis.probe,
    language.fill_mask,
    language.surprisal,
    language.score,
    analysis.distill,
    analysis.morphemes,
    embed.export,
    vocab.tokenize,
):
    app.command()(command)
app.add_typer(vocab.app, name="vocab")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"jaxemb {jaxemb.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Contextual word embeddings in JAX and Flax."""


def _keep_compiled_programs() -> None:
    """So that a second start compiles nothing. A user's own settings win."""
    folder = cache_folder("compiled")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        trim()
    except OSError:
        return
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def main() -> None:
    format_others = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *where: Any, **more: Any) -> str:
        is_ours = issubclass(category, JaxembWarning)
        return (
            f"Warning: {message}\n" if is_ours else format_others(message, category, *where, **more)
        )

    warnings.formatwarning = format_warning
    try:
        _keep_compiled_programs()
        app(prog_name="jaxemb")
    except JaxembError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:  # such as a folder that may not be read
        sys.exit(f"Error: {error.filename or 'the system reports'}: {error.strerror or error}.")
    except Exception as error:
        from jaxemb.storage.paths import storage_failure

        if reason := storage_failure(error):
            sys.exit(f"Error: the bucket cannot be used: {reason}.")
        raise
