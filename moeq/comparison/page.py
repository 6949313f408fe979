"""The result of `compare` as one HTML page that needs no script and no other file, and holds no local path."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import matplotlib.style

from moeq.display.comparison import layer_rows, ranking_rows
from moeq.display.verification import arithmetic_text
from moeq.verification.report import charts
from moeq.verification.report.page import model_name, render_page


def render_comparison(result: Mapping[str, Any]) -> str:
    """Return the HTML page for a result of `compare`, as `--json` prints it."""
    checkpoints = [
        {
            "checkpoint": one["name"],
            "source": model_name(one["source"]),
            "format": one["format"],
            "computed": arithmetic_text(one["arithmetic"], one["engine"], one["hardware"]),
        }
        for one in result["checkpoints"]
    ]
    texts = [
        {"name": text["text"], "ranking": ranking_rows(result, text), "layers": layer_rows(text), "chart": _chart(text)}
        for text in result["texts"]
    ]
    fields = {"checkpoints": checkpoints, "texts": texts, "notes": result["notes"]}
    return render_page("comparison/page.html.jinja", fields)


def _chart(text: Mapping[str, Any]) -> str:
    layers = sorted(text["layers"], key=itemgetter("index"))
    lines = {row["name"]: [layer["errors"].get(row["name"]) for layer in layers] for row in text["ranking"]}
    with matplotlib.style.context(["default", charts.STYLE]):
        return charts.data_uri(charts.line_chart([layer["index"] for layer in layers], lines, width=11))
