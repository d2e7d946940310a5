"""Matplotlib figures that show themselves in a notebook."""

import io
from typing import TYPE_CHECKING

from jaxemb.errors import needs_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def as_png(figure: "Figure") -> bytes:
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


def new_figure(width: float, height: float) -> "Figure":
    """Not through pyplot, which would keep it, so a notebook must be told how to show it."""
    with needs_extra("analysis"):
        from matplotlib.figure import Figure

    class ShownFigure(Figure):
        _repr_png_ = as_png

    return ShownFigure((width, height), dpi=110, layout="constrained")
