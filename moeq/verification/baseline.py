"""The checkpoint that a new one must not be worse than, such as last week's release."""

from dataclasses import dataclass
from pathlib import Path

from moeq.checkpoint.accuracy import KlSeries, read_accuracy
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import ACCURACY, Record, read_record
from moeq.errors import MoeqError
from moeq.verification.arithmetic import choose_arithmetic
from moeq.verification.candidate import check_measurable
from moeq.verification.options import MeasureOptions
from moeq.verification.source import open_source, was_rounded_by_moeq


@dataclass(frozen=True)
class Baseline:
    """A baseline, with its own source to run it against or else with the KLs that its last verify recorded."""

    checkpoint: Checkpoint
    source: Checkpoint | None
    recorded: list[KlSeries]
    """The KLs on each text, if there is no source."""


def series_key(text_sha256: str, options: MeasureOptions) -> str:
    """Return the name under which moeq-accuracy.json keeps the KLs on the part of a text that the options choose."""
    return f"{text_sha256}:{options.tokens}:{options.window}"


def open_baseline(name: str | Path, options: MeasureOptions) -> Baseline:
    """Open a baseline for the options' texts, and read no weights.

    `--against` is its source only if it names none itself: another fine-tune would inflate its KL, and open the gate.
    """
    try:
        checkpoint = Checkpoint.open(name, weights=False)
        record = read_record(checkpoint.folder)
        arithmetic = choose_arithmetic(checkpoint, options.engine, options.target)
        source = open_source(checkpoint, record, None)
        if source.original is None and not was_rounded_by_moeq(record) and options.against is not None:
            source = open_source(checkpoint, record, options.against)
        if record is None or (source.original is not None and not source.changes):
            return Baseline(checkpoint, check_measurable(checkpoint, source), [])
        recorded = _recorded_series(checkpoint, record, options, arithmetic.operands)
        keys = [series_key(digest, options) for digest in options.digests.values()]
        if recorded.keys() >= set(keys):
            return Baseline(checkpoint, None, [recorded[key] for key in keys])
        cause = "has changed" if source.changes else "is not at hand"
        raise MoeqError(
            f"Its source {cause}, and its {ACCURACY} has no figures for the same texts, --tokens and arithmetic."
        )
    except MoeqError as error:
        error.args = (f"The baseline {name} cannot be used. {error} Give another --baseline, or `none`.",)
        raise


def _recorded_series(
    checkpoint: Checkpoint, record: Record, options: MeasureOptions, operands: str
) -> dict[str, KlSeries]:
    """Return what a baseline's last verify measured, if it computed the checkpoint as this one would."""
    accuracy = read_accuracy(checkpoint.folder, record)
    measurement = accuracy.measurement
    if measurement is None or measurement.weights_only != options.weights_only:
        return {}
    return dict(accuracy.series) if options.weights_only or measurement.arithmetic == operands else {}
