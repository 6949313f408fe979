"""Every check of `verify`, in order of cost. They read the written files, and change none."""

from contextlib import suppress
from dataclasses import replace

import torch

from moeq.checkpoint.accuracy import ANY_VERIFY, Checks, file_checksums
from moeq.checkpoint.location import Location
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import read_record
from moeq.device import choose_device
from moeq.errors import MoeqError, RunError
from moeq.pipeline.provenance import changed_inputs, was_calibrated_on
from moeq.pipeline.recipe import GATE_KEYS, load_recipe, saved_recipe
from moeq.verification.arithmetic import choose_arithmetic
from moeq.verification.baseline import open_baseline
from moeq.verification.findings import Findings, TextFindings
from moeq.verification.gates import Gates
from moeq.verification.options import VerifyOptions
from moeq.verification.quick_checks import check_files
from moeq.verification.source import fetch_weights, open_source


def run_checks(location: Location, options: VerifyOptions) -> Findings:
    """Make every check that the options ask for, as far as the earlier ones allow, and return what they found."""
    findings = Findings(location, options, read_record(location.folder), file_checksums(location.folder))
    findings.gates = _choose_gates(findings)
    if not options.quick:
        _read_texts(findings)
    checkpoint = findings.checkpoint = _open_checkpoint(findings)
    if checkpoint is not None:
        _open_other_models(findings, checkpoint)
        source = findings.source.model
        fetch_weights(checkpoint, source, options.stream)
        device = choose_device(options.device, worth_a_gpu=source is not None or not options.quick)
        check_files(findings, checkpoint, torch.device(device))
        if options.tp * options.ep > 1 and not findings.problems:
            _check_parallel(findings, checkpoint, device)
        if options.quick:
            findings.why_unmeasured = "--quick was given"
        elif not findings.problems:
            from moeq.verification.text_checks import check_on_text  # transformers takes seconds to load

            findings.why_unmeasured = "the source is not at hand"
            check_on_text(findings, checkpoint, device)
    if (changed := findings.changed_tensors) and not findings.changes_judged:
        findings.warnings.append(
            f"Tensors outside the experts differ from the source's, as after smoothing or rotation: {changed[0]} and "
            f"{len(changed) - 1:,} more. Only running the whole model can judge them, and that was not done."
        )
    _check_gates(findings)
    return findings


def _choose_gates(findings: Findings) -> Gates:
    """Return the flags' gates, and for the rest those of `--recipe` or else of the recipe that made the checkpoint."""
    options, record = findings.options, findings.record
    if options.recipe is not None:
        gates = Gates.of(load_recipe(options.recipe))
        if not gates:
            raise MoeqError(
                f"--recipe gives verify its gates, and that one has none. Add one of: {', '.join(GATE_KEYS)}."
            )
        return options.gates.over(gates)
    saved = record.recipe if record else {}
    gates = Gates.of(saved_recipe({key: saved[key] for key in GATE_KEYS if key in saved}))
    if findings.location.hub_id is not None:
        gates = replace(gates, baseline=None)  # it has been released, and the baseline may since have moved on
    is_published_alone = record is not None and not record.source and options.against is None
    if gates and (options.quick or is_published_alone):
        findings.notes.append(f"The recipe's gates were not applied, since they need the source and text: {gates}.")
        gates = Gates()
    return options.gates.over(gates)


def _read_texts(findings: Findings) -> None:
    """Read the whole-model pass's texts before the long checks, so that a bad one is refused at once."""
    options = findings.options
    findings.texts = [TextFindings(name, path, options.digests[name]) for name, path in options.texts.items()]
    for text in findings.texts:
        text.is_calibration = findings.record is not None and was_calibrated_on(findings.record, text.sha256)
        if text.is_calibration:
            findings.warn_of_calibration_text(text)


def _open_checkpoint(findings: Findings) -> Checkpoint | None:
    """Open the checkpoint. An output of moeq that cannot be opened has failed; any other is refused as input."""
    try:
        return Checkpoint(findings.location)
    except MoeqError as error:
        if findings.record is None or isinstance(error, RunError):
            raise
        findings.fail([str(error)], ANY_VERIFY)
        return None


def _open_other_models(findings: Findings, checkpoint: Checkpoint) -> None:
    """Choose the arithmetic, and find the source and the baseline, before any weights are fetched."""
    options = findings.options
    findings.arithmetic = choose_arithmetic(checkpoint, options.engine, options.target)
    findings.source = open_source(checkpoint, findings.record, options.against)
    findings.notes += filter(None, [findings.arithmetic.note, *findings.source.notes])
    if findings.record is not None:
        with suppress(MoeqError):  # a recipe that cannot be read names no text
            findings.notes += changed_inputs(findings.record, None)
    if findings.gates.baseline is not None:
        findings.baseline = open_baseline(findings.gates.baseline, options)
        if findings.baseline.source is None:
            findings.notes.append("The baseline could not be run against its source, so its recorded KLs were used.")


def _check_parallel(findings: Findings, checkpoint: Checkpoint, device: str) -> None:
    from moeq.verification.parallel.compare_ranks import parallel_problems

    tp, ep = findings.options.tp, findings.options.ep
    findings.fail(parallel_problems(checkpoint, tp, ep, device), Checks(tp=tp, ep=ep))
    findings.notes.append(f"Every layer was also run on {tp} tensor-parallel by {ep} expert-parallel ranks.")


def _check_gates(findings: Findings) -> None:
    """Fail each gate that a text does not pass, or that could not be measured on it."""
    baseline = Gates(baseline=findings.gates.baseline)
    for text in findings.texts:
        where, difference = findings.where(text), text.baseline
        unmet = list(findings.gates.unmet(text.figures, where))
        if baseline and difference is None:
            unmet.append((baseline, f"KL{where} could not be compared with the baseline's."))
        elif difference and difference["outcome"] == "worse":
            excess = f"{difference['kl']:.4g} +/- {difference['standard_error']:.2g}"
            unmet.append((baseline, f"KL{where} is {excess} above the baseline's, which is beyond the noise."))
        for gate, message in unmet:
            findings.fail([message], findings.checks_on(text, gate), of_files=False)
