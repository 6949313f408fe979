"""The table, the summary and the plot of docs/kernel-speed.md, from what `compare` wrote.

    python -m benchmarks.fused_moe.report RESULTS.csv [--plot OUT.png]

It exits with 1 if any cell failed: if FusedMoE raised or was wrong there, or if no peer was right.
"""

import argparse
import csv
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.fused_moe.cells import OURS, SHIPPED

TIE = 1.05


class Cell(NamedTuple):
    """One layer under one load."""

    shape: str
    scheme: str
    routing: str
    tokens: int

    def __str__(self):
        return "/".join(map(str, self))


@dataclass(frozen=True)
class Result:
    """One cell's microseconds: ours, the best peer's, and those of vLLM's Triton kernel as shipped."""

    ours: float
    peer: str
    best: float
    shipped: float | None

    @property
    def ratio(self):
        return self.ours / self.best


def read(path):
    """Return {Cell: Result}, a line for each cell that failed, and one for each time that a peer did."""
    rows = defaultdict(list)
    with path.open() as file:
        for row in csv.DictReader(file):
            rows[Cell(row["shape"], row["scheme"], row["routing"], int(row["tokens"]))].append(row)
    results, failed_cells, failed_peers = {}, [], []
    for cell, kernels in rows.items():
        failures = {row["kernel"]: row["failure"] for row in kernels if row["failure"]}
        failed_peers += [f"{cell}, {kernel}: {failure}" for kernel, failure in failures.items() if kernel != OURS]
        times = {row["kernel"]: float(row["microseconds"]) for row in kernels if not row["failure"]}
        ours = times.pop(OURS, None)
        if ours is None:
            failed_cells.append(f"{cell}: {OURS}: {failures.get(OURS, 'not run')}")
        elif not times:
            failed_cells.append(f"{cell}: no peer to compare with")
        else:
            peer = min(times, key=times.get)
            results[cell] = Result(ours, peer.split(" (")[0], times[peer], times.get(SHIPPED))
    return results, failed_cells, failed_peers


def rows_of(results):
    """Return {(shape, scheme): {tokens: Result}}, in which skewed routing is a row of its own."""
    layers = defaultdict(dict)
    for cell, result in results.items():
        scheme = f"{cell.scheme}, skewed" if cell.routing == "skewed" else cell.scheme
        layers[cell.shape, scheme][cell.tokens] = result
    return layers


def token_counts(results):
    return sorted({cell.tokens for cell in results})


def tokens_label(tokens):
    return "1 token" if tokens == 1 else f"{tokens} tokens"


def bar_colour(ratio):
    """Return red for a loss, blue for a win, and grey for a tie."""
    if ratio > TIE:
        return "#c0392b"
    return "#2471a3" if ratio < 1 / TIE else "#999999"


def table(results):
    """Yield the lines of the Markdown table."""

    def text(result):
        if result is None:
            return ""
        ratio = f"**{result.ratio:.2f}**" if result.ratio > TIE else f"{result.ratio:.2f}"
        return f"{ratio} ({result.ours:.0f} / {result.best:.0f} {result.peer})"

    columns = token_counts(results)
    yield f"| Shape | Scheme | {' | '.join(map(tokens_label, columns))} |"
    yield "|---" * (2 + len(columns)) + "|"
    for (shape, scheme), row in rows_of(results).items():
        yield f"| {shape} | {scheme} | {' | '.join(text(row.get(tokens)) for tokens in columns)} |"


def summary(results):
    """Yield a Markdown table of means and worst cells. Skewed routing counts in its own row alone."""
    groups = defaultdict(dict)
    even = {cell: result for cell, result in results.items() if cell.routing == "even"}
    groups["all"] = {cell: result.ratio for cell, result in even.items()}
    for cell in sorted(even, key=lambda cell: cell.tokens):
        groups[tokens_label(cell.tokens)][cell] = even[cell].ratio
    for cell, result in even.items():
        groups[cell.scheme][cell] = result.ratio
    groups["skewed routing"] = {cell: result.ratio for cell, result in results.items() if cell not in even}
    groups[f"over {SHIPPED} as shipped"] = {cell: one.ours / one.shipped for cell, one in even.items() if one.shipped}

    yield "| Cells | Count | Geometric mean | Won / tied / lost | Worst |"
    yield "|---|---|---|---|---|"
    for title, ratios in groups.items():
        if ratios:
            won, lost = sum(r < 1 / TIE for r in ratios.values()), sum(r > TIE for r in ratios.values())
            mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.get)
            counts = f"{won} / {len(ratios) - won - lost} / {lost}"
            yield f"| {title} | {len(ratios)} | {mean:.3f} | {counts} | {ratios[worst]:.2f} ({worst}) |"


def plot(results, path):
    """Draw every cell's ratio as a bar, with one panel for each number of tokens."""
    import matplotlib.pyplot as plt

    layers, columns = rows_of(results), token_counts(results)
    size = 3 * len(columns), 1.2 + 0.22 * len(layers)
    figure, (panels,) = plt.subplots(1, len(columns), figsize=size, sharey=True, squeeze=False, layout="tight")
    for panel, tokens in zip(panels, columns, strict=True):
        ratios = {place: row[tokens].ratio for place, row in enumerate(layers.values()) if tokens in row}
        colours = [bar_colour(ratio) for ratio in ratios.values()]
        bars = panel.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
        panel.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=tokens_label(tokens), xlim=(0.2, 1.8), xticks=(0.5, 1, 1.5))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(layers)), ["  ".join(layer) for layer in layers], fontsize=9)
    panels[0].set_ylim(len(layers) - 0.4, -0.6)
    figure.supxlabel("FusedMoE's time over the best peer's. Blue is faster, red is slower, and grey is within 5%.")
    figure.savefig(path, dpi=110)


def main(path, plot_path=None):
    results, failed_cells, failed_peers = read(path)
    print(*table(results), "", *summary(results), sep="\n")
    if plot_path:
        plot(results, plot_path)
    for line in failed_peers:
        print("A peer is left out:", line)
    for line in failed_cells:
        print("FAILED", line)
    if failed_cells or not results:
        sys.exit(f"{len(failed_cells)} cells failed, and {len(results)} passed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    arguments = parser.parse_args()
    main(arguments.results, arguments.plot)
