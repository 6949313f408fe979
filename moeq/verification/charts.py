"""The report's heat map and line charts, as HTML and SVG. Their colours are in report.html."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

SHADES = 8
NARROWEST_RANGE = 1.5
"""The shades span at least this ratio, so that errors which are all alike also look alike."""
WIDEST_RANGE = 1000
MAP_HEIGHT = 290
"""In pixels. Rows share it, within limits."""


def is_number(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def severity(error: float | None) -> float:
    return error if error is not None and is_number(error) else math.inf


def percent(value: float | None) -> str:
    if value is None or not is_number(value):
        return "not finite"
    return f"{value:.1%}" if 0.1 <= value < 100 else f"{100 * value:.3g}%"


@dataclass(frozen=True)
class Row:
    """A layer's error for each expert; None where no token came."""

    index: int
    errors: Sequence[float | None]

    @property
    def measured(self) -> list[tuple[int, float]]:
        return [(expert, error) for expert, error in enumerate(self.errors) if error is not None]

    @property
    def worst(self) -> float | None:
        return max((error for _, error in self.measured), key=severity, default=None)


@dataclass(frozen=True)
class Series:
    name: str
    values: Sequence[float | None]


def heat_map(rows: Sequence[Row]) -> str:
    errors = [error for row in rows for error in row.errors]
    edges = _shade_edges([error for error in errors if error and is_number(error)])
    inner = edges[1:-1]

    def shade(error: float | None) -> str:
        if error is None:
            return "unused"
        return "broken" if not is_number(error) else f"s{bisect_right(inner, error)}" if error else "exact"

    width = max(len(row.errors) for row in rows)
    height = min(max(MAP_HEIGHT // len(rows), 6), 26)
    lines = []
    for place, row in enumerate(rows):
        cells = "".join(
            f'<i class={shade(error)} title="layer {row.index:d}, expert {expert}: '
            f'{"no tokens" if error is None else percent(error)}"></i>'
            for expert, error in enumerate(row.errors)
        )
        label = "" if place % _stride(16 / height) else f"{row.index:d}"
        lines.append(f'<div><span>{label}</span><p style="flex:{len(row.errors) / width:.4f}">{cells}</p></div>')
    step = 1 << max(0, math.ceil(math.log2(width / 16)))
    ticks = "".join(f"<i>{'' if expert % step else f'<b>{expert}</b>'}</i>" for expert in range(width))
    special = {"exact": "exact", "unused": "no tokens came", "broken": "not finite"}
    used = set(map(shade, errors))
    keys = "".join(f"<span><i class={kind}></i>{name}</span>" for kind, name in special.items() if kind in used)
    scale = "".join(f"<i class=s{at}><b>{percent(edge)}</b></i>" for at, edge in enumerate(edges[:-1]))
    scale = f"<p class=scale>{scale}<i><b>{percent(edges[-1])}</b></i></p>" if edges else ""
    return (
        f'<div class=scroll><div class="map{" gaps" * (width <= 128 and height >= 10)}" style="--row:{height}px" '
        f'role=img aria-label="Error of {width} experts in each of {len(rows)} layers">{"".join(lines)}'
        f"<div class=ticks><span></span><p>{ticks}</p></div></div></div>"
        f"<div class=legend><span>Layers run down, experts across.</span>{keys}{scale}</div>"
    )


def _shade_edges(errors: list[float]) -> list[float]:
    """Evenly spaced in ratio, from the smallest error to the largest."""
    if not errors:
        return []
    low = max(min(errors), max(errors) / WIDEST_RANGE)
    widening = math.sqrt(max(1, NARROWEST_RANGE * low / max(errors)))
    low, high = low / widening, max(errors) * widening
    return [low * (high / low) ** (at / SHADES) for at in range(SHADES + 1)]


def _round_step(least: float) -> float:
    """The smallest of 1, 2 and 5 times a power of ten that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _stride(least: float) -> int:
    return round(_round_step(max(least, 1)))


def line_chart(indexes: Sequence[int], series: Sequence[Series], half_width: bool) -> str:
    """Shares, from zero, against the layers' numbers. A value that is not finite breaks its line."""
    width, height, left, top, bottom = 520 if half_width else 1070, 180, 50, 8, 22
    largest = max((value for line in series for value in line.values if value and is_number(value)), default=0.01)
    step = _round_step(largest / 5)
    steps, radius = math.ceil(largest / step), 2.5 if len(indexes) < 48 else 1.5

    def x(place: int) -> float:
        return left + (width - left) * (place + 0.5) / len(indexes)

    def y(value: float) -> float:
        return height - bottom - (height - bottom - top) * value / (steps * step)

    parts = [
        f'<path class="grid" d="M{left} {y(at * step):.1f}H{width}"/>'
        f'<text x="{left - 8}" y="{y(at * step) + 4:.1f}" text-anchor="end">{100 * at * step:.4g}%</text>'
        for at in range(steps + 1)
    ]
    parts += [
        f'<text x="{x(place):.1f}" y="{height - 4}" text-anchor="middle">{indexes[place]:d}</text>'
        for place in range(0, len(indexes), _stride(len(indexes) / 14))
    ]
    parts.append(f'<text x="{left - 8}" y="{height - 4}" text-anchor="end">layer</text>')
    for number, line in reversed(list(enumerate(series))):
        path, dots, pen = "", "", "M"
        for place, value in enumerate(line.values):
            if value is None or not is_number(value):
                pen = "M"
                continue
            path, pen = f"{path}{pen}{x(place):.1f} {y(value):.1f}", "L"
            title = f"<title>layer {indexes[place]:d}: {percent(value)}</title>"
            dots += f'<circle cx="{x(place):.1f}" cy="{y(value):.1f}" r="{radius}">{title}</circle>'
        parts.append(f'<g class="line{number}"><path d="{path}"/>{dots}</g>')
    names = ", ".join(line.name for line in series)
    keys = "".join(f"<span><i class=line{number}></i>{line.name}</span>" for number, line in enumerate(series))
    chart = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{names}, by layer">{"".join(parts)}</svg>'
    return chart + (f"<div class=legend>{keys}</div>" if len(series) > 1 else "")
