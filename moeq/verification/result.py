"""What `verify` returns, which is also what `--json` prints. A figure that is not finite is None."""

import math
from typing import Any, Literal, NotRequired, TypedDict


class LayerResult(TypedDict):
    """One MoE layer's relative errors, on random tokens and, after the whole-model pass, on real ones."""

    name: str
    index: int
    scheme: str
    arithmetic: str
    """What the layer was computed with, such as "mxfp4 with MXFP8 activations"."""
    relative_error: float
    worst_expert: int
    bound: float
    """The relative error that the served scheme allows the layer's worst expert."""
    experts: list[float]
    real_error: NotRequired[float]
    real_experts: NotRequired[list[float | None]]
    """Each expert's error on real tokens, or None if it is not finite or no token came to the expert."""
    routing_changed: NotRequired[float]


class Verdict(TypedDict):
    """The outcome in words: the line that says PASSED or FAILED, then the files and the loss apart."""

    headline: str
    files: str
    loss: str


class Figures(TypedDict, total=False):
    """What the whole-model pass measured. `--quick` leaves these keys out."""

    kl: float | None
    kl_standard_error: float | None
    kl_p99: float | None
    kl_worst_window: float | None
    top1_agreement: float | None
    perplexity: float | None
    source_perplexity: float | None
    routing_changed: float | None


class KlDifference(TypedDict):
    """How far one checkpoint's mean KL is above another's."""

    kl: float
    standard_error: float
    paired: bool
    """Whether both read the same tokens, so that each window is compared with itself."""
    outcome: Literal["equal", "within the noise", "better", "worse"]


class FirstTokens(TypedDict):
    """What became of texts of one token."""

    tried: int
    sinks: int
    """The number of them that become attention sinks in the source."""
    lost: list[str]
    """Those sinks that the checkpoint does not form."""


class TextResult(Figures, total=False):
    """The figures on one text."""

    tokens: int
    text: str
    """The text file's name without its folder, or a description of the text."""
    baseline: KlDifference | None


class WholeModelResult(TextResult, total=False):
    """What the whole-model pass found. The figures at the top are those of the text with the highest KL."""

    weights_only: bool
    """Whether the figures on text are those of the stored weights alone, whatever `arithmetic` says."""
    texts: list[TextResult]
    first_tokens: FirstTokens | None
    gates: dict[str, float | str]
    """The gates that were applied, from the flags and the recipe."""


class VerifyResult(WholeModelResult):
    """The result of one `verify`. Only `checkpoint`, `source` and the baseline in `gates` can hold a local path."""

    passed: bool
    files_right: bool
    """Whether every check of the files passed. A checkpoint can still fail for its loss, or for not measuring it."""
    verdict: Verdict
    checkpoint: str
    source: str | None
    scheme: str | None
    engine: str | None
    """The engine whose arithmetic on `hardware` was measured, or None for the scheme's own."""
    hardware: str | None
    arithmetic: str | None
    """What the experts, any other quantized linears and a quantized KV cache were computed with, in words."""
    format: str | None
    backend: str | None
    problems: list[str]
    warnings: list[str]
    notes: list[str]
    layers: list[LayerResult]


def without_infinities(value: Any) -> Any:
    """Return nested dicts and lists with None for each float that is not finite, since JSON has no such number."""
    if isinstance(value, dict):
        return {key: without_infinities(member) for key, member in value.items()}
    if isinstance(value, list):
        return [without_infinities(member) for member in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
