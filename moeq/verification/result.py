"""What `verify` returns, which is also what `--json` prints. A figure that is not finite is None."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

FOLDERS = re.compile(r"(?<![^\s'\"(=])/(?:[^\s/'\"]+/)+(?=\w)")
"""The folders of an absolute path, such as one in a library's error."""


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


def empty_result(checkpoint: str, quick: bool) -> VerifyResult:
    """Return the result as it stands before any check."""
    result: VerifyResult = {
        "passed": False,
        "files_right": True,
        "verdict": {"headline": "", "files": "", "loss": ""},
        "checkpoint": checkpoint,
        "source": None,
        "scheme": None,
        "format": None,
        "backend": None,
        "problems": [],
        "warnings": [],
        "notes": [],
        "layers": [],
    }
    if not quick:
        result.update(cast(VerifyResult, dict.fromkeys(Figures.__annotations__)))
    return result


def without_paths(message: str, folder: Path, others: Iterable[Path]) -> str:
    """Return a message with the files in `folder` named from there, and other absolute paths by their last part.

    `others` are the paths that are known beforehand, which may hold spaces.
    """
    message = message.replace(f"{folder}/", "")
    for path in sorted([folder, *others], key=lambda path: len(str(path)), reverse=True):
        if path.is_absolute() and path.name:
            message = message.replace(str(path), path.name)
    return FOLDERS.sub("", message)


def without_infinities(value: Any) -> Any:
    """Return a copy with None for each float that is not finite, since JSON has no such number."""
    if isinstance(value, dict):
        return {key: without_infinities(member) for key, member in value.items()}
    if isinstance(value, list):
        return [without_infinities(member) for member in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
