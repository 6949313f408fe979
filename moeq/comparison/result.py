"""What `compare` returns, which is also what `--json` prints. A figure that is not finite is None."""

from typing import TypedDict

from moeq.verification.result import Figures, FirstTokens, KlDifference


class CheckpointResult(TypedDict):
    """One checkpoint, as far as it does not depend on the text."""

    name: str
    """The shortest end of its path or Hub id that no other checkpoint has. The rest of the result goes by this."""
    checkpoint: str
    source: str
    bytes: int
    scheme: str
    format: str
    engine: str | None
    hardware: str | None
    arithmetic: str
    first_tokens: FirstTokens | None


class Ranked(Figures):
    """One checkpoint's figures on one text."""

    name: str
    tokens: int
    against_best: KlDifference | None
    against_previous: KlDifference | None
    """The difference from the checkpoint that is ranked one better."""


class LayerErrors(TypedDict):
    """One MoE layer's relative error on the text, in each checkpoint that has the layer."""

    index: int
    errors: dict[str, float]


class TextComparison(TypedDict):
    """All checkpoints on one text."""

    text: str
    ranking: list[Ranked]
    """The checkpoints, from the lowest KL to the highest."""
    layers: list[LayerErrors]
    """Every MoE layer, starting with that in which the checkpoints' errors are furthest apart."""


class CompareResult(TypedDict):
    """The result of one `compare`. Only a checkpoint's `checkpoint` and `source` can hold a local path."""

    checkpoints: list[CheckpointResult]
    """The checkpoints, in the order in which they were given."""
    texts: list[TextComparison]
    weights_only: bool
    notes: list[str]
