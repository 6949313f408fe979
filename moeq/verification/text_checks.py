"""The checks that run the whole model on text, and the gates on what they measure."""

import math

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.families import UnknownActivation
from moeq.modeling.failures import ExpertsMismatch, UnsupportedModel
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.pipeline.recipe import FP8_KV_CACHE
from moeq.verification.candidate import Candidate, prepare
from moeq.verification.difference import kl_difference
from moeq.verification.findings import Findings, TextFindings
from moeq.verification.layers.compare_experts import real_text_problems
from moeq.verification.result import LayerResult
from moeq.verification.whole_model.calibration_overlap import repeats_calibration
from moeq.verification.whole_model.compare_models import ModelComparison, OnText, compare_models

NAMED_TOKENS = 5


def check_on_text(findings: Findings, checkpoint: Checkpoint, device: str) -> None:
    """Run the checkpoint on each text, beside its source and the baseline, and fail each layer that is far off."""
    options, source, baseline = findings.options, findings.source.original, findings.baseline
    if source is None and not _has_tokenizer(findings, checkpoint):
        return
    candidates = [
        Candidate(checkpoint, source, findings.arithmetic_on_text, findings.transforms, findings.changed_tensors)
    ]
    try:
        if source and baseline and baseline.source:
            candidates.append(prepare(baseline.checkpoint, baseline.source, options, device))
        ours, *others = compare_models(candidates, options, device)
    except (UnsupportedModel, UnknownActivation) as error:
        findings.why_unmeasured = "moeq cannot run this model or its tokenizer, as the note says"
        findings.notes.append(f"Only the quick checks were made. {error}")
        return
    except ExpertsMismatch as error:
        findings.why_unmeasured = "moeq cannot run this model's experts"
        findings.fail([str(error)], shown_by=None, of_files=False)
        return
    except MoeqError as error:  # raised later, since a gate that was not met must be recorded first
        findings.error = error
        return

    for text, on_text in zip(findings.texts, ours.texts, strict=True):
        _take_figures(findings, checkpoint, text, on_text, ours.vocabulary)
    findings.layers = _with_real_errors(findings.layers, ours.texts[findings.texts.index(findings.worst_text)])
    _take_other_findings(findings, ours)
    if baseline is not None:
        all_series = [on_text.series for on_text in others[0].texts] if others else baseline.recorded
        for text, theirs in zip(findings.texts, all_series, strict=False):
            text.baseline = kl_difference(text.series, theirs) if text.series and theirs else None


def _has_tokenizer(findings: Findings, checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint with no source can read text. If no text was named, it is excused."""
    try:
        load_tokenizer(checkpoint)
    except MoeqError as error:
        if findings.options.text is not None or isinstance(error, RunError):
            findings.error = error
        findings.notes.append(f"Perplexity was not measured. {error}")
        return False
    return True


def _take_figures(
    findings: Findings, checkpoint: Checkpoint, text: TextFindings, on_text: OnText, vocabulary: int
) -> None:
    """Keep one text's figures, and fail what is far off on it."""
    record, source, where = findings.record, findings.source.original, findings.where(text)
    text.tokens, text.figures, text.series = on_text.tokens, on_text.figures, on_text.series
    shown_by = findings.checks_on(text)
    if record and source and not text.is_calibration:
        text.is_calibration = repeats_calibration(record, source, text.path, findings.options)
        if text.is_calibration:
            findings.warn_of_calibration_text(text)
    if on_text.layers:
        for layer, row in zip(checkpoint.layers, _with_real_errors(findings.layers, on_text), strict=True):
            scheme = findings.arithmetic_on_text.schemes[layer.scheme]
            problems = real_text_problems(layer, row, scheme, where or " on the text")
            findings.fail(problems, shown_by, of_files=scheme.static)

    perplexity = on_text.figures.get("perplexity")
    if perplexity is None:
        findings.why_unmeasured = "the model has no lm_head, and so no KL"
        findings.why_unmeasured += ". Each layer was compared on the text" if source else ""
    elif not math.isfinite(on_text.figures.get("kl", perplexity) or 0):
        text.figures["kl"] = None
        findings.why_unmeasured = "the model's output is not finite"
        findings.fail([f"The model's output{where or ' on the text'} is not finite."], shown_by, of_files=False)
    elif source is None and perplexity >= vocabulary:
        findings.warnings.append(
            f"Perplexity{where} is {perplexity:.4g}, which is no better than guessing among its {vocabulary:,} tokens. "
            "A trained model that does this is broken."
        )


def _with_real_errors(rows: list[LayerResult], on_text: OnText) -> list[LayerResult]:
    if not on_text.layers:
        return rows
    return [
        {
            **row,
            "real_error": one.relative_error,
            "real_experts": one.expert_errors,
            "routing_changed": one.routing_changed,
        }
        for row, one in zip(rows, on_text.layers, strict=True)
    ]


def _take_other_findings(findings: Findings, ours: ModelComparison) -> None:
    """Keep what was found on all the texts together."""
    findings.backend, findings.first_tokens = ours.backend, ours.first_tokens
    findings.fail(ours.problems, findings.checks_on(findings.texts[0]))
    if findings.changed_tensors:
        findings.notes.append(
            f"Tensors outside the experts ({len(findings.changed_tensors):,}) differ from the source's, as after "
            "smoothing or rotation. They were judged by what their layers compute on the text."
        )
        findings.changes_judged = True
    if findings.record is not None and findings.record.recipe.get("kv_cache") == FP8_KV_CACHE:
        findings.warnings += ours.loose_cache_scales  # other tools round scales up, to 1
    if ours.first_tokens and (lost := ours.first_tokens["lost"]):
        findings.warnings.append(
            f"Of {ours.first_tokens['sinks']} first tokens that become attention sinks in the source, it loses "
            f"{len(lost)}, such as {', '.join(map(repr, lost[:NAMED_TOKENS]))}. A text that starts with one may go "
            "wrong throughout. Keep the first layers wider, as --bits does."
        )
