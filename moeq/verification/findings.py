"""What the checks of one `verify` found. The result and moeq-accuracy.json are both made from it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from moeq.checkpoint.accuracy import Checks
from moeq.checkpoint.hub_cache import cached_origin
from moeq.checkpoint.location import Location
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECORD, Record
from moeq.errors import MoeqError
from moeq.verification.arithmetic import VerifiedArithmetic
from moeq.verification.options import VerifyOptions
from moeq.verification.result import LayerResult, WholeModelResult


class Problem(NamedTuple):
    """One reason why a verify fails."""

    message: str
    shown_by: Checks | None
    """The least strict verify that would show the problem, or None if it says nothing against the checkpoint."""
    of_files: bool
    """Whether the files are wrong, as opposed to right files that lose too much or could not be measured."""


@dataclass
class Findings:
    """All that one `verify` has found out about a checkpoint. The checks fill it in, and write nowhere else."""

    location: Location
    options: VerifyOptions
    record: Record | None
    """The checkpoint's moeq.json, or None if another tool wrote the checkpoint."""
    checksums_at_start: dict[str, str]
    """The CRC-32s of the config and tokenizer files, taken before any check."""
    checkpoint: Checkpoint | None = None
    """The opened checkpoint, or None if it is too damaged to open."""
    arithmetic: VerifiedArithmetic = field(default_factory=VerifiedArithmetic)
    """What the checkpoint is computed with, which is empty if it could not be opened."""
    source: Checkpoint | None = None
    """The model that the checkpoint is compared with, or None if there is none at hand."""
    source_passed_as_copy: bool = False
    """Whether `source` is unquantized and every comparison with it passed, so that it can stand for the original."""

    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layers: list[LayerResult] = field(default_factory=list)
    backend: str | None = None
    """The names of the FusedMoE backends that ran the checkpoint's experts."""

    whole_model: WholeModelResult = field(default_factory=WholeModelResult)
    """The figures of the whole-model pass, which are empty if it did not run."""
    why_unmeasured: str = "the checks before that had failed"
    """The reason why there is no KL, as a clause that follows "since"."""
    text_sha256: str | None = None
    on_calibration_text: bool = False
    error: MoeqError | None = None
    """The error that ended the whole-model pass. It is raised once the findings have been recorded."""

    def fail(self, messages: Iterable[str], shown_by: Checks | None, of_files: bool = True) -> None:
        """Add a `Problem` for each message."""
        self.problems += [Problem(message, shown_by, of_files) for message in messages]

    @property
    def files_right(self) -> bool:
        """Whether every check of the files passed."""
        return not any(problem.of_files for problem in self.problems)

    @property
    def kl(self) -> float | None:
        """The mean KL from the source, or None if it was not measured or is not finite."""
        return self.whole_model.get("kl")

    @property
    def has_recorded_source(self) -> bool:
        """Whether `source` is the model that moeq.json names."""
        if self.record is None or self.source is None:
            return False
        recorded, given = self.record, self.source.location
        return _origin(recorded.source, recorded.revision) == _origin(given.model, given.revision)

    @property
    def has_true_source(self) -> bool:
        """Whether a difference from `source` counts against the checkpoint: it is the original, or a copy of it."""
        return self.options.against is None or self.has_recorded_source or self.source_passed_as_copy

    @property
    def source_is_quantized(self) -> bool:
        """Whether the experts of `source` have been rounded. An output of moeq may hold rounded values as bf16."""
        if self.source is None:
            return False
        return any(layer.scheme.quantized for layer in self.source.layers) or (self.source.folder / RECORD).exists()

    @property
    def arithmetic_on_text(self) -> VerifiedArithmetic:
        """What the whole-model pass computes with."""
        return self.arithmetic.weights_only() if self.options.weights_only else self.arithmetic

    def quick_checks(self) -> Checks:
        """Return how strict a comparison with the source is, in this run's arithmetic."""
        if self.arithmetic.is_default:
            return Checks(with_source=True)
        return Checks(with_source=True, engine=self.arithmetic.engine, hardware=self.arithmetic.hardware)

    def whole_model_checks(self, max_kl: float | None) -> Checks:
        """Return how strict a whole-model pass on this run's text is, with the given limit on KL."""
        on_text = {
            "whole_model": True,
            "with_activations": not self.options.weights_only,
            "text_sha256": self.text_sha256,
            "tokens": self.options.tokens,
            "max_kl": None if max_kl == math.inf else max_kl,
        }
        return self.quick_checks().model_copy(update=on_text)


def _origin(model: str, revision: str | None) -> tuple[str, str | None]:
    """Return what identifies a model, the same for a Hub id and for its folder in the Hub cache."""
    return cached_origin(model) or (model, revision)
