"""The update of moeq-accuracy.json from a verify's findings: the one step that writes into the checkpoint."""

from dataclasses import replace

from moeq.checkpoint.accuracy import Checks, Measurement, read_accuracy, write_accuracy
from moeq.checkpoint.record import RECORD, Record
from moeq.errors import MoeqError
from moeq.verification.baseline import series_key
from moeq.verification.findings import Findings
from moeq.verification.result import without_infinities


def record_findings(findings: Findings) -> None:
    """Bring moeq-accuracy.json up to date, and add a note or a warning to `findings` for what goes unrecorded."""
    if findings.record is None:
        return
    if findings.source.model is not None and not findings.source.is_recorded:
        unrecorded = "no figure" if findings.has_true_source else "nothing that depends on it"
        findings.notes.append(f"It was not compared with the source that {RECORD} names, so {unrecorded} is recorded.")
    try:
        _update_file(findings, findings.record)
    except MoeqError as error:
        if _failed_checks(findings):
            findings.warnings.append(f"This failure was not recorded, so `moeq upload` cannot know of it. {error}")
        elif findings.location.hub_id is None:
            findings.notes.append(f"The result was not recorded for `moeq upload`. {error}")


def _update_file(findings: Findings, record: Record) -> None:
    if findings.location.hub_id is not None:
        raise MoeqError("Nothing is written to a checkpoint on the Hub.")
    failures, measurement = _failed_checks(findings), _measurement(findings)
    accuracy = before = read_accuracy(findings.location.folder, record)
    if accuracy.files != findings.checksums_at_start and not failures:
        raise MoeqError("The checkpoint's files changed while they were being checked.")
    for failure in failures:
        accuracy = accuracy.after_failure(failure, measurement)
    if not findings.problems:
        for checks in _passed_checks(findings):
            accuracy = accuracy.after_pass(checks, measurement)
    if measurement is not None:
        series = {series_key(text.sha256, findings.options): text.series for text in findings.texts if text.series}
        accuracy = replace(accuracy, series=series)
    if accuracy != before:
        write_accuracy(findings.location.folder, accuracy)


def _failed_checks(findings: Findings) -> list[Checks]:
    """Return the failures that count against the checkpoint: they need no source, or were found with its own."""
    failed = dict.fromkeys(problem.shown_by for problem in findings.problems if problem.shown_by is not None)
    return [checks for checks in failed if findings.has_true_source or not checks.with_source]


def _passed_checks(findings: Findings) -> list[Checks]:
    """Return how strict a verify that passed was on each text, counting only what it did with the true source."""
    passed = [Checks()]
    if findings.source.model is not None and findings.has_true_source:
        on_texts = [findings.checks_on(text, findings.gates) for text in findings.texts if text.tokens]
        passed = on_texts if on_texts and findings.source.original else [findings.quick_checks()]
    return [checks.model_copy(update={"tp": findings.options.tp, "ep": findings.options.ep}) for checks in passed]


def _measurement(findings: Findings) -> Measurement | None:
    """Return the figures for the model card, if they were measured against the recorded source."""
    if findings.kl is None or not findings.source.is_recorded:
        return None
    arithmetic, text = findings.arithmetic_on_text, findings.worst_text
    return Measurement(
        **without_infinities(text.figures),
        text=text.name,
        tokens=text.tokens,
        weights_only=findings.options.weights_only,
        engine=arithmetic.engine,
        hardware=arithmetic.hardware,
        arithmetic=arithmetic.operands,
        on_calibration_text=text.is_calibration,
        source_is_quantized=findings.source.is_quantized,
    )
