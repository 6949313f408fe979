"""The result of `verify` as one HTML page that needs no script and no other file."""

import math
from collections.abc import Iterable
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from moeq.checkpoint.location import cached_origin
from moeq.verification.charts import Row, Series, heat_map, is_number, line_chart, percent, severity
from moeq.version import __version__

Json = dict[str, Any]
TEMPLATE = Path(__file__).with_name("report.html")
LISTED_EXPERTS = 5
LISTED_MESSAGES = 10
FACTS = ("checkpoint", "source", "scheme", "format", "backend")


def render_report(result: Json) -> str:
    """`result` is what `verify --json` prints, with or without `--quick`."""
    layers, full = result.get("layers") or [], bool(result.get("tokens"))
    rows = [_row(layer, full) for layer in layers]
    body = [_messages("Problems", result.get("problems")), _figures(result, rows, full)]
    if any(row.errors for row in rows):
        inputs = "the tokens that the source routed to it" if full else "random inputs"
        caption = f"How far each expert's output is from the source's, relative to its size, on {inputs}."
        body += [_section("Error by layer and expert", caption, heat_map(rows) + _worst_experts(rows))]
    if layers:
        body += [_by_depth(layers, rows, full)]
    body += [_messages("Notes", result.get("notes")), _layer_table(layers, rows, full)]
    known = {key: _shareable(str(result[key])) for key in FACTS if result.get(key)}
    facts = "".join(f"<dt>{key.capitalize()}</dt><dd>{_text(value)}</dd>" for key, value in known.items())
    return Template(TEMPLATE.read_text("utf-8")).substitute(
        name=_text(Path(known.get("checkpoint", "")).name),
        verdict="Passed" if result["passed"] else "Failed",
        summary=_summary(result, full),
        facts=facts,
        body="\n".join(filter(None, body)),
        version=__version__,
    )


def _row(layer: Json, full: bool) -> Row:
    """JSON has no infinity, so null stands for it, as well as for an expert that no token came to."""
    errors = layer["real_experts" if full else "experts"]
    if not full or layer["real_error"] is None:
        errors = [math.inf if error is None else error for error in errors]
    return Row(layer["index"], errors)


def _shareable(model: str) -> str:
    """Reports get passed on, so a folder is known by its Hub id or its name, and not by its path."""
    if origin := cached_origin(model):
        return origin[0]
    return Path(model).name if Path(model).is_absolute() else model


def _text(value: object) -> str:
    """A path may hold bytes that are not UTF-8."""
    return escape(str(value).encode(errors="replace").decode())


def _summary(result: Json, full: bool) -> str:
    count = len(result.get("problems") or [])
    found = "No check failed." if result["passed"] else f"{count} problem{'s' * (count != 1)} found."
    if not result.get("layers"):
        return f"{found} No layer was compared with its source."
    if not full:
        return f"{found} The layers were checked one by one; the whole model was not run."
    activations = ", with activations left unquantized" if result.get("weights_only") else ""
    text = _text(result.get("text", "text"))
    return f"{found} Both models were run on {result['tokens']:,} tokens of {text}{activations}."


def _section(title: str, caption: str, content: str) -> str:
    return f"<section><h2>{title}</h2><p class=muted>{caption}</p>{content}</section>"


def _messages(title: str, messages: list[str] | None) -> str:
    if not messages:
        return ""

    def listed(some: list[str]) -> str:
        return "<ul>" + "".join(f"<li>{_text(message)}</li>" for message in some) + "</ul>"

    first, rest = messages[:LISTED_MESSAGES], messages[LISTED_MESSAGES:]
    more = f"<details><summary>{len(rest)} more</summary>{listed(rest)}</details>" if rest else ""
    return f"<section class={title.lower()}><h2>{title}</h2>{listed(first)}{more}</section>"


def _figure(value: float | None, digits: int = 3) -> str:
    return f"{value:#.{digits}g}".rstrip(".") if value is not None and is_number(value) else "not finite"


def _figures(result: Json, rows: list[Row], full: bool) -> str:
    if full:
        spread = f"± {_figure(result['kl_standard_error'], 2)} nats a token"
        tiles = [
            ("KL from the source", _figure(result["kl"]), spread),
            ("KL, 99th percentile", _figure(result["kl_p99"]), "one token in 100 is worse"),
            ("Top-1 agreement", percent(result["top1_agreement"]), "same likeliest token"),
            ("Perplexity", _figure(result["perplexity"], 4), f"source: {_figure(result['source_perplexity'], 4)}"),
            ("Routing changed", percent(result["routing_changed"]), "of the experts chosen"),
        ]
    elif rows:
        errors = sorted((layer["relative_error"] for layer in result["layers"]), key=severity)
        tiles = [
            ("Median layer error", percent(errors[len(errors) // 2]), "on random inputs"),
            ("Largest layer error", percent(errors[-1]), "on random inputs"),
            ("Experts", f"{sum(len(row.errors) for row in rows):,}", f"in {len(rows)} layers"),
        ]
    else:
        return ""
    cells = (f"<div><span>{name}</span><b>{value}</b><span>{note}</span></div>" for name, value, note in tiles)
    return f"<div class=figures>{''.join(cells)}</div>"


def _worst_experts(rows: list[Row]) -> str:
    cells = [(error, row.index, expert) for row in rows for expert, error in row.measured]
    worst = sorted(cells, key=lambda cell: -severity(cell[0]))[:LISTED_EXPERTS]
    named = (f"layer {_text(index)}, expert {expert} ({percent(error)})" for error, index, expert in worst if error)
    return f"<p class=muted>Largest: {listed}.</p>" if (listed := "; ".join(named)) else ""


def _by_depth(layers: list[Json], rows: list[Row], full: bool) -> str:
    def series(name: str, key: str) -> Series:
        return Series(name, [layer.get(key) for layer in layers])

    indexes = [row.index for row in rows]
    random, worst = series("Random inputs", "relative_error"), Series("Worst expert", [row.worst for row in rows])
    errors = [series("Real inputs", "real_error"), worst, random] if full else [random, worst]
    caption = "Each layer's own error: its experts and the source's are given the same inputs."
    sections = [_section("Error by depth", caption, line_chart(indexes, errors, full))]
    if full:
        caption = "The share of the source's choices of expert that errors in earlier layers changed."
        chart = line_chart(indexes, [series("Changed", "routing_changed")], full)
        sections.append(_section("Routing by depth", caption, chart))
    return f"<div class=pair>{''.join(sections)}</div>"


def _layer_table(layers: list[Json], rows: list[Row], full: bool) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"

    if not layers:
        return ""
    columns = {"Error, random inputs": "relative_error"}
    columns |= {"Error, real inputs": "real_error", "Routing changed": "routing_changed"} if full else {}
    lines = [line("th", ["Layer", "Scheme", *columns, "Worst expert"])]
    for layer, row in zip(layers, rows, strict=True):
        figures = [percent(layer.get(key)) for key in columns.values()]
        worst = percent(row.worst) if row.measured else ""
        lines.append(line("td", [_text(layer["name"]), _text(layer.get("scheme", "")), *figures, worst]))
    return f"<details><summary>Every layer</summary><div class=scroll><table>{''.join(lines)}</table></div></details>"
