"""Every check of `verify`, in order of cost. They read the written files, and change none."""

import logging
import math
from pathlib import Path

import torch

from moeq.checkpoint.accuracy import Checks, file_checksums
from moeq.checkpoint.free_space import require_space
from moeq.checkpoint.location import Location
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import damaged_shards, read_record
from moeq.checkpoint.streaming import choose_streaming, download_need
from moeq.device import choose_device
from moeq.errors import MoeqError, RunError
from moeq.families import UnknownActivation, activation_of
from moeq.pipeline.recipe import FP8_KV_CACHE
from moeq.verification.arithmetic import choose_arithmetic
from moeq.verification.declaration.check import declaration_problems
from moeq.verification.findings import Findings
from moeq.verification.layers.compare_experts import ExpertComparison, real_text_problems
from moeq.verification.layers.compare_linears import linear_problems
from moeq.verification.options import VerifyOptions
from moeq.verification.structure.kv_cache import kv_cache_problems
from moeq.verification.structure.side_files import SideFileComparison, changed_since_written, unreadable_files
from moeq.verification.structure.stored_values import StoredValueCheck
from moeq.verification.structure.tensors import copy_problems, layer_mismatches, loading_problems

log = logging.getLogger("moeq")

DEFAULT_TEXT_NAME = "moeq's model-written default text"
ANY_VERIFY = Checks()
"""The strictness of the checks that every verify makes, even with no source."""


def run_checks(location: Location, options: VerifyOptions) -> Findings:
    """Make every check that the options ask for, as far as the earlier ones allow, and return what they found."""
    findings = Findings(location, options, read_record(location.folder), file_checksums(location.folder))
    checkpoint = findings.checkpoint = _open_checkpoint(findings)
    if checkpoint is not None:
        findings.arithmetic = choose_arithmetic(checkpoint, options.engine, options.target)
        if findings.arithmetic.note:
            findings.notes.append(findings.arithmetic.note)
        if not options.quick:
            _check_text(findings)
        source = findings.source = _open_source(findings)
        _fetch(checkpoint, source, options.stream)
        device = choose_device(options.device, worth_a_gpu=source is not None)
        _check_files(findings, checkpoint, torch.device(device))
        if options.tp * options.ep > 1 and not findings.problems:
            _check_parallel(findings, checkpoint, device)
        if options.quick:
            findings.why_unmeasured = "--quick was given"
        elif source is None:
            findings.why_unmeasured = "the source is not at hand"
        elif not findings.problems:
            _check_whole_model(findings, checkpoint, source, device)
    _check_requested_figures(findings)
    return findings


def _open_checkpoint(findings: Findings) -> Checkpoint | None:
    """Open the checkpoint. An output of moeq that cannot be opened has failed; any other is refused as input."""
    try:
        return Checkpoint(findings.location)
    except MoeqError as error:
        if findings.record is None or isinstance(error, RunError):
            raise
        findings.fail([str(error)], ANY_VERIFY)
        return None


def _open_source(findings: Findings) -> Checkpoint | None:
    """Open the model to compare with. Return None if none was named and the recorded one is not at hand."""
    record, against = findings.record, findings.options.against
    if against is not None:
        if record is not None and str(against) == record.source:
            return Checkpoint.open(against, record.revision, weights=False)
        return Checkpoint.open(against, weights=False)
    if record is None:
        raise MoeqError(
            f"moeq did not write {findings.location.model}, so its source is unknown. Give --against MODEL."
        )
    reason = "It was a local folder, whose path was not published."
    if record.source:
        try:
            return Checkpoint.open(record.source, record.revision, weights=False)
        except MoeqError as error:
            reason = str(error)
    findings.notes.append(f"The source is not at hand. {reason} Give --against MODEL to compare values.")
    return None


def _fetch(checkpoint: Checkpoint, source: Checkpoint | None, stream: bool | None) -> None:
    """Download what is on the Hub, once it is known to fit. Only the source's shards can be streamed instead."""
    need = download_need(checkpoint, "the checkpoint")
    require_space([need])
    if source is not None:
        source.fetch(shards=not choose_streaming(source, stream, [need]))
    checkpoint.fetch()


def _check_text(findings: Findings) -> None:
    """Read the whole-model pass's text before the long checks, so that a bad one is refused at once."""
    from moeq.modeling.text.digest import text_digest
    from moeq.modeling.text.files import VERIFY_TEXT

    findings.text_sha256 = text_digest(findings.options.text or VERIFY_TEXT)
    if findings.record is not None and findings.record.calibration_sha256 == findings.text_sha256:
        _warn_of_calibration_text(findings)


def _warn_of_calibration_text(findings: Findings) -> None:
    note = "The text is the same one that calibrated the checkpoint, which flatters it."
    findings.on_calibration_text = True
    findings.notes.append(note)
    log.warning("%s Give another --text.", note)


def _check_files(findings: Findings, checkpoint: Checkpoint, device: torch.device) -> None:
    """Make the quick checks. The checksums' problems come last, since the others say more of what is wrong."""
    record, source = findings.record, findings.source
    stored_values = StoredValueCheck(checkpoint, written_by_moeq=record is not None)
    differences = []
    if source is not None:
        differences = _compare_with_source(findings, stored_values, source, device)
        findings.source_passed_as_copy = not differences and not findings.source_is_quantized
    findings.fail(stored_values.problems(), ANY_VERIFY)
    findings.fail(differences, findings.quick_checks())
    findings.fail(loading_problems(checkpoint), ANY_VERIFY)
    findings.fail(declaration_problems(checkpoint), ANY_VERIFY)
    findings.fail(unreadable_files(checkpoint), ANY_VERIFY)
    if record is not None:
        findings.fail(damaged_shards(checkpoint.folder, record, checkpoint.shards), ANY_VERIFY)
        if source is None:
            findings.fail(changed_since_written(checkpoint, record), ANY_VERIFY)


def _compare_with_source(
    findings: Findings, stored_values: StoredValueCheck, source: Checkpoint, device: torch.device
) -> list[str]:
    """Compare every tensor and side file with the source's, and return a message for each that is too far off."""
    checkpoint, record = stored_values.checkpoint, findings.record
    if mismatches := layer_mismatches(checkpoint, source):
        return mismatches

    is_rtn = record is not None and record.method == "nearest" and findings.has_recorded_source
    experts = ExpertComparison(stored_values, source, findings.arithmetic.schemes, device, is_rtn)
    findings.layers = experts.run()
    findings.backend = ", ".join(sorted(experts.backends))

    side_files = SideFileComparison(checkpoint, source, record)
    side_files.run()
    findings.warnings += experts.warnings + side_files.warnings
    findings.notes += side_files.notes
    try:
        activation_of(source.config, source.layers[0].index)
    except UnknownActivation:
        findings.notes.append("moeq cannot run this model's activation, so both sides' experts were run with SiLU.")
    if checkpoint.family is None:
        findings.notes.append(f"model_type {checkpoint.model_type!r} is not listed, so its router was not run.")
    elif checkpoint.family.routing is None:
        findings.notes.append(f"FusedMoE has no router for {checkpoint.family.name}, so the experts ran without one.")
    return [
        *linear_problems(checkpoint, source, device, is_rtn),
        *experts.problems,
        *copy_problems(checkpoint, source),
        *kv_cache_problems(checkpoint, source, record, findings.has_recorded_source),
        *side_files.problems,
    ]


def _check_parallel(findings: Findings, checkpoint: Checkpoint, device: str) -> None:
    from moeq.verification.parallel.compare_ranks import parallel_problems

    tp, ep = findings.options.tp, findings.options.ep
    findings.fail(parallel_problems(checkpoint, tp, ep, device), Checks(tp=tp, ep=ep))
    findings.notes.append(f"Every layer was also run on {tp} tensor-parallel by {ep} expert-parallel ranks.")


def _check_whole_model(findings: Findings, checkpoint: Checkpoint, source: Checkpoint, device: str) -> None:
    """Run both models on the text, and fail each layer that is far off there."""
    from moeq.modeling.failures import ExpertsMismatch, UnsupportedModel
    from moeq.verification.whole_model.calibration_overlap import repeats_calibration
    from moeq.verification.whole_model.compare_models import compare_models

    options, record, arithmetic = findings.options, findings.record, findings.arithmetic_on_text
    log.info("Running both models on the text, one layer at a time.")
    try:
        comparison = compare_models(
            checkpoint, source, options.text, options.tokens, device, arithmetic.schemes, arithmetic.dense
        )
    except (UnsupportedModel, UnknownActivation) as error:
        findings.why_unmeasured = "moeq cannot run this model or its tokenizer, as the note says"
        findings.notes.append(f"Only the quick checks were made. {error}")
        return
    except ExpertsMismatch as error:
        findings.why_unmeasured = "moeq cannot run this model's experts"
        findings.fail([str(error)], shown_by=None, of_files=False)
        return
    except MoeqError as error:  # raised later, since a --max-kl that was not met must be recorded first
        findings.error = error
        return

    if record is not None and not findings.on_calibration_text and repeats_calibration(record, source, options):
        _warn_of_calibration_text(findings)
    shown_by = findings.whole_model_checks(max_kl=None)
    for layer, row, on_text in zip(checkpoint.layers, findings.layers, comparison.layers, strict=True):
        row["real_error"] = on_text.relative_error
        row["real_experts"] = on_text.expert_errors
        row["routing_changed"] = on_text.routing_changed
        scheme = arithmetic.schemes[layer.scheme]
        findings.fail(real_text_problems(layer, row, scheme), shown_by, of_files=scheme.static)
    findings.fail(comparison.scale_problems, shown_by)
    if record is not None and record.recipe.get("kv_cache") == FP8_KV_CACHE:  # other tools round scales up, to 1
        findings.warnings += comparison.loose_cache_scales

    findings.backend = comparison.backend
    findings.whole_model = {
        **comparison.figures,
        "tokens": comparison.tokens,
        "text": Path(options.text).name if options.text else DEFAULT_TEXT_NAME,
        "weights_only": bool(options.weights_only),
    }
    if "kl" not in comparison.figures:
        findings.why_unmeasured = "the model has no lm_head, and so no KL. Each layer was compared on the text"
    elif findings.kl is None or not math.isfinite(findings.kl):
        findings.whole_model["kl"] = None
        findings.why_unmeasured = "the model's output is not finite"
        findings.fail(["The model's output on the text is not finite."], shown_by, of_files=False)


def _check_requested_figures(findings: Findings) -> None:
    """Fail if KL is above --max-kl, or if the options ask for figures and there are none."""
    kl, max_kl = findings.kl, findings.options.max_kl
    if max_kl is not None and (kl is None or kl > max_kl):
        measured = "could not be measured" if kl is None else f"is {kl:.4g}"
        message = f"KL from the source {measured}, and --max-kl is {max_kl:g}."
        findings.fail([message], findings.whole_model_checks(max_kl), of_files=False)
    elif findings.options.asks_for_figures and findings.checkpoint is not None and findings.source is None:
        message = "A measurement on text was asked for, and that needs the source. Give --against MODEL."
        findings.fail([message], shown_by=None, of_files=False)
