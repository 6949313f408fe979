"""A checkpoint that is ready to be run beside its source."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, NotFound
from moeq.verification.arithmetic import VerifiedArithmetic, choose_arithmetic
from moeq.verification.options import MeasureOptions
from moeq.verification.source import Source, fetch_weights
from moeq.verification.structure.tensors import layer_mismatches
from moeq.verification.transforms.basis import Transforms
from moeq.verification.transforms.discovery import find_transforms


@dataclass(frozen=True)
class Candidate:
    """A checkpoint, the model that its loss is measured from, and how it is computed."""

    checkpoint: Checkpoint
    source: Checkpoint | None
    arithmetic: VerifiedArithmetic
    transforms: Transforms = field(default_factory=Transforms)
    changed_tensors: Sequence[str] = ()
    """The tensors that are not the source's, and that are to be judged by what their layers compute."""


def check_measurable(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Return the model that a checkpoint's loss is measured from, or refuse if there is none that fits it."""
    name = checkpoint.location.model
    checkpoint.check_loadable()
    if source.original is None:
        raise NotFound(f"{name} cannot be measured. {' '.join(source.notes)}")
    if mismatches := source.changes or layer_mismatches(checkpoint, source.original):
        raise MoeqError(
            f"{name} cannot be measured. {mismatches[0]} Give the model that it was made from as --against."
        )
    return source.original


def prepare(checkpoint: Checkpoint, source: Checkpoint, options: MeasureOptions, device: str) -> Candidate:
    """Fetch what is needed to measure a checkpoint whose files are not being checked."""
    arithmetic = choose_arithmetic(checkpoint, options.engine, options.target)
    fetch_weights(checkpoint, source, options.stream)
    transforms = find_transforms(checkpoint, source, torch.device(device))
    return Candidate(checkpoint, source, arithmetic.weights_only() if options.weights_only else arithmetic, transforms)
