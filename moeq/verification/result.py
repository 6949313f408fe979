"""The types of what `verify` returns, which is also what `--json` prints. A figure that is not finite is None."""

from typing import NotRequired, TypedDict


class LayerResult(TypedDict):
    """One MoE layer's relative errors, on random tokens and, after the whole-model pass, on real ones."""

    name: str
    index: int
    scheme: str
    relative_error: float
    worst_expert: int
    bound: float
    """The error that the scheme allows the worst expert."""
    experts: list[float]
    real_error: NotRequired[float]
    real_experts: NotRequired[list[float | None]]
    """None also stands for an expert that no token came to."""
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
    top1_agreement: float | None
    perplexity: float | None
    source_perplexity: float | None
    routing_changed: float | None


class VerifyResult(Figures):
    """The result of one `verify`. Only `checkpoint` and `source` can hold a local path."""

    passed: bool
    files_right: bool
    """No check of the files failed. The checkpoint can still fail for its loss, or because that was not measured."""
    verdict: Verdict
    checkpoint: str
    source: str | None
    scheme: str | None
    format: str | None
    backend: str | None
    problems: list[str]
    warnings: list[str]
    notes: list[str]
    layers: list[LayerResult]
    text: NotRequired[str]
    tokens: NotRequired[int]
    weights_only: NotRequired[bool]
