"""The plot of a probe, and saving any picture."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxemb.errors import InputError, warn
from jaxemb.formats.results import new_figure
from jaxemb.storage.writing import check_unused, new_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Rows = Sequence[dict[str, Any]]
PICTURES = (".png", ".svg", ".pdf")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


def plot_layers(rows: Rows, metric: str, title: str) -> "Figure":
    figure = new_figure(5, 3.2)
    axes, layers = figure.subplots(), [row["layer"] for row in rows]
    axes.plot(layers, [row[metric] for row in rows], "o-", color=COLOURS[0], label="probe")
    axes.axhline(rows[0]["baseline"], color="grey", linestyle="--", linewidth=1, label="baseline")
    axes.set(title=title, xlabel="layer", ylabel=metric, xticks=layers)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def check_name(path: str | os.PathLike[str], has_page: bool) -> None:
    suffixes = (*PICTURES, *[".html"] * has_page)
    if Path(path).suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in one of {', '.join(suffixes)}.")
    check_unused(path)


def save(
    path: str | os.PathLike[str],
    plot: Callable[[], "Figure"],
    page: Callable[[], str] | None = None,
) -> None:
    check_name(path, bool(page))
    with new_file(path) as temporary:
        if page and temporary.suffix.lower() == ".html":
            temporary.write_text(page(), "utf-8")
        else:
            _draw(plot(), temporary)


def _draw(figure: "Figure", path: Path) -> None:
    """Warns once of the letters that the font lacks, where Matplotlib warns of each."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph ")
        figure.savefig(path)
    others = [each for each in caught if not str(each.message).startswith("Glyph ")]
    for each in others:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    if len(others) < len(caught):
        warn(
            "The font lacks some of the letters, which are drawn as boxes. Save a .html page, or"
            " name a font that has them in Matplotlib's font.family."
        )
