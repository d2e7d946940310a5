"""A word's senses as a plot, or as an HTML page. Users' text is never read as markup."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxemb.analysis.pictures import COLOURS
from jaxemb.formats.results import Figure, Table, concordance, escaped, marked, new_figure, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes


Rows = Sequence[dict[str, Any]]
_TYPICAL = 3
_MAPS_ACROSS = 4
_PLAIN: dict[str, Any] = {"parse_math": False, "va": "baseline", "fontsize": 9, "in_layout": False}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 52em; margin: 2em auto; padding: 0 1em }
.maps { position: relative; display: flex; flex-wrap: wrap; gap: 1em; margin-bottom: 7em }
figure { flex: 1 0 14em; align-self: end; margin: 0 }
.map { height: 22em; border: 1px solid #ccc }
.place { display: block; height: 0 }
.use { position: relative; display: block; width: 10px; height: 10px; border-radius: 50% }
.use:hover, .use:focus { outline: 2px solid black }
.said { display: none; position: absolute; top: 100%; left: 0; margin: .5em 0; background: white }
.use:hover + .said, .use:focus + .said { display: block; width: 100%; min-height: 4.5em }
.use:hover + .said { z-index: 1 }
.bar { display: inline-block; height: .8em; margin-right: .5em }
h2 { font-size: 1.1em }
td, th { padding-right: 1.5em }
"""


def _colour(sense: int) -> str:
    return COLOURS[(sense - 1) % len(COLOURS)]


def _grouped(rows: Rows, column: str) -> dict[Any, list[dict[str, Any]]]:
    groups: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(row.get(column), []).append(row)
    return groups


def _label(text: object, width: int) -> str:
    """One line, of no more than `width` characters."""
    line = " ".join(visible(str(text)).split())
    return line if len(line) <= width else f"…{line[1 - width :]}"


def _title(rows: Rows) -> str:
    forms = Counter(_label(row["word"].lower(), 30) for row in rows)
    shown = [f"“{form}”" for form, _ in forms.most_common(3)]
    return f"Uses of {', '.join(shown)}{', …' if len(forms) > 3 else ''}"


def _counted(uses: int) -> str:
    return "1 use" if uses == 1 else f"{uses:,} uses"


def _scatter(axes: "Axes", rows: Rows, colour: str | None = None) -> None:
    x, y = ([row[axis] for row in rows] for axis in "xy")
    colours = colour or [_colour(row["sense"]) for row in rows]
    axes.scatter(x, y, s=22, color=colours, alpha=0.75, linewidths=0)
    axes.set(xticks=[], yticks=[])


def _quote(axes: "Axes", x: float, y: float, row: dict[str, Any], width: int) -> None:
    """A use in its context, with the word in bold at `x`."""
    before, word, after = map(visible, concordance(row, width))
    axes.text(x, y, before, ha="right", **_PLAIN)
    bold = axes.text(x, y, _label(word, 30), weight="bold", **_PLAIN)
    axes.annotate(after, (1, y), xycoords=(bold, "data"), annotation_clip=False, **_PLAIN)


def plot_senses(rows: Rows) -> Figure:
    """A map of the uses, and beside it the most typical of each sense."""
    senses = _grouped(rows, "sense")
    figure = new_figure(10, max(4, 0.85 * len(senses)))
    axes, key = figure.subplots(1, 2, width_ratios=(4, 5))
    _scatter(axes, rows)
    axes.set_title(_title(rows), parse_math=False)
    axes.set_xlabel("first two principal components")
    for number, (sense, own) in enumerate(senses.items()):
        top = number * (_TYPICAL + 2)
        heading = f"Sense {sense}: {_counted(len(own))}"
        key.text(0, top, heading, color=_colour(sense), weight="bold", **_PLAIN)
        for line, row in enumerate(own[:_TYPICAL], top + 1):
            _quote(key, 0.45, line, row, 32)
    key.set(ylim=(max(len(senses), 3) * (_TYPICAL + 2) - 1, -1))
    key.axis("off")
    return figure


def plot_comparison(rows: Rows, shares: Rows, change: Rows) -> Figure:
    """A map for each corpus. Below, each sense's share of each, beside its most typical use."""
    corpora, senses = _grouped(rows, "corpus"), _grouped(shares, "sense")
    across = min(len(corpora), _MAPS_ACROSS)
    down = math.ceil(len(corpora) / across)
    lines = len(senses) * (len(corpora) + 1.5)
    heights = (down * min(3.2, 10 / across), 0.22 * lines)
    figure = new_figure(11, sum(heights) + 0.6)
    figure.suptitle(_title(rows), parse_math=False, weight="bold")
    above, below = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
    for number, (name, own) in enumerate(corpora.items(), 1):
        axes = above.add_subplot(down, across, number)
        _scatter(axes, rows, "#e4e4e4")  # All uses are drawn, so that the maps have one frame.
        _scatter(axes, own)
        title = f"{_label(name, 80 // across)}: {_counted(len(own))}"
        axes.set_title(title, parse_math=False, fontsize=10)
    if change:
        measures = (
            f"{row['measure'].upper()} {row['value']:.3f}"
            f" (noise {row['noise']:.3f}, p = {row['p']:.3f})"
            for row in change
        )
        above.supxlabel("        ".join(measures), fontsize=9, color="#444444")

    table = below.subplots()
    line = 0.0
    typical = {(row["sense"], row["corpus"]): row for row in reversed(rows)}
    for sense, own in senses.items():
        table.text(0.13, line, f"Sense {sense}", color=_colour(sense), weight="bold", **_PLAIN)
        for share in own:
            line += 1
            length = 0.16 * share["share"]
            table.text(0.12, line, _label(share["corpus"], 18), ha="right", **_PLAIN)
            table.barh(line - 0.2, [0.16, length], 0.75, 0.13, color=["#eeeeee", _colour(sense)])
            table.text(0.33, line, f"{share['share']:.0%}", ha="right", **_PLAIN)
            if use := typical.get((sense, share["corpus"])):
                _quote(table, 0.64, line, use, 44)
        line += 1.5
    table.set(xlim=(0, 1), ylim=(lines - 1, -1))
    table.axis("off")
    return figure


def page(rows: Rows, shares: Rows, change: Table) -> str:
    """It has no script, and its policy lets it run or fetch none."""
    title = escaped(_title(rows))
    return f"""<!doctype html>
<html><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>{title}</title><style>{_STYLE}</style></head>
<body><h1>{title}</h1><p>Each point is a use. Hover over one to read its sentence.</p>
<div class="maps">{_maps(rows)}</div>
{change._repr_html_() if change else ""}
{_typical_uses(rows, shares)}
</body></html>
"""


def _maps(rows: Rows) -> str:
    lows = {axis: min(row[axis] for row in rows) for axis in "xy"}
    highs = {axis: max(row[axis] for row in rows) for axis in "xy"}

    def fraction(row: dict[str, Any], axis: str) -> float:
        return float(0.04 + 0.9 * (row[axis] - lows[axis]) / (highs[axis] - lows[axis] or 1))

    def point(row: dict[str, Any]) -> str:
        place = f"left:{fraction(row, 'x'):.1%};top:{22 * (0.98 - fraction(row, 'y')):.2f}em"
        return (
            f'<div class="place"><span class="use" tabindex="0" style="{place};'
            f'background:{_colour(row["sense"])}"></span>'
            f'<p class="said">{marked(row, 150)}</p></div>\n'
        )

    return "".join(
        f"<figure><figcaption>{_named(name)}{_counted(len(own))}</figcaption>"
        f'<div class="map">{"".join(map(point, own))}</div></figure>'
        for name, own in _grouped(rows, "corpus").items()
    )


def _typical_uses(rows: Rows, shares: Rows) -> str:
    parts = []
    senses = _grouped(rows, "sense")
    for sense, own_shares in _grouped(shares, "sense").items():
        colour = _colour(sense)
        corpora = _grouped(senses[sense], "corpus")
        parts.append(f'<h2 style="color:{colour}">Sense {sense}</h2>')
        for share in own_shares:
            name = share.get("corpus")
            style = f"width:{share['share'] / 2:.1%};background:{colour}"
            items = "".join(f"<li>{marked(row, 150)}</li>" for row in corpora.get(name, [])[:5])
            parts.append(
                f'<p><span class="bar" style="{style}"></span>{_named(name)}'
                f"{share['share']:.0%}, {_counted(share['uses'])}</p><ul>{items}</ul>"
            )
    return "\n".join(parts)


def _named(corpus: object) -> str:
    return "" if corpus is None else f"<b>{escaped(str(corpus))}</b>: "
