"""The support table in words, for `moeq list engines` and docs/support.md."""

from collections.abc import Iterator, Sequence

from moeq.engines.chips import CHIPS
from moeq.engines.engine import Engine
from moeq.engines.row import Support
from moeq.engines.support import ENGINES
from moeq.formats.schemes import SCHEMES, WHOLE

RUN = "run"
"""The word for a claim whose values were compared with the engine's own."""
PARSED = "parsed by the engine's code"
"""The words for a claim that the engine's own config parser or loader confirmed, with no kernel run."""
READ = "read from source"
"""The words for a claim that was only read in the engine's source."""


def evidence_for(engine: Engine, rows: Sequence[Support], chip: str) -> str:
    """Return how the claim was checked that an engine loads all of `rows` on `chip`."""
    if all(row.run_on == chip for row in rows):
        return RUN
    return PARSED if engine.is_parsed and not any(row.only_read for row in rows) else READ


def support_rows() -> list[dict[str, str]]:
    """Return every row of the support table as text, by engine and then by scheme.

    A row is listed once for each set of its chips on which the engine's command and arithmetic are the same.
    """
    scheme_order = list(SCHEMES)
    described = []
    for engine in ENGINES.values():
        for row in sorted(engine.rows, key=lambda row: scheme_order.index(row.scheme)):
            chips_alike: dict[tuple[str, str], list[str]] = {}
            for chip in row.chips:
                command = engine.command_with(engine.row_flags(row, chip), tp=1)
                chips_alike.setdefault((command, _arithmetic_text(row, chip)), []).append(chip)
            described += [_describe(engine, row, chips, *key) for key, chips in chips_alike.items()]
    return described


def _describe(engine: Engine, row: Support, chips: Sequence[str], command: str, arithmetic: str) -> dict[str, str]:
    run_on = [CHIPS[chip] for chip in chips if chip == row.run_on]
    return {
        "engine": engine.name,
        "scheme": row.scheme,
        "format": row.format,
        "hardware": ", ".join(CHIPS[chip] for chip in chips),
        "evidence": f"{RUN} on {run_on[0]}" if run_on else evidence_for(engine, [row], chips[0]),
        "computes_with": arithmetic,
        "limits": "; ".join(_limits(row)),
        "command": command,
    }


def _arithmetic_text(row: Support, chip: str) -> str:
    """Return what the engine computes a row with on `chip`, or "" if that is the scheme itself for every model."""
    preset = SCHEMES[row.scheme]
    asked = preset.with_static_activations() if all(row.static) else preset
    stored = row.variant(asked) or asked
    phrases = []
    for arithmetic in row.computes:
        if arithmetic.chips and chip not in arithmetic.chips:
            continue
        if arithmetic.apply(stored) != stored:
            whom = f" for {' and '.join(arithmetic.model_types)}" if arithmetic.model_types else ""
            phrases.append(f"{arithmetic}{whom}")
    return "; ".join(phrases)


def _limits(row: Support) -> Iterator[str]:
    """Yield a phrase for each condition under which a row of the support table holds."""
    if True in row.static:
        yield "dynamic or static activations" if False in row.static else "static activations"
    if row.group_sizes:
        yield "groups of " + " or ".join("a row" if size == WHOLE else str(size) for size in row.group_sizes)
    if row.activations:
        yield "declared with MXFP8 activations"
    hidden, intermediate = row.alignment
    if hidden > 1:
        yield f"H % {hidden}"
    if intermediate > 1:
        yield f"I/TP % {intermediate}"
    if row.cuts_by_groups:
        yield "any TP that divides I"
    if row.model_types:
        yield f"only {', '.join(row.model_types)}"
    if row.note:
        yield row.note
