"""Saving a Matplotlib figure or an HTML page."""

import warnings
from collections.abc import Callable
from pathlib import Path

from jaxemb.errors import InputError, warn
from jaxemb.formats.results import Figure
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import check_unused, new_file

_PICTURES = (".png", ".svg", ".pdf")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


def check_name(path: Name, has_page: bool) -> None:
    suffixes = (*_PICTURES, ".html") if has_page else _PICTURES
    if Path(path).suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in one of {', '.join(suffixes)}.")
    check_unused(path)


def save(path: Name, plot: Callable[[], Figure], page: Callable[[], str] | None = None) -> None:
    check_name(path, bool(page))
    with new_file(path) as temporary:
        if page and temporary.suffix.lower() == ".html":
            temporary.write_text(page(), "utf-8")
        else:
            _draw(plot(), temporary)


def _draw(figure: Figure, path: Path) -> None:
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
