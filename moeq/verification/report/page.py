"""The result of `verify` as one HTML page that needs no script and no other file.

Reports get passed on, so the page is built from named fields, none of which holds a local path.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from moeq.checkpoint.hub_cache import cached_origin
from moeq.display.verification import arithmetic_text, difference_text, sinks_text
from moeq.json_types import Json
from moeq.verification.report import charts
from moeq.verification.result import Figures
from moeq.version import __version__

LISTED_EXPERTS = 5
"""The number of worst experts that the page names."""
COPIED_KEYS = (
    "passed",
    "verdict",
    "scheme",
    "format",
    "backend",
    "text",
    "tokens",
    "weights_only",
    "texts",
    "first_tokens",
    "baseline",
    *Figures.__annotations__,
)
"""The keys of a result that go on the page as they are."""
MESSAGE_KEYS = ("problems", "warnings", "notes")


def render_report(result: Mapping[str, Any]) -> str:
    """Return the HTML page for a result of `verify`, as `--json` prints it, with or without `--quick`."""
    layers = result.get("layers") or []
    on_text = any("real_error" in layer for layer in layers)
    page = {key: result.get(key) for key in COPIED_KEYS}
    for key in MESSAGE_KEYS:
        page[key] = result.get(key) or []
    for key in ("checkpoint", "source"):
        page[key] = model_name(result[key]) if result.get(key) else None
    operands = result.get("arithmetic")
    page["arithmetic"] = operands and arithmetic_text(operands, result["engine"], result["hardware"])
    if layers:
        errors = _expert_errors(layers, on_text)
        page |= _summaries(layers, errors) | _pictures(layers, errors, on_text)
    return render_page("verification/report/page.html.jinja", page | {"layers": layers, "on_text": on_text})


def render_page(template: str, fields: Mapping[str, Any]) -> str:
    """Return the page of a template that extends frame.html.jinja, by its path in the package."""
    templates = Environment(
        loader=PackageLoader("moeq", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {one.__name__: one for one in (percent, significant, difference_text, sinks_text)}
    return templates.get_template(template).render(fields, version=__version__)


def model_name(model: str) -> str:
    """Return a model's Hub id, or else its folder's own name. A result gives a folder by its absolute path."""
    if origin := cached_origin(model):
        return origin[0]
    return Path(model).name if Path(model).is_absolute() else model


def _expert_errors(layers: list[Json], on_text: bool) -> np.ndarray:
    """Return each expert's relative error [layers, experts], measured on text if `on_text`, and else on random inputs.

    It is infinite where the output was not finite, and NaN where no token came to the expert. JSON has null for both.
    That means that no token came only on text, in a layer whose own error is finite.
    """
    rows = [layer["real_experts" if on_text else "experts"] for layer in layers]
    errors = np.full((len(rows), max(map(len, rows))), np.nan)
    for place, (layer, row) in enumerate(zip(layers, rows, strict=True)):
        null = np.nan if on_text and layer["real_error"] is not None else np.inf
        errors[place, : len(row)] = [null if error is None else _finite_or_inf(error) for error in row]
    return errors


def _finite_or_inf(value: float | None) -> float:
    return value if value is not None and math.isfinite(value) else math.inf


def _summaries(layers: list[Json], errors: np.ndarray) -> Json:
    """Return the figures that sum up all layers: the median and largest errors, and the worst experts."""
    by_size = sorted(_finite_or_inf(layer["relative_error"]) for layer in layers)
    cells = [(layers[row]["index"], expert, errors[row, expert]) for row, expert in np.argwhere(errors > 0)]
    return {
        "median_error": by_size[len(by_size) // 2],
        "largest_error": by_size[-1],
        "experts": sum(len(layer["experts"]) for layer in layers),
        "worst_experts": sorted(cells, key=lambda cell: -cell[2])[:LISTED_EXPERTS],
        "worst_of_layer": np.fmax.reduce(errors, axis=1),
    }


def _pictures(layers: list[Json], errors: np.ndarray, on_text: bool) -> dict[str, str]:
    """Return each of the page's charts as a `data:` URI, by its name in the template."""

    def column(key: str) -> list[float | None]:
        return [layer[key] for layer in layers]

    indexes = [layer["index"] for layer in layers]
    width = 5.4 if on_text else 11  # inches: on text, two charts share a row
    lines = {"Random inputs": column("relative_error"), "Worst expert": list(np.fmax.reduce(errors, axis=1))}
    if on_text:
        lines["Real inputs"] = column("real_error")
    with matplotlib.style.context(["default", charts.STYLE]):  # whatever the user's matplotlibrc says
        figures = {"heat_map": charts.heat_map(indexes, errors), "by_depth": charts.line_chart(indexes, lines, width)}
        if on_text:
            figures["routing"] = charts.line_chart(indexes, {"Changed": column("routing_changed")}, width)
        return {name: charts.data_uri(figure) for name, figure in figures.items()}


def percent(value: float | None) -> str:
    """Return a share as a percentage, to about three digits."""
    if value is None or not math.isfinite(value):
        return "not finite"
    return f"{value:.1%}" if 0.1 <= value < 100 else f"{100 * value:.3g}%"


def significant(value: float | None, digits: int = 3) -> str:
    """Return a number as text with the given count of significant digits."""
    if value is None or not math.isfinite(value):
        return "not finite"
    return f"{value:#.{digits}g}".rstrip(".")
