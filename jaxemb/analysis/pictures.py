"""Plots, and the one HTML page. In each, users' text stays text."""

import html
import io
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxemb.errors import InputError, needs_extra
from jaxemb.formats.results import concordance, marked
from jaxemb.storage.writing import check_unused, staged

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Rows = Sequence[dict[str, Any]]
PICTURES = (".png", ".svg", ".pdf")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_TYPICAL = 3
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 52em; margin: 2em auto; padding: 0 1em }
#map { position: relative; height: 26em; margin-bottom: 7em; border: 1px solid #ccc }
.use { position: absolute; width: 10px; height: 10px; margin: -5px; border-radius: 50% }
.use:hover, .use:focus { outline: 2px solid black }
.said { display: none; position: absolute; top: 100%; margin: .5em 0; background: white }
.use:hover + .said, .use:focus + .said { display: block; width: 100%; min-height: 4.5em }
.use:hover + .said { z-index: 1 }
h2 { font-size: 1.1em }
"""


def _colour(sense: int) -> str:
    return _COLOURS[(sense - 1) % len(_COLOURS)]


def _figure(width: float, height: float) -> "Figure":
    with needs_extra("analysis"):
        from matplotlib.figure import Figure

    class ShownFigure(Figure):
        """Not through pyplot, which would keep it, so a notebook must be told how to show it."""

        def _repr_png_(self) -> bytes:
            self.savefig(picture := io.BytesIO(), format="png")
            return picture.getvalue()

    return ShownFigure((width, height), dpi=110, layout="constrained")


def plot_senses(rows: Rows) -> "Figure":
    sizes = Counter(row["sense"] for row in rows)
    figure = _figure(10, max(4, 0.85 * len(sizes)))
    axes, key = figure.subplots(1, 2, width_ratios=(4, 5))
    plain = {"parse_math": False, "va": "center", "fontsize": 9}
    for sense, size in sizes.items():
        own, top = [row for row in rows if row["sense"] == sense], (sense - 1) * (_TYPICAL + 2)
        points = [[row[axis] for row in own] for axis in "xy"]
        axes.scatter(*points, s=22, color=_colour(sense), alpha=0.75, linewidths=0)
        title = f"Sense {sense}: {size:,} use{'s' * (size > 1)}"
        key.text(0, top, title, color=_colour(sense), weight="bold", **plain)
        for line, row in enumerate(own[:_TYPICAL], top + 1):
            key.text(0, line, "".join(concordance(row, 36)), in_layout=False, **plain)
    axes.set_title(f"Uses of “{rows[0]['word'].lower()}”", parse_math=False)
    axes.set(xticks=[], yticks=[], xlabel="first two principal components")
    key.set(ylim=(max(len(sizes), 3) * (_TYPICAL + 2) - 1, -1))
    key.axis("off")
    return figure


def plot_layers(rows: Rows, metric: str, title: str) -> "Figure":
    figure = _figure(5, 3.2)
    axes, layers = figure.subplots(), [row["layer"] for row in rows]
    axes.plot(layers, [row[metric] for row in rows], "o-", color=_COLOURS[0], label="probe")
    axes.axhline(rows[0]["baseline"], color="grey", linestyle="--", linewidth=1, label="baseline")
    axes.set(title=title, xlabel="layer", ylabel=metric, xticks=layers)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def senses_page(rows: Rows) -> str:
    """It has no script, and its policy lets it run or fetch none."""

    def percent(axis: str) -> list[float]:
        low, high = (end(row[axis] for row in rows) for end in (min, max))
        return [4 + 92 * (row[axis] - low) / (high - low or 1) for row in rows]

    points = "\n".join(
        f'<span class="use" tabindex="0" style="left:{x:.1f}%;top:{100 - y:.1f}%;'
        f'background:{_colour(row["sense"])}"></span><p class="said">{marked(row, 150)}</p>'
        for row, x, y in zip(rows, percent("x"), percent("y"), strict=True)
    )
    lists = []
    for sense, size in Counter(row["sense"] for row in rows).items():
        typical = [f"<li>{marked(row, 150)}</li>" for row in rows if row["sense"] == sense][:5]
        heading = f'<h2 style="color:{_colour(sense)}">Sense {sense}: {size:,} use(s)</h2>'
        lists.append(f"{heading}<ul>{''.join(typical)}</ul>")
    title = f"Uses of “{html.escape(rows[0]['word'].lower())}”"
    return f"""<!doctype html>
<html><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>{title}</title><style>{_STYLE}</style></head>
<body><h1>{title}</h1><p>Each point is a use. Hover over one to read its sentence.</p>
<div id="map">{points}</div>
{"".join(lists)}
</body></html>
"""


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
    with staged(path) as temporary:
        if page and temporary.suffix.lower() == ".html":
            temporary.write_text(page(), "utf-8", "backslashreplace")
        else:
            plot().savefig(temporary)
