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
from moeq.verification.findings import Findings, TextFindings
from moeq.verification.options import VerifyOptions
from moeq.verification.result import Figures, TextResult, VerifyResult, without_infinities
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
    checkpoint, source = findings.checkpoint, findings.source.model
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
        result.update(cast(VerifyResult, _text_result(findings.worst_text)))
        result["texts"] = [_text_result(text) for text in findings.texts if text.tokens]
        result["weights_only"], result["first_tokens"] = findings.options.weights_only, findings.first_tokens
        result["gates"] = findings.gates.given
    return without_infinities(result)


def _text_result(text: TextFindings) -> TextResult:
    """Return a text's figures, with None for those that were not measured."""
    measured = {"text": text.name, "tokens": text.tokens} if text.tokens else {}
    return cast(
        TextResult, measured | dict.fromkeys(Figures.__annotations__) | text.figures | {"baseline": text.baseline}
    )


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
    """Return the absolute paths of the checkpoint, its source, the texts and the baseline, the longest first."""
    paths = [findings.location.folder]
    if findings.source.model is not None:
        paths.append(findings.source.model.folder)
    if findings.record is not None:
        calibration, baseline = map(findings.record.recipe.get, ("calibration", "baseline"))
        texts = calibration if isinstance(calibration, list) else [calibration]
        paths += [Path(str(name)) for name in (findings.record.source, baseline, *texts)]
    paths += [Path(str(text.path)).absolute() for text in findings.texts]
    paths.append(Path(findings.gates.baseline or ""))
    absolute = [path for path in paths if path.is_absolute() and path.name]
    return sorted(absolute, key=lambda path: len(str(path)), reverse=True)
