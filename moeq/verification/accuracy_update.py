"""The update of moeq-accuracy.json from a verify's findings: the one step that writes into the checkpoint."""

from moeq.checkpoint.accuracy import Checks, Measurement, read_accuracy, write_accuracy
from moeq.checkpoint.record import RECORD, Record
from moeq.errors import MoeqError
from moeq.verification.findings import Findings
from moeq.verification.result import without_infinities


def record_findings(findings: Findings) -> None:
    """Bring moeq-accuracy.json up to date, and add a note or a warning to `findings` for what goes unrecorded."""
    if findings.record is None:
        return
    if findings.source is not None and not findings.has_recorded_source:
        unrecorded = "no figure" if findings.has_true_source else "nothing that depends on it"
        findings.notes.append(f"--against is not the source that {RECORD} names, so {unrecorded} is recorded.")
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
        accuracy = accuracy.after_pass(_passed_checks(findings), measurement)
    if accuracy != before:
        write_accuracy(findings.location.folder, accuracy)


def _failed_checks(findings: Findings) -> list[Checks]:
    """Return the failures that count against the checkpoint: they need no source, or were found with its own."""
    failed = dict.fromkeys(problem.shown_by for problem in findings.problems if problem.shown_by is not None)
    return [checks for checks in failed if findings.has_true_source or not checks.with_source]


def _passed_checks(findings: Findings) -> Checks:
    """Return how strict a verify that passed was, counting only what it did with the checkpoint's own source."""
    options = findings.options
    checks = Checks()
    if findings.source is not None and findings.has_true_source:
        checks = findings.quick_checks() if findings.kl is None else findings.whole_model_checks(options.max_kl)
    return checks.model_copy(update={"tp": options.tp, "ep": options.ep})


def _measurement(findings: Findings) -> Measurement | None:
    """Return the figures for the model card, if they were measured against the recorded source."""
    if findings.kl is None or not findings.has_recorded_source:
        return None
    arithmetic = findings.arithmetic_on_text
    return Measurement(
        **without_infinities(findings.whole_model),
        engine=arithmetic.engine,
        hardware=arithmetic.hardware,
        arithmetic=arithmetic.operands,
        on_calibration_text=findings.on_calibration_text,
        source_is_quantized=findings.source_is_quantized,
    )
