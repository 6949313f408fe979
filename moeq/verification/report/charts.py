"""The report's heat map and line charts, as matplotlib figures."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

GREY = "#7d8696"
"""The colour of the charts' text and rules, which can be read on a light page and on a dark one."""
STYLE = {
    "text.color": GREY,
    "axes.labelcolor": GREY,
    "axes.edgecolor": GREY,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "grid.color": GREY,
    "grid.alpha": 0.3,
    "font.size": 9,
    "text.parse_math": False,  # a label may be a checkpoint's name
    "savefig.transparent": True,
    "svg.hashsalt": "moeq",  # the same result gives the same page
}
SHADES = colormaps["YlGnBu"].with_extremes(bad="none")
MARKS = {"exact": "#c4c9d2", "no tokens came": "#b8905a", "not finite": "#d4213d"}
"""The colours of the heat map's cells that have no place on its scale, by their labels."""
NARROWEST_RANGE = 1.5
"""The least ratio between the ends of the heat map's scale, so that errors which are all alike also look alike."""
WIDEST_RANGE = 1000
"""The greatest ratio between the ends of the heat map's scale."""
PERCENT = FuncFormatter(lambda share, _: f"{100 * share:.3g}%")


def heat_map(layers: Sequence[int], errors: np.ndarray) -> Figure:
    """Draw the error of each expert in each layer. `errors` is [layers, experts], with NaN where no token came."""
    figure = Figure((11, min(1.5 + 0.12 * len(layers), 6)), layout="constrained")
    axes = figure.subplots()
    draw_cells = partial(axes.imshow, aspect="auto", interpolation="none")
    on_scale = np.ma.masked_where(~(np.isfinite(errors) & (errors > 0)), errors)
    if on_scale.count():
        low, high = _shaded_range(on_scale.min(), on_scale.max())
        image = draw_cells(on_scale, cmap=SHADES, norm=LogNorm(low, high))
        bar = figure.colorbar(image, ticks=np.geomspace(low, high, 5), format=PERCENT, pad=0.015, fraction=0.03)
        bar.minorticks_off()
    keys = []
    off_scale = {"exact": errors == 0, "no tokens came": np.isnan(errors), "not finite": np.isinf(errors)}
    for label, marked in off_scale.items():
        if marked.any():
            draw_cells(np.ma.masked_where(~marked, marked), cmap=ListedColormap([MARKS[label]]))
            keys.append(Patch(color=MARKS[label], label=label))
    if keys:
        figure.legend(handles=keys, loc="outside lower left", ncols=len(keys))
    rows = range(0, len(layers), math.ceil(len(layers) / 16))
    axes.set_yticks(rows, [str(layers[row]) for row in rows])
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    axes.set(xlabel="expert", ylabel="layer")
    return figure


def _shaded_range(smallest: float, largest: float) -> tuple[float, float]:
    low = max(smallest, largest / WIDEST_RANGE)
    widening = math.sqrt(max(1, NARROWEST_RANGE * low / largest))
    return low / widening, largest * widening


def line_chart(layers: Sequence[int], lines: Mapping[str, Sequence[float | None]], width: float) -> Figure:
    """Draw lines of percentages against the layers' numbers. A value that is not finite breaks its line."""
    figure = Figure((width, 2.4), layout="constrained")
    axes = figure.subplots()
    for values in lines.values():
        axes.plot(layers, np.array(values, float), marker="o", markersize=3, clip_on=False)
    axes.set(xlabel="layer", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    if len(lines) > 1:
        figure.legend(axes.lines, list(lines), loc="outside lower left", ncols=min(len(lines), 4))
    return figure


def data_uri(figure: Figure) -> str:
    """Return a figure as an SVG in a `data:` URI, which a page can show with no other file."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
