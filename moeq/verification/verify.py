"""The steps of `moeq verify`: run the checks, record what they found for `upload`, and build the result."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from moeq.checkpoint.location import locate
from moeq.display.verification import one_line
from moeq.verification.accuracy_update import record_findings
from moeq.verification.checks import run_checks
from moeq.verification.findings import Findings
from moeq.verification.options import VerifyOptions
from moeq.verification.result import Figures, VerifyResult, without_infinities
from moeq.verification.verdict import build_verdict

log = logging.getLogger("moeq")

PARENT_FOLDERS = re.compile(r"(?<![^\s'\"(=])/(?:[^\s/'\"]+/)+(?=\w)")
"""Matches the folders of an absolute path inside a message, such as a library's error."""


def verify_checkpoint(model: str | Path, revision: str | None, options: VerifyOptions) -> VerifyResult:
    """Check a checkpoint, and record the outcome in its moeq-accuracy.json."""
    findings = run_checks(locate(model, revision), options)
    record_findings(findings)
    if findings.error is not None:
        for warning in findings.warnings:
            log.warning("%s", one_line(warning))
        raise findings.error
    return build_result(findings)


def build_result(findings: Findings) -> VerifyResult:
    """Return the findings as `--json` prints them: with a verdict, finite numbers, and no local path in a message."""
    checkpoint, source = findings.checkpoint, findings.source
    schemes = dict.fromkeys(str(layer.scheme) for layer in checkpoint.layers) if checkpoint else {}
    result: VerifyResult = {
        "passed": not findings.problems,
        "files_right": findings.files_right,
        "verdict": build_verdict(findings),
        "checkpoint": findings.location.model,
        "source": source.location.model if source else None,
        "scheme": ", ".join(schemes) if checkpoint else None,
        "engine": findings.arithmetic.engine,
        "hardware": findings.arithmetic.hardware,
        "arithmetic": findings.arithmetic.operands or None,
        "format": checkpoint.format.name if checkpoint else None,
        "backend": findings.backend,
        "problems": _without_paths((problem.message for problem in findings.problems), findings),
        "warnings": _without_paths(findings.warnings, findings),
        "notes": _without_paths(findings.notes, findings),
        "layers": findings.layers,
    }
    if not findings.options.quick:
        unmeasured = dict.fromkeys(Figures.__annotations__)
        result.update(cast(VerifyResult, unmeasured | findings.whole_model))
    return without_infinities(result)


def _without_paths(messages: Iterable[str], findings: Findings) -> list[str]:
    """Return messages with the checkpoint's files named from its folder, and other paths by their last part.

    The paths that are known are replaced first, since they may hold spaces.
    """
    known_paths = _known_paths(findings)
    cleaned = []
    for message in messages:
        message = message.replace(f"{findings.location.folder}/", "")
        for path in known_paths:
            message = message.replace(str(path), path.name)
        cleaned.append(PARENT_FOLDERS.sub("", message))
    return cleaned


def _known_paths(findings: Findings) -> list[Path]:
    """Return the absolute paths of the checkpoint, its source and the text, the longest first."""
    paths = [findings.location.folder]
    if findings.source is not None:
        paths.append(findings.source.folder)
    if findings.record is not None:
        paths.append(Path(findings.record.source))
    if findings.options.text:
        paths.append(Path(findings.options.text).absolute())
    absolute = [path for path in paths if path.is_absolute() and path.name]
    return sorted(absolute, key=lambda path: len(str(path)), reverse=True)
