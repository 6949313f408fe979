"""What the checks of one `verify` found. The result and moeq-accuracy.json are both made from it."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from moeq.checkpoint.accuracy import Checks, KlSeries
from moeq.checkpoint.location import Location
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import Record
from moeq.errors import MoeqError
from moeq.modeling.text.files import TextPath
from moeq.modeling.text.windows import WINDOW_TOKENS
from moeq.verification.arithmetic import VerifiedArithmetic
from moeq.verification.baseline import Baseline
from moeq.verification.gates import Gates
from moeq.verification.options import VerifyOptions
from moeq.verification.result import Figures, FirstTokens, KlDifference, LayerResult
from moeq.verification.source import Source, was_rounded_by_moeq
from moeq.verification.transforms.basis import Transforms

log = logging.getLogger("moeq")


class Problem(NamedTuple):
    """One reason why a verify fails."""

    message: str
    shown_by: Checks | None
    """The least strict verify that would show the problem, or None if it says nothing against the checkpoint."""
    of_files: bool
    """Whether the files are wrong, as opposed to right files that lose too much or could not be measured."""


@dataclass(eq=False)
class TextFindings:
    """One text of the whole-model pass, and its figures, which are empty until the model has run on it."""

    name: str
    path: TextPath
    sha256: str
    is_calibration: bool = False
    tokens: int = 0
    figures: Figures = field(default_factory=Figures)
    series: KlSeries | None = None
    baseline: KlDifference | None = None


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
    gates: Gates = field(default_factory=Gates)
    baseline: Baseline | None = None
    source: Source = field(default_factory=Source)
    source_passed_as_copy: bool = False
    """Whether `source` is unquantized and every comparison with it passed, so that it can stand for the original."""

    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layers: list[LayerResult] = field(default_factory=list)
    backend: str | None = None
    """The names of the FusedMoE backends that ran the checkpoint's experts."""

    transforms: Transforms = field(default_factory=Transforms)
    transformed_experts: int = 0
    """The number of experts whose weights are not the source's, and compute the same."""
    changed_tensors: list[str] = field(default_factory=list)
    """The other tensors that differ from the source's, and may have been transformed."""
    changes_judged: bool = False
    """Whether the whole-model pass has judged those."""

    texts: list[TextFindings] = field(default_factory=list)
    first_tokens: FirstTokens | None = None
    why_unmeasured: str = "the checks before that had failed"
    """The reason why there is no KL, as a clause that follows "since"."""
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
    def worst_text(self) -> TextFindings:
        """The text with the highest KL, or else perplexity. Its figures stand for the checkpoint."""

        def loss(text: TextFindings) -> float:
            value = text.figures.get("kl", text.figures.get("perplexity", 0))
            return math.inf if value is None else value

        return max(self.texts, key=loss)

    @property
    def kl(self) -> float | None:
        """The mean KL from the source on the worst text, or None if it was not measured or is not finite."""
        return self.worst_text.figures.get("kl") if self.texts else None

    @property
    def is_another_tools(self) -> bool:
        """Whether the way from the source to the checkpoint went through another tool, which may have changed more."""
        return not (was_rounded_by_moeq(self.record) or self.source.has_same_codes or self.source.is_recorded)

    @property
    def is_transformed(self) -> bool:
        """Whether some weights passed, or wait to be judged, by what they compute."""
        return bool(self.transformed_experts or self.changed_tensors)

    @property
    def has_true_source(self) -> bool:
        """Whether a difference from `source` counts against the checkpoint: it is the original, or a copy of it."""
        return self.source.model is None or self.source.is_recorded or self.source_passed_as_copy

    @property
    def arithmetic_on_text(self) -> VerifiedArithmetic:
        """What the whole-model pass computes with."""
        return self.arithmetic.weights_only() if self.options.weights_only else self.arithmetic

    def quick_checks(self) -> Checks:
        """Return how strict a comparison with the source is, in this run's arithmetic."""
        if self.arithmetic.is_default:
            return Checks(with_source=True)
        return Checks(with_source=True, engine=self.arithmetic.engine, hardware=self.arithmetic.hardware)

    def checks_on(self, text: TextFindings, gates: Gates | None = None) -> Checks:
        """Return how strict a whole-model pass on one of this run's texts is, with the given gates."""
        gates = gates or Gates()
        on_text = {
            "whole_model": True,
            "with_activations": not self.options.weights_only,
            "text_sha256": text.sha256,
            "tokens": self.options.tokens,
            "sequence_length": None if self.options.window == WINDOW_TOKENS else self.options.window,
            "baseline": gates.baseline and Path(gates.baseline).name,
            **{key: limit for key, limit in gates.limits.items() if limit < math.inf},
        }
        return self.quick_checks().model_copy(update=on_text)

    def where(self, text: TextFindings) -> str:
        """Return the words that name a text in a message, or none if it is the only one."""
        return f" on {text.name}" if len(self.texts) > 1 else ""

    def warn_of_calibration_text(self, text: TextFindings) -> None:
        subject = text.name if len(self.texts) > 1 else "The text"
        self.notes.append(f"{subject} is the same one that calibrated the checkpoint, which flatters it.")
        log.warning("%s Give another --text.", self.notes[-1])
