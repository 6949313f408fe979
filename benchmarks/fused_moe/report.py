"""The table, the verdicts and the plot of docs/kernel-speed.md, from what `compare` wrote.

python -m benchmarks.fused_moe.report RESULTS.csv [--plot OUT.png]
"""

import argparse
import csv
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks.fused_moe.cells import OURS, SHAPES, SHIPPED, TOKENS

WRONG = 0.1
"""The relative error above which a kernel does not count. Quantized activations cause up to 8%."""
TIE = 1.05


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
    """Return {(shape, scheme): {tokens: Result}}, for the cells that have both our time and a peer's."""
    times = defaultdict(dict)
    with path.open() as file:
        for row in csv.DictReader(file):
            scheme = f"{row['scheme']}, skewed" if row["routing"] == "skewed" else row["scheme"]
            if float(row["error"]) <= WRONG:
                times[row["shape"], scheme, int(row["tokens"])][row["kernel"]] = float(row["microseconds"])
            else:
                print("Left out for its error:", *row.values())
    layers = defaultdict(dict)
    for (shape, scheme, tokens), kernels in sorted(times.items(), key=lambda item: list(SHAPES).index(item[0][0])):
        ours = kernels.pop(OURS, None)
        if ours and kernels:
            peer = min(kernels, key=kernels.get)
            layers[shape, scheme][tokens] = Result(ours, peer.split(" (")[0], kernels[peer], kernels.get(SHIPPED))
    return layers


def tokens_label(tokens):
    return "1 token" if tokens == 1 else f"{tokens} tokens"


def bar_colour(ratio):
    """Return red for a loss, blue for a win, and grey for a tie."""
    if ratio > TIE:
        return "#c0392b"
    return "#2471a3" if ratio < 1 / TIE else "#999999"


def table(layers):
    """Yield the lines of the Markdown table."""

    def text(result):
        ratio = f"**{result.ratio:.2f}**" if result.ratio > TIE else f"{result.ratio:.2f}"
        return f"{ratio} ({result.ours:.0f} / {result.best:.0f} {result.peer})"

    yield f"| Shape | Scheme | {' | '.join(map(tokens_label, TOKENS))} |"
    yield "|---" * (2 + len(TOKENS)) + "|"
    for (shape, scheme), row in layers.items():
        yield f"| {shape} | {scheme} | {' | '.join(text(row[tokens]) if tokens in row else '' for tokens in TOKENS)} |"


def verdicts(layers):
    """Yield the lines of the summary: means, wins and losses, and the cells that miss a bound."""
    results = {(*layer, tokens): result for layer, row in layers.items() for tokens, result in row.items()}
    ratios = {cell: result.ratio for cell, result in results.items()}
    yield f"Geometric mean of {len(ratios)} cells: {statistics.geometric_mean(ratios.values()):.3f}"
    for tokens in sorted({cell[2] for cell in ratios}):
        yield f"  at {tokens}: {statistics.geometric_mean(r for cell, r in ratios.items() if cell[2] == tokens):.3f}"
    won, lost = sum(r < 1 / TIE for r in ratios.values()), sum(r > TIE for r in ratios.values())
    yield f"Won {won}, lost {lost}, tied {len(ratios) - won - lost}"
    small_experts = {cell: r for cell, r in ratios.items() if cell[2] == 1 and SHAPES[cell[0]].num_experts >= 128}
    over_shipped = {cell: result.ours / result.shipped for cell, result in results.items() if result.shipped}
    for title, found, bound in (
        ("One token on small experts", small_experts, 0.85),
        ("Any cell", ratios, 1.35),
        (f"Over {SHIPPED} as shipped", over_shipped, TIE),
    ):
        missed = [f"{'/'.join(map(str, cell))} {ratio:.2f}" for cell, ratio in found.items() if ratio > bound]
        worst = max(found.values(), default=math.nan)
        yield f"{title}: at most {worst:.2f}. Above {bound}: {', '.join(missed) or 'none'}"


def plot(layers, path):
    """Draw every cell's ratio as a bar, with one panel for each number of tokens."""
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(TOKENS), figsize=(12, 1.2 + 0.22 * len(layers)), sharey=True, layout="tight")
    for panel, tokens in zip(panels, TOKENS, strict=True):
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    arguments = parser.parse_args()
    layers = read(arguments.results)
    print(*table(layers), "", *verdicts(layers), sep="\n")
    if arguments.plot:
        plot(layers, arguments.plot)
