"""The support table in words, for `moeq list engines` and docs/support.md."""

from collections.abc import Iterator

from moeq.engines.chips import CHIPS
from moeq.engines.engine import Engine, Support
from moeq.engines.support import ENGINES
from moeq.formats.schemes import SCHEMES, WHOLE

RUN = "run"
"""The word for a claim whose values were compared with the engine's own."""
READ = "read from source"
"""The words for a claim that was only read in the engine's source."""


def support_rows() -> list[dict[str, str]]:
    """Return every row of the support table as text, by engine and then by scheme."""
    scheme_order = list(SCHEMES)
    described = []
    for engine in ENGINES.values():
        rows = sorted(engine.rows, key=lambda row: scheme_order.index(row.scheme))
        described += [_describe(engine, row) for row in rows]
    return described


def _describe(engine: Engine, row: Support) -> dict[str, str]:
    return {
        "engine": engine.name,
        "scheme": row.scheme,
        "format": row.format,
        "hardware": ", ".join(CHIPS[chip] for chip in row.chips),
        "evidence": f"{RUN} on {CHIPS[row.run_on]}" if row.run_on else READ,
        "limits": "; ".join(_limits(row)),
    }


def _limits(row: Support) -> Iterator[str]:
    """Yield a phrase for each condition under which a row of the support table holds."""
    if True in row.static:
        yield "dynamic or static activations" if False in row.static else "static activations"
    if row.group_sizes:
        yield "groups of " + " or ".join("a row" if size == WHOLE else str(size) for size in row.group_sizes)
    if row.activations:
        yield "declared with MXFP8 activations"
    for arithmetic in row.computes:
        chips = [CHIPS[chip] for chip in row.chips if chip in arithmetic.chips]
        if chips or not arithmetic.chips:
            where = f" on {' and '.join(chips)}" if chips else ""
            whom = f" for {' and '.join(arithmetic.model_types)}" if arithmetic.model_types else ""
            yield f"computes with {arithmetic}{where}{whom}"
    hidden, intermediate = row.alignment
    if hidden > 1:
        yield f"H % {hidden}"
    if intermediate > 1:
        yield f"I/TP % {intermediate}"
    if row.model_types:
        yield f"only {', '.join(row.model_types)}"
    if row.flags:
        yield f"`{row.flags}`"
    if row.note:
        yield row.note
