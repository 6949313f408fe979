"""The loss to expect of a choice, from what was measured on one model. docs/accuracy.md has those runs."""

from typing import NamedTuple

from moeq.engines.usual_kl import USUAL_KL
from moeq.formats.schemes import SCHEMES, WHOLE, Scheme

MEASURED_ON = "granite-3.1-1b-a400m"
NEAREST_KL = {name: kl["nearest"] for name, kl in USUAL_KL.items()}
"""The KL of each preset by nearest rounding."""
GPTQ_KL = {name: kl["gptq"] for name, kl in USUAL_KL.items() if SCHEMES[name].weights.element.bits < 8}
"""The KL by GPTQ of each preset that a plan calibrates."""
EXTRA_KL = {"dense": 0.0095, "kv_cache": 0.0089}
"""What each flag added to the KL of block FP8, by its keyword."""
PER_ROW_FACTOR = 2
"""A guess at how much more 4-bit integers lose with one scale for a row, which was not measured, than in groups."""


class Loss(NamedTuple):
    """A KL divergence from the source, and where the figure comes from."""

    kl: float
    basis: str
    is_guessed: bool


def expected_loss(source: Scheme, stored: Scheme, served: Scheme, calibrated: bool, extras: list[str]) -> Loss:
    """Return the loss of experts that go from the `source` scheme to a `stored` one, and are computed as `served`.

    `extras` are keys of `EXTRA_KL`.
    """
    is_rounded = stored.quantized and stored.weights != source.weights
    is_guessed = is_rounded and served.weights.element.bits < 8 and served.weights.block == (1, WHOLE)
    if not is_rounded:
        kl = max(0.0, _nearest_kl(served) - _nearest_kl(source)) if served.quantized else 0.0
        basis = f"{served.name} less {source.name}, measured on {MEASURED_ON}" if kl else "the source's own weights"
    else:
        kl = GPTQ_KL[served.name] if calibrated else _nearest_kl(served)
        basis = f"{served.name} by {'GPTQ' if calibrated else 'nearest rounding'}, measured on {MEASURED_ON}"
        if is_guessed:
            kl *= PER_ROW_FACTOR
            basis += f" in groups, times {PER_ROW_FACTOR} for one scale per row"
        elif served.weights.block != SCHEMES[served.name].weights.block:
            basis += " in another group size"
    for key in extras:
        kl += EXTRA_KL[key]
        basis += f"; plus what --{key.replace('_', '-')} added to fp8-block on {MEASURED_ON}"
    return Loss(round(kl, 4), basis, is_guessed)


def _nearest_kl(scheme: Scheme) -> float:
    return NEAREST_KL[scheme.name] if scheme.quantized else 0.0
